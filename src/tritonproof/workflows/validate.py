"""Run `validate`, which compares a model in a repository or behind URLs with its reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tritonproof.cluster.reading import load_examples
from tritonproof.errors import InputError, TritonproofError
from tritonproof.plan import Plan
from tritonproof.progress import log
from tritonproof.reports.building import Draft
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.validation.engine import Validation
from tritonproof.validation.turns import run_in_turns
from tritonproof.workflows import replicas, targets
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.random_weights import protect_real_weights
from tritonproof.workflows.reporting import deliver, error_draft
from tritonproof.workflows.validation_job import ValidationJob, require_golden_settings


def run_validate(
    name: str, spec: Spec, own_reference: Any = None, server: OpenServer | None = None
) -> Report:
    """Validate the named model on each of its servers, and write its reports.

    Nothing in the repository changes. `own_reference` is one that the caller has loaded.
    `server` replaces the spec's own.
    """
    require_golden_settings(spec)
    # A given server is one server, and reading `url` refuses several.
    each = [spec] if server else replicas.each_replica(spec)
    if spec.update_golden and len(each) > 1:
        raise InputError("A golden file is recorded from one server. Give one --url.")
    shown = [replicas.shown_url(given) for given in each if given.url]
    with _planned(name, each[0], own_reference) as plan:
        first = replicas.server_opener(name, plan.spec, server)
        with ValidationJob.full(plan).prepared(first, len(each)) as validation:
            calls = [partial(_run, validation, plan, given, server) for given in each]
            drafts = [calls[0]()] if len(calls) == 1 else _run_on_replicas(name, calls)
    draft = drafts[0]
    if shown:
        draft = replicas.combine(shown, drafts, [replicas.config_of(name, one) for one in each])
    return deliver(draft, plan.spec).report


@contextmanager
def _planned(name: str, given: Spec, own_reference: Any) -> Iterator[Plan]:
    spec, folder = targets.resolve(name, given, own_reference)
    if spec.model is None and own_reference is None and not spec.golden:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name a torch model, a factory, an ONNX file or another server with --reference."
        )
    with targets.opened_judge(name, spec, own_reference, folder) as judge:
        # A folder that has lost its weights is a mistake in the input, and not a wrong model.
        if folder and folder.readable_manifest(spec.model_version or folder.current_version()):
            protect_real_weights(judge.task.checkpoint, spec, folder)
        yield Plan(name, spec, judge, load_examples(judge.task, spec), folder)


def _run(validation: Validation, plan: Plan, given: Spec, server: OpenServer | None) -> Draft:
    """Run the validation on the one server that `given` names."""
    if given.url:
        log.info("Validating %s", replicas.shown_url(given))
        own = {"url": given.url, "server": given.server}
        plan = replace(plan, spec=plan.spec.model_copy(update=own))
    notes = [str(key) for key in unapplied_keys(plan.name, given, plan.folder)]
    start_server = replicas.server_opener(plan.name, plan.spec, server)
    draft = ValidationJob.run_on(validation, plan, start_server)
    return draft.adding(notes=notes)


def _run_on_replicas(name: str, calls: Sequence[Callable[[], Draft]]) -> list[Draft]:
    """Try every replica, even if one fails or cannot be reached."""
    refusals = []

    def attempt(call: Callable[[], Draft]) -> Draft:
        try:
            return call()
        except TritonproofError as error:
            if isinstance(error, InputError):
                refusals.append(error)
            return error_draft(name, error)

    drafts = run_in_turns([partial(attempt, call) for call in calls])
    # What every replica refuses is a mistake in the settings.
    if len(refusals) == len(calls):
        raise refusals[0]
    return drafts
