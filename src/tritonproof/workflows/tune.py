"""Run `tune`, which finds the fastest config that keeps a latency bound and is still right."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from tritonproof.benchmark.totals import usable_cores
from tritonproof.benchmark.tuning.scratch import copy_changed, copy_served
from tritonproof.benchmark.tuning.search import Search
from tritonproof.benchmark.tuning.space import CandidateConfig, Space
from tritonproof.benchmark.tuning.trials import Trials
from tritonproof.benchmark.workload import workload_for
from tritonproof.core.results import CheckResult, Diagnosis, Json
from tritonproof.errors import InputError
from tritonproof.files import scratch_folder
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.plan import Plan
from tritonproof.progress import log
from tritonproof.reports import folder as report_folder
from tritonproof.reports.building import Draft
from tritonproof.reports.report import Report
from tritonproof.reports.tuning import describe_changes, to_paste
from tritonproof.serving.launchers import open_server
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec import Spec
from tritonproof.spec.resolution import at_precision, standard_of, wanted_precisions
from tritonproof.tasks import load_examples
from tritonproof.validation.tensors.session import MergingGap
from tritonproof.workflows import targets
from tritonproof.workflows.deployed_reference import open_itself
from tritonproof.workflows.export import exported
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.reporting import Delivery, deliver, reporting_errors
from tritonproof.workflows.tuned_config import Served
from tritonproof.workflows.validation_job import ValidationJob

_MOST_CLIENTS = 64
_WINDOW_SECONDS = 0.15
_MOST_VALIDATIONS = 6


def run_tune(name: str, given: Spec, own_reference: Any = None) -> Report:
    """Search, validate the winner, and with `publish` serve it."""
    with reporting_errors(name, given.report_dir), scratch_folder() as scratch:
        deadline = time.monotonic() + given.budget
        _require_tunable(given)
        # The served precision is the manifest's. One that was given is another to try.
        unstated = at_precision(given, None)
        spec, folder = targets.resolve(name, unstated, own_reference)
        assert folder
        if not folder.config():
            raise InputError(f"'{name}' has no config.pbtxt that can be read. Write one to tune.")
        for unapplied in unapplied_keys(name, unstated, folder):
            if unapplied.contradicted:
                raise given.mistake(unapplied.key, str(unapplied))
        has_reference = spec.model or spec.reference or own_reference is not None
        served = Served.of(folder, not has_reference, spec)
        # A hard link would change the served files' ctime, and a polling Triton would reload them.
        current = copy_served(folder, scratch / "current", shutil.copy)
        precision = standard_of(spec).declared_precision or standard_of(given).declared_precision
        spec = at_precision(spec, precision)
        with ExitStack() as stack:
            if served.is_own_reference:
                # With no other reference, the answers must at least stay what they are now.
                own_reference = stack.enter_context(open_itself(name, spec, folder))
            judge = stack.enter_context(targets.opened_judge(name, spec, own_reference, folder))
            plan = Plan(name, spec, judge, load_examples(judge.task, spec), current)
            sources = {precision: current}
            for other in wanted_precisions(given):
                if other not in sources:
                    sources[other] = _export_at(other, plan, current, scratch)
            return _Tuning(plan, sources, scratch, served).run(deadline)


def _require_tunable(spec: Spec) -> None:
    if not spec.benchmark.latency_bound:
        raise InputError("Say how long a request may take, with --latency-bound MS for its p99.")
    for key in ("url", "model_version", "golden_only", "update_golden", "ray"):
        if getattr(spec, key):
            raise spec.mistake(
                key, f"`tune` serves its own copies of the model. Leave '{key}' out."
            )
    if spec.server.stand_in:
        raise InputError("A stand-in's speed says nothing of its model. Leave --stand-in out.")
    if len(spec.benchmark.batch_sizes) > 1:
        raise spec.mistake("benchmark.batch_sizes", "give the one size that your clients send.")


def _export_at(precision: str, plan: Plan, current: ModelFolder, scratch: Path) -> ModelFolder:
    spec = plan.spec
    source = plan.judge.task.checkpoint
    manifest = current.manifest(current.current_version())
    if not manifest or plan.judge.opaque or manifest.source["identity"] != source.identity:
        raise spec.mistake(
            "precisions",
            f"{precision} needs a new export, and '{plan.name}' was not exported from this "
            "reference. Run `check` on its source first, or leave the precisions out.",
        )
    own = {"name": plan.name, "repository": scratch / precision, "reference": None}
    alone = at_precision(spec, precision).model_copy(
        update={**own, "precisions": (), "layouts": ()}
    )
    with exported(alone, None if spec.model else source) as candidate:
        candidate.publish()
    return ModelFolder(scratch / precision, plan.name)


@dataclass
class _Tuning:
    """One search, with the validations of its winners."""

    plan: Plan
    # The model at each precision, the served one first.
    sources: dict[str | None, ModelFolder]
    scratch: Path
    served: Served
    validated: dict[CandidateConfig, Delivery] = field(default_factory=dict)
    # Each says whether a candidate shares the cause for which a winner was rejected.
    ruled_out: list[Callable[[CandidateConfig], bool]] = field(default_factory=list)

    def run(self, deadline: float) -> Report:
        """Return the report of the best candidate that passed, with all the candidates."""
        spec = self.plan.spec
        current = next(iter(self.sources.values()))
        # The models that a script calls by name must be there under that name.
        root = copy_served(current, self.scratch / "trials").root
        with open_server(spec, root) as server:
            search = self._search(cast(ManagedServer, server), root, deadline)
            best = next((w for w in self._winners(search) if self._passes(w, search.space)), None)
        entries = {each: self._entry(each, search) for each in search.measured}
        draft = self.validated[best].draft if best else self._without_winner(search)
        draft = draft.adding(
            version=self.served.folder.current_version(),
            candidates=sorted(entries.values(), key=lambda entry: -entry["throughput"]),
        )
        notes = (
            ["The time budget ended the search. Raise --budget for more."] if search.ran_out else []
        )
        if best:
            draft = replace(draft, summary=self._summary(entries[best])).adding(best=entries[best])
        if best and best != search.space.current:
            if spec.publish:
                draft = self._published(best, entries[best], draft)
            else:
                notes.append("Nothing that is served has changed. To serve this, add --publish.")
        reports = (each.report for each in self.validated.values())
        rejected = [Path(each.report_dir) for each in reports if each.report_dir]
        return deliver(draft.adding(notes=notes), spec, keep=rejected).report

    def _published(self, best: CandidateConfig, entry: Json, draft: Draft) -> Draft:
        source = self.sources[best.precision]
        try:
            version = self.served.publish(source, best.changes, entry, draft, self.plan.spec)
        except InputError as error:
            found = to_paste(draft.build().to_dict())
            raise InputError(f"{error}\nThe search had found this:\n{found}") from error
        return draft.adding(published=True, version=version)

    def _search(self, server: ManagedServer, root: Path, deadline: float) -> Search:
        settings = self.plan.spec.benchmark
        short = {"window": _WINDOW_SECONDS, "max_windows": 3}
        short = {key: value for key, value in short.items() if key not in settings.model_fields_set}
        spec = self.plan.spec.model_copy(update={"benchmark": settings.model_copy(update=short)})
        bound = settings.latency_bound or 0
        clients = max(settings.clients, default=_MOST_CLIENTS)
        rows = clients * max(settings.batch_sizes, default=1)
        steps = Space.steps_of(next(iter(self.sources.values())), self.served.fixed_steps())
        space = Space(steps, tuple(self.sources), usable_cores(), bound, rows)
        trials = Trials(server, root, self.sources, workload_for(spec, self.plan), bound, clients)
        return Search(space, trials, deadline)

    def _winners(self, search: Search) -> Iterator[CandidateConfig]:
        def is_allowed(candidate: CandidateConfig) -> bool:
            return candidate not in self.validated and not self._is_ruled_out(candidate)

        while len(self.validated) < _MOST_VALIDATIONS and (winner := search.winner(is_allowed)):
            yield winner

    def _is_ruled_out(self, candidate: CandidateConfig) -> bool:
        return any(rule(candidate) for rule in self.ruled_out)

    def _passes(self, candidate: CandidateConfig, space: Space) -> bool:
        log.info("Validating %s", describe_changes(candidate.precision, candidate.changes))
        number = len(self.validated) + 1
        source = self.sources[candidate.precision]
        root = copy_served(source, self.scratch / f"winner-{number}").root
        folder = copy_changed(source, root, candidate.changes)
        spec = at_precision(self.plan.spec, candidate.precision)
        if spec.concurrency == 1:
            # Instances and merging show only under concurrent requests.
            spec = spec.model_copy(update={"concurrency": None})
        job = ValidationJob.full(replace(self.plan, spec=spec, folder=folder), compares_speed=False)
        draft = job.run(lambda: open_server(spec, root))
        gaps = [gap for gap in draft.facts["coverage"]["untested"] if isinstance(gap, MergingGap)]
        is_unproven = draft.verdict == "pass" and bool(gaps) and space.starts_merging(candidate)
        if is_unproven:
            detail = f"it starts to merge requests, and the validation could not test {gaps[0]}"
            draft = draft.adding(CheckResult("tune", "inconclusive", detail))
        if draft.verdict == "pass":
            self.validated[candidate] = Delivery(draft.build(), draft)
            return True
        place = report_folder.for_run(spec.report_dir, folder.name) / f"rejected-{number}"
        delivery = deliver(draft, spec.model_copy(update={"report_dir": place}), folder)
        self.validated[candidate] = delivery
        stage = (delivery.report.diagnosis or {}).get("stage")
        if is_unproven or any(each.only_when_merged for each in draft.investigations):
            self.ruled_out.append(space.merges)
        elif draft.verdict == "inconclusive" or stage in ("export", "reference"):
            self.ruled_out.append(lambda other: other.precision == candidate.precision)
        return False

    def _entry(self, candidate: CandidateConfig, search: Search) -> Json:
        figures = search.measured[candidate]
        report = self.validated[candidate].report if candidate in self.validated else None
        is_ruled_out = not report and self._is_ruled_out(candidate)
        return {
            "triton_config": search.space.triton_config(candidate, self.plan.spec.triton_config),
            "precision": candidate.precision,
            "verdict": report.verdict if report else "unchecked",
            "throughput": figures.throughput,
            "latency_ms": figures.latency_ms,
            "clients": figures.clients,
            "client_bound": figures.client_bound,
            "label": describe_changes(candidate.precision, candidate.changes),
            "today": candidate == search.space.current,
            "gain": search.gains.get(candidate),
            "problem": "it shares a rejected one's fault" if is_ruled_out else figures.problem,
            "summary": report and report.summary,
            "diagnosis": report and report.diagnosis,
        }

    def _without_winner(self, search: Search) -> Draft:
        if self.validated:
            return [*self.validated.values()][-1].draft
        bound = search.space.bound_ms
        current = search.measured[search.space.current]
        detail = f"no config keeps p99 under {bound:g} ms. With today's, {current.problem}"
        reason = "Raise --latency-bound, or allow a faster precision with --precisions."
        result = CheckResult("tune", "fail", detail, 1, diagnosis=Diagnosis("serving", reason))
        if any(figures.client_bound for figures in search.measured.values()):
            detail += ", but the client was the bottleneck"
            result = replace(result, status="inconclusive", detail=detail)
        return Draft(self.plan.name, [result])

    def _summary(self, best: Json) -> str:
        rate = f"{best['throughput']:,.1f} samples a second"
        said = f"{rate} with p99 under {self.plan.spec.benchmark.latency_bound:g} ms"
        if best["client_bound"]:
            said += " (the client was the bottleneck, so the model can do more)"
        if best["today"]:
            summary = f"today's config serves {said}, and none that is right is clearly faster"
        else:
            summary = f"{best['label']} serves {said}"
            if best["gain"]:
                summary += f", {best['gain']['ratio']:.2f}× today's"
        if self.served.is_own_reference:
            summary += " (it has no reference, so it was only compared with itself)"
        return summary
