"""One validation from start to end, the same for every kind of model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name

from tritonproof import progress
from tritonproof.errors import LoadRefused, SignatureMismatch
from tritonproof.models.black_boxes.deployed import DeployedBox
from tritonproof.references import open_reference, reference_class
from tritonproof.reports.building import build_report
from tritonproof.reports.report import Report
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.serving.launchers import OpenServer
from tritonproof.tasks.signature import made_up
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.triton.threads import in_background
from tritonproof.validation.checks import (
    EARLIER_FAILURE,
    Check,
    CheckContext,
    installed_checks,
    run_check,
)
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.coverage import coverage_of
from tritonproof.validation.diagnosis.refusals import explain_load
from tritonproof.validation.golden_checks import golden_checks
from tritonproof.validation.quality.teacher import Teacher
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.validator import Validator
from tritonproof.validation.version_checks import IntegrityCheck, LoadCheck

# By the task's `kind`.
VALIDATORS = {
    "tensors": "tritonproof.validation.tensors.validator:TensorValidator",
    "generation": "tritonproof.validation.generation.validator:GenerationValidator",
    "code": "tritonproof.validation.generation.code:CodeValidator",
    "speech": "tritonproof.validation.generation.speech:SpeechValidator",
}

_CIRCULAR = "the reference is this very deployment, so it was only compared with itself"

ChooseChecks = Callable[[CheckContext], Iterable[Check]]


@dataclass(frozen=True)
class Outcome:
    """The report of a run, and what else belongs in its report folder."""

    report: Report
    case: SavedCase | None
    files: Mapping[str, str]


RunOnServer = Callable[[ValidationTarget, OpenServer], Outcome]


@dataclass(frozen=True)
class Validation:
    """A run that is ready to start. Everything that could be refused early has been."""

    target: ValidationTarget
    # Picks the checks that compare answers, once the deployment's signature is known.
    choose_checks: ChooseChecks
    installed: Sequence[Check] = ()
    teacher: Teacher | None = None
    golden: Sequence[Check] = ()

    @classmethod
    def plan(cls, target: ValidationTarget) -> "Validation":
        """Return a full validation, or raise for settings that should not cost an export."""
        spec = target.spec
        for key in ("ray", "teacher", "runs_reference_first") if spec.stop_early else ():
            if getattr(spec, key):
                other = key.removeprefix("runs_").replace("_", "-")
                raise spec.mistake(
                    "stop_early", f"--{other} runs all of the data ahead. Leave one of the two out."
                )
        reference_class(target.task, spec)
        _validator_class(target).preflight(target)
        return cls(
            target,
            lambda context: context.session.checks(context),
            installed_checks(),
            Teacher.of(target),
            golden_checks(target),
        )

    def run(self, start_server: OpenServer) -> Outcome:
        """Start the server, run every check, investigate a failure, and build the report."""
        with self.prepared(start_server) as run:
            return run(self.target, start_server)

    @contextmanager
    def prepared(self, first_server: OpenServer, replicas: int = 1) -> Iterator[RunOnServer]:
        """Open the reference, and yield a function that runs the checks on one server."""
        target = self.target
        with open_reference(target.task, target.spec, target.files, replicas > 1) as reference:
            validator = _validator_class(target)(target, reference)
            teacher = [self.teacher.measure(validator)] if self.teacher else []
            if target.spec.runs_reference_first:
                validator.run_reference_first(first_server)

            def run(replica: ValidationTarget, start_server: OpenServer) -> Outcome:
                with start_server() as server:
                    context = CheckContext(validator.for_replica(replica), server)
                    self._run_checks(context, [*self.installed, *teacher, *self.golden])
                    return _conclude(context)

            yield run

    def _run_checks(self, context: CheckContext, closing: Sequence[Check]) -> None:
        target = context.target
        _run(context, [IntegrityCheck()])
        try:
            _load(context)
            context.deployment = context.validator.connect(context.server)
            _run(context, [LoadCheck()])
            if not target.spec.golden_only:
                session = context.validator.open_session(context.server, context.deployment)
                context.open_session = session
                context.results += tuple(session.opening_results)
                progress.log.info("Probing")
                _run(context, self.choose_checks(context))
            _run(context, closing)
        except (LoadRefused, SignatureMismatch, ReferenceFailed) as error:
            stop = _explain_stop(context, error)
            others = [result for result in context.results if result.name != stop.name]
            done = {result.name for result in others}
            unrun = [check.name for check in closing if check.name not in done]
            unrun += [] if any(result.examples for result in others) else ["data"]
            skipped = (CheckResult(name, "skipped", EARLIER_FAILURE) for name in unrun)
            context.results = (*others, stop, *skipped)
            context.open_session = None


def _validator_class(target: ValidationTarget) -> type[Validator]:
    return resolve_name(VALIDATORS[target.task.kind])


def _load(context: CheckContext) -> None:
    """Have the server load the model, and use the wait for the reference's first work."""
    target = context.target
    loaded = in_background(partial(context.server.load, target.name, target.spec.model_version))
    if context.server.managed and not target.spec.golden_only:
        context.validator.prepare()
    loaded()


