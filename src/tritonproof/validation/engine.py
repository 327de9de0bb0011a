"""One validation from start to end, the same for every kind of model, server and reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tritonproof import progress
from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment, TensorConnection
from tritonproof.core.results import CheckResult, Diagnosis, Json
from tritonproof.errors import LoadRefused, SignatureMismatch
from tritonproof.reports.building import Draft
from tritonproof.threads import in_background
from tritonproof.validation.account import CoverageCheck
from tritonproof.validation.checks import EARLIER_FAILURE, Check, CheckContext, DataPass, run_check
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.coverage import coverage_of, cut_short_notes
from tritonproof.validation.diagnosis.refusals import load_failure
from tritonproof.validation.modality import Modality
from tritonproof.validation.quality.early_stop import compare_until_decided
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.session import Session, compare_data
from tritonproof.validation.version_checks import IntegrityCheck, LoadCheck

_CIRCULAR = "the reference is this very deployment, so it was only compared with itself"


@dataclass(frozen=True)
class Validation:
    """A run with its checks, ready for any number of deployments."""

    modality: Modality
    # These run last, even where nothing could be compared.
    closing_checks: Sequence[Check] = ()
    # Picks the checks that compare answers, in place of the modality's own.
    choose_checks: Callable[[Session], Iterable[Check]] | None = None

    def on(
        self, deployment: Deployment, spec: Any = None, data_pass: DataPass | None = None
    ) -> Draft:
        """Load the model, run every check, and investigate a failure.

        `spec` is only handed on to other packages' checks. `data_pass` replaces our own way
        through the examples.
        """
        run = self.modality.run
        own_pass = compare_until_decided if run.standard.stop_early else compare_data
        context = CheckContext(run, deployment, spec, data_pass or own_pass)
        _run(context, [IntegrityCheck()])
        try:
            with self._counting_lines(context):
                self._connect(context)
                if not run.golden_only:
                    self._compare(context)
            _run(context, self.closing_checks)
        except (LoadRefused, SignatureMismatch, ReferenceFailed) as error:
            self._stop(context, self._explain(context, error))
        return self._conclude(context)

    @contextmanager
    def _counting_lines(self, context: CheckContext) -> Iterator[None]:
        """Counting slows a script down, so it is left out of a benchmark, and ends before one."""
        run = context.run
        if self.choose_checks or run.golden_only or not (run.files and run.files.has_scripts()):
            yield
            return
        with context.deployment.counting_lines() as context.lines:
            yield
            context.unreached_lines = context.lines.unreached() if context.lines else {}
        context.lines = None

    def _connect(self, context: CheckContext) -> None:
        loaded = in_background(context.deployment.load)
        if context.deployment.managed and not context.run.golden_only:
            self.modality.prepare()
        with progress.waiting(f"Loading {context.run.name}", announce=False):
            loaded()
        context.connection = self.modality.connect(context.deployment)
        _run(context, [LoadCheck()])
        context.client = self.modality.client_for(context.connection)

    def _compare(self, context: CheckContext) -> None:
        with progress.waiting("Planning the probes", about=context.run.name, announce=False):
            session = self.modality.open_session(context.deployment, context.client)
            context.open_session = session
            context.results += tuple(session.opening_results)
        with progress.waiting("Probing", about=context.run.name):
            for check in (self.choose_checks or self.modality.checks)(session):
                if check.applies(context):
                    _run(context, [check])
        if context.log.total.compared:
            last = [*self.modality.last_checks(session), CoverageCheck()]
            _run(context, [check for check in last if check.applies(context)])

    def _explain(self, context: CheckContext, error: Exception) -> CheckResult:
        """Turn an error after which nothing can be compared into the failure of its check."""
        if isinstance(error, ReferenceFailed):
            return error.result()
        if isinstance(error, SignatureMismatch):
            diagnosis = self.modality.explain_signature(error, context.connection)
            return CheckResult(CheckName.SIGNATURE, "fail", str(error), 1, diagnosis=diagnosis)
        assert context.run.files
        return load_failure(context.run.files, error)

    def _stop(self, context: CheckContext, failure: CheckResult) -> None:
        """Record the failure, and list what it kept from running."""
        others = [result for result in context.results if result.name != failure.name]
        done = {result.name for result in others}
        unrun = [check.name for check in self.closing_checks if check.name not in done]
        if not any(result.examples for result in others):
            unrun.append(CheckName.DATA)
        skipped = (CheckResult(name, "skipped", EARLIER_FAILURE) for name in unrun)
        context.results = (*others, failure, *skipped)
        context.open_session = None

    def _conclude(self, context: CheckContext) -> Draft:
        run = context.run
        session = context.open_session
        log = context.log
        findings = []
        if session and log.failure:
            with progress.waiting("Finding where it broke", about=run.name):
                findings = [self._investigate(session, each) for each in log.by_cause()]

        reference = run.reference.source
        connection = context.connection
        other = reference.served_model()
        is_circular = False
        if other and isinstance(connection, TensorConnection):
            is_circular = other.is_same_model(connection)
        # A model that never loaded was sent nothing that a caveat could be about.
        caveat = run.caveat if connection else None
        return Draft(
            run.name,
            context.results,
            investigations=findings,
            measuring_only=is_circular,
            caveat=_CIRCULAR if is_circular else caveat,
            opening_notes=(
                *run.task.checkpoint.warnings,
                *reference.notes,
                *context.deployment.notes,
            ),
            closing_notes=cut_short_notes(log),
            facts={**_facts(context), **self.modality.report_keys()},
        )

    def _investigate(self, session: Session, log: RequestLog) -> Diagnosis:
        """Explain the one cause of failure that this log holds."""
        [cause] = log.failures
        diagnosis, case = self.modality.investigate(session, log)
        return replace(
            diagnosis,
            problem=log.total.describe_failures(session.unit),
            kind=cause.kind,
            count=log.total.failed,
            traceback=cause.traceback,
            case=case,
        )


def _run(context: CheckContext, checks: Iterable[Check]) -> None:
    for check in checks:
        context.results += tuple(run_check(check, context))


def _facts(context: CheckContext) -> Json:
    """Return the keys of the report that no check decides."""
    run = context.run
    session = context.open_session
    connection = context.connection
    reference = run.reference.source
    server = dict(connection.description) if connection else {}
    if context.has_failed and context.deployment.managed:
        server["log"] = context.deployment.log_tail()
    changes = reference.changes_in(connection) if isinstance(connection, TensorConnection) else {}
    tolerances = {}
    if session and session.applies_tolerances:
        tolerances = context.log.tolerance_table(session.comparator.tolerances)
    return {
        "version": connection.version if connection else run.files and run.files.version,
        "precision": session and session.precision.name,
        "tolerances": tolerances,
        "observations": context.log.observation_table(),
        "coverage": coverage_of(context),
        "limits": dict(run.standard.limits),
        "ignored": sorted(run.standard.ignored),
        "server": server,
        "reference": {} if run.golden_only else {"task": run.task.name, **reference.describe()},
        "seed": run.standard.seed,
        "changes": changes,
    }
