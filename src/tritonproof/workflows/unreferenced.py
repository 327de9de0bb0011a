"""Validate a model that has no reference, as far as that can be done."""

from collections.abc import Iterator

from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment, TensorConnection
from tritonproof.core.results import CheckResult, Json, decide
from tritonproof.deployments import deployment_on
from tritonproof.errors import InputError, LoadRefused, RequestFailed
from tritonproof.formats.version import RepositoryVersion
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.plan import Plan
from tritonproof.references.deployed import DeployedReference
from tritonproof.references.judges import open_judge
from tritonproof.reports.building import Draft
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES
from tritonproof.validation.consistency.checks import Consistency, refusal_result
from tritonproof.validation.diagnosis.refusals import load_failure
from tritonproof.validation.tensors.client import open_client

_MOST_ROWS = 64
_NO_REFERENCE = (
    "it agrees with itself, and has no reference to pass by. Name a torch model, a factory, an "
    "ONNX file or another server with --reference"
)


def run_unreferenced(
    name: str, spec: Spec, folder: ModelFolder | None, start_server: OpenServer
) -> Draft:
    """Run the checks that need no reference."""
    if spec.codec:
        raise spec.mistake("codec", "it needs a transformers model as the --reference.")
    with start_server() as server:
        deployment = deployment_on(server, name, spec.model_version)
        try:
            deployment.load()
        except LoadRefused as error:
            assert folder
            refusal = load_failure(RepositoryVersion.of(folder, spec), error)
            return Draft(name, [refusal], facts={"server": {"log": server.log_tail()}})
        connection = deployment.connect_tensors(spec.concurrency)
        results = [CheckResult(CheckName.LOAD, "pass", "it answers", 1)]
        results += _results(spec, folder, deployment, connection)
        described: Json = dict(connection.description)
        if decide(results) == "fail" and server.managed:
            described["log"] = server.log_tail()
        if all(each.status in ("pass", "skipped") for each in results):
            results.append(CheckResult(CheckName.REFERENCE, "inconclusive", _NO_REFERENCE))
        facts: Json = {"version": connection.version, "server": described, "seed": spec.seed}
        facts["ignored"] = sorted(spec.ignore)
        return Draft(name, results, opening_notes=tuple(server.notes), facts=facts)


def _results(
    spec: Spec, folder: ModelFolder | None, deployment: Deployment, connection: TensorConnection
) -> Iterator[CheckResult]:
    # The model stands for a reference only to tell how the data is sent to it.
    judge = open_judge(spec, DeployedReference(connection, "itself"))
    plan = Plan(connection.name, spec, judge, load_examples(judge.task, spec), folder)
    run = plan.without_reference()
    are_valid = not run.has_made_up_examples or _takes_any_numbers(connection)
    try:
        client = open_client(run, connection)
        rows = client.codec.encode(plan.examples[:_MOST_ROWS])[:_MOST_ROWS]
    except InputError as error:
        if not isinstance(error.__cause__, RequestFailed):
            raise
        yield refusal_result(error.__cause__, are_valid)
        return
    requests = [client.binding.outgoing(client.codec.collate([row])) for row in rows]
    with deployment.over_other_protocol() as other:
        second = other.connect_tensors(spec.concurrency) if other else None
        yield from Consistency(connection, requests, are_valid, plan.standard).results(second)


def _takes_any_numbers(connection: TensorConnection) -> bool:
    """A signature says nothing of what text, an integer or a free size may be."""
    signature = connection.signature
    first = 1 if signature.max_batch_size else 0
    return all(
        info.datatype in FLOAT_TYPES and DYNAMIC not in info.shape[first:] and not info.optional
        for info in signature.inputs
    )