def _run(context: CheckContext, checks: Iterable[Check]) -> None:
    for check in checks:
        context.results += tuple(run_check(check, context))


def _explain_stop(context: CheckContext, error: Exception) -> CheckResult:
    """Turn an error after which nothing can be compared into the failure of its check."""
    target = context.target
    if isinstance(error, ReferenceFailed):
        return error.result()
    if isinstance(error, SignatureMismatch):
        diagnosis = context.validator.explain_signature(error, context.deployment)
        return CheckResult("signature", "fail", str(error), 1, diagnosis=diagnosis)
    assert target.folder
    diagnosis = explain_load(target.folder, target.version)
    return CheckResult(
        "load", "fail", f"Triton refused to load it: {error}", 1, diagnosis=diagnosis
    )


def _conclude(context: CheckContext) -> Outcome:
    target = context.target
    session = context.open_session
    log = context.log
    investigation: Diagnosis | None = None
    case = None
    if session and log.failure:
        progress.log.info("Finding where it broke")
        investigation, case = session.investigate(log)
        investigation = replace(investigation, problem=log.total.describe_failures(session.unit))
    server = dict(context.deployment.description) if context.deployment else {}
    if context.has_failed and context.server.managed:
        server["log"] = context.server.log_tail()
    checkpoint = target.task.checkpoint
    is_circular = _is_its_own_reference(context)
    report = build_report(
        target.name,
        context.results,
        investigation=investigation,
        measuring_only=is_circular,
        caveat=_CIRCULAR if is_circular else _caveat(target),
        notes=[
            *checkpoint.warnings,
            *context.validator.reference.source.notes,
            *context.server.notes,
        ],
        version=context.deployment.version if context.deployment else target.version,
        precision=session and session.precision.name,
        tolerances=log.tolerance_table(session.comparator.tolerances) if session else {},
        observations=log.observation_table(),
        coverage=coverage_of(context),
        limits=target.spec.limits.model_dump(mode="json", exclude_defaults=True),
        server=server,
        reference={} if target.spec.golden_only else context.validator.reference.source.describe(),
        seed=target.spec.seed,
        changes=context.validator.changes_in(context.deployment) if context.deployment else {},
        **context.validator.settings,
    )
    files = {name: text for result in context.results for name, text in result.files.items()}
    return Outcome(report, case, files)


def _is_its_own_reference(context: CheckContext) -> bool:
    target = context.target
    box = target.task.black_box
    if not (isinstance(box, DeployedBox) and context.deployment and context.deployment.version):
        return False
    root = target.folder.root if target.folder and not target.spec.url else None
    return box.is_deployment(context.server.client, root, target.name, context.deployment.version)


def _caveat(target: ValidationTarget) -> str | None:
    if isinstance(target.examples[0], MadeUpRequest):
        return made_up.CAVEAT
    return getattr(target.task.checkpoint, "caveat", None)
