"""`check`: export a model, serve and validate the export, and publish it only if it passed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from tritonproof.cluster.reading import load_examples
from tritonproof.core.results import CheckResult, Status
from tritonproof.errors import ExportFailed, InputError, ModelError, ServerError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.upkeep import served_state
from tritonproof.plan import Plan
from tritonproof.progress import log
from tritonproof.references.judges import Judge
from tritonproof.reports.building import Draft
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import launcher_for, open_server
from tritonproof.serving.poplar import require_backend
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import reference_of
from tritonproof.spec.resolution import at_precision
from tritonproof.tasks.base import Example
from tritonproof.workflows.export import Candidate, ExportJob
from tritonproof.workflows.passes.record import PassRecord
from tritonproof.workflows.remedies import Remedy, described, remedies_for
from tritonproof.workflows.reporting import Delivery, deliver
from tritonproof.workflows.targets import opened_judge
from tritonproof.workflows.validation_job import ValidationJob, require_golden_settings

_MOST_REMEDIES = 3


@dataclass(frozen=True)
class _Caller:
    """What the caller has loaded or started."""

    model: Any
    reference: Any
    # Called once an export is written.
    on_exported: Callable[[], None]


def run_check(
    spec: Spec,
    own_model: Any = None,
    own_reference: Any = None,
    record: PassRecord | None = None,
    on_exported: Callable[[], None] = lambda: None,
) -> Report:
    """Check each layout of the spec in turn, and stop at the first that is not published.

    `own_model` and `own_reference` are those that the caller has loaded. A pass goes to `record`.
    """
    _require_checkable(spec)
    if record:
        record.forget()
    caller = _Caller(own_model, own_reference, on_exported)
    main_layout, *other_layouts = each_layout(spec)
    first, examples = _check_layout(main_layout, caller)
    if first.report.exit_code:
        return first.report
    draft = first.draft
    others = []
    for layout in other_layouts:
        delivery, _ = _check_layout(layout, caller)
        other = delivery.report
        if other.exit_code:
            note = f"{draft.name} passed, and was published as version {first.report.version}."
            return deliver(delivery.draft.adding(notes=[note]), spec, keep=delivery.evidence).report
        detail = f"{other.name}: {other.summary}"
        # A doubt that the user has accepted is no doubt about the main layout.
        status: Status = "pass" if other.verdict == "pass" else "skipped"
        result = CheckResult(f"layout {other.name}", status, detail, other.examples)
        draft = draft.adding(result, notes=[f"Layout {detail}."])
        others.append(delivery)
    whole = deliver(draft, spec) if others else first
    if record:
        record.keep([whole, *others], examples)
    return whole.report


def _require_checkable(spec: Spec) -> None:
    for key in ("url", "model_version", "golden_only"):
        if getattr(spec, key):
            raise spec.mistake(
                key,
                f"`check` proves a new export itself, so '{key}' is for `validate`. Leave it out.",
            )
    if spec.server.stand_in:
        raise InputError("`check` publishes what it ran. --stand-in is for `validate`.")
    require_golden_settings(spec)


def _check_layout(spec: Spec, caller: _Caller) -> tuple[Delivery, Sequence[Example]]:
    """Check one layout. If its export is wrong, try the other ways that may mend it."""
    first = _attempt(spec, caller)
    assert first.delivery
    waiting = list(first.remedies)
    tried: list[str] = []
    while waiting and len(tried) < _MOST_REMEDIES:
        remedy = waiting.pop(0)
        tried.append(described(remedy))
        log.info("That export is wrong. Trying %s", tried[-1])
        note = f"The first export failed: {first.delivery.report.summary}. So it has {tried[-1]}."
        with suppress(ExportFailed, InputError):
            other = _attempt(spec.model_copy(update=remedy), caller, note)
            if other.delivery:
                return other.delivery, other.examples
            waiting += [remedy | each for each in other.remedies]
    if not tried:
        return first.delivery, first.examples
    draft = first.delivery.draft.adding(notes=[f"It fails too with {'; with '.join(tried)}."])
    return deliver(draft, spec, keep=first.delivery.evidence), first.examples


@dataclass(frozen=True)
class _Attempt:
    """One export with its validation."""

    # None for a remedy that failed too, since the first failure is the one to report.
    delivery: Delivery | None
    remedies: list[Remedy]
    examples: Sequence[Example]


def _attempt(spec: Spec, caller: _Caller, remedy_note: str | None = None) -> _Attempt:
    own_model = caller.model
    own_reference = caller.reference
    if spec.onnx_file and own_model is None:
        own_model = own_reference
    job = ExportJob(spec, own_model)
    spec = job.spec
    judged_by = at_precision(reference_of(spec), job.exporter.precision)
    if own_reference is None and not spec.reference:
        if job.judge.opaque or not spec.state:
            return _validate_export(job, judged_by, job.judge, caller, remedy_note)
        # The module takes one step, and as the reference it is played over whole sequences.
        own_reference = job.task.checkpoint
    with opened_judge(job.target.name, judged_by, own_reference) as judge:
        return _validate_export(job, judged_by, judge, caller, remedy_note)


def _validate_export(
    job: ExportJob, judged_by: Spec, judge: Judge, caller: _Caller, remedy_note: str | None
) -> _Attempt:
    spec = job.spec
    plan = Plan(job.target.name, judged_by, judge, load_examples(judge.task, spec), folder=None)
    # What cannot be had should not cost an export.
    validation = ValidationJob.full(plan)
    require_backend(spec.format, spec.server)
    launcher_for(spec.server)

    with _saying_what_is_served(job.target), job.candidate() as candidate:
        caller.on_exported()
        names = {"name_map": candidate.manifest.spec.get("name_map", spec.name_map)}
        plan = replace(plan, spec=judged_by.model_copy(update=names), folder=candidate.folder)
        draft = replace(validation, plan=plan).run(lambda: open_server(spec, candidate.folder.root))
        remedies = remedies_for(draft, spec, job.task, candidate.manifest)
        if remedy_note:
            if draft.verdict == "fail":
                candidate.record_failure(validation_record(draft))
                return _Attempt(None, remedies, plan.examples)
            draft = draft.adding(notes=[remedy_note])
        draft = _act_on(draft, candidate, spec.accept_inconclusive)
        return _Attempt(deliver(draft, spec, candidate.folder), remedies, plan.examples)


def _act_on(draft: Draft, candidate: Candidate, accept_inconclusive: bool) -> Draft:
    """Publish the candidate or hold it back, and add what was done to the draft."""
    accepted = draft.verdict == "inconclusive" and accept_inconclusive
    if draft.verdict == "pass" or accepted:
        record = validation_record(draft)
        candidate.publish(verdict=draft.verdict, accepted_inconclusive=accepted, validation=record)
        return draft.adding(published=True)
    notes = []
    if draft.verdict == "inconclusive":
        settle = (
            "Add those --ignore flags"
            if draft.facts["coverage"]["unaccounted"]
            else "Give more --data"
        )
        notes.append(f"{settle}, or publish it with --accept-inconclusive.")
    elif draft.verdict == "fail":
        candidate.record_failure(validation_record(draft))
    return draft.adding(notes=notes, published=False, serving=served_state(candidate.writer.folder))


@contextmanager
def _saying_what_is_served(folder: ModelFolder) -> Iterator[None]:
    """Add the served version to an error that ends a check before it has a report."""
    try:
        yield
    except (ModelError, ServerError) as error:
        error.args = (f"{error}\n{served_state(folder)['detail']}",)
        raise


def validation_record(draft: Draft) -> dict[str, Any]:
    """Return what the manifest keeps of the validation."""
    data = draft.build().to_dict()
    kept = ("summary", "examples", "seed", "metrics", "tolerances", "quality", "reference", "notes")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": {key: value for key, value in data["server"].items() if key != "url"},
        **{key: data[key] for key in kept},
    }
