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
from tritonproof.benchmark.workload import Workload, workload_for
from tritonproof.errors import InputError
from tritonproof.files import scratch_folder
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log
from tritonproof.reports import folder as report_folder
from tritonproof.reports.building import build_report
from tritonproof.reports.report import Report
from tritonproof.reports.results import CheckResult, Diagnosis, Json
from tritonproof.reports.tuning import describe_changes, to_paste
from tritonproof.serving.launchers import open_server
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples
from tritonproof.tasks.base import Task
from tritonproof.validation.diagnosis.tensors import MERGED
from tritonproof.validation.run import Outcome, Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows import targets
from tritonproof.workflows.deployed_reference import open_itself
from tritonproof.workflows.export import exported
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.reporting import deliver, reporting_errors
from tritonproof.workflows.tuned_config import Served

_MOST_CLIENTS = 64
_WINDOW_SECONDS = 0.15
_MOST_VALIDATIONS = 6


def run_tune(name: str, given: Spec, module: Any = None) -> Report:
    """Search, validate the winner, and with `publish` serve it. `module` is a loaded reference."""
    with reporting_errors(name, given.report_dir), scratch_folder() as scratch:
        deadline = time.monotonic() + given.budget
        _require_tunable(given)
        # Today's precision is the manifest's. One that was given is another to try.
        unstated = given.model_copy(update={"precision": None})
        unstated.model_fields_set.discard("precision")
        spec, served = targets.resolve(name, unstated, module)
        assert served
        if not served.config():
            raise InputError(f"'{name}' has no config.pbtxt that can be read. Write one to tune.")
        for unapplied in unapplied_keys(name, unstated, served):
            if unapplied.contradicted:
                raise given.mistake(unapplied.key, str(unapplied))
        has_reference = spec.model or spec.reference or module is not None
        live = Served.of(served, not has_reference, spec)
        # A hard link would change the served files' ctime, and a polling Triton would reload them.
        today = copy_served(served, scratch / "today", shutil.copy)
        spec = spec.model_copy(update={"precision": spec.precision or given.precision})
        with ExitStack() as stack:
            if live.is_own_reference:
                # With no other reference, the answers must at least stay what they are today.
                module = stack.enter_context(open_itself(name, spec, served))
            task = stack.enter_context(targets.opened_task(name, spec, module, served))
            sources: dict[str | None, ModelFolder] = {spec.precision: today}
            for precision in dict.fromkeys([*given.precisions, given.precision or spec.precision]):
                if precision not in sources:
                    sources[precision] = _export_at(str(precision), today, spec, task, scratch)
            tuning = _Tuning(spec, task, load_examples(task, spec), sources, scratch, live)
            return tuning.run(deadline)


def _require_tunable(spec: Spec) -> None:
    if not spec.benchmark.latency_bound:
        raise InputError("Say how long a request may take, with --latency-bound MS for its p99.")
    for key in ("url", "model_version", "golden_only", "update_golden", "ray"):
        if getattr(spec, key):
            raise spec.mistake(
                key, f"`tune` serves its own copies of the model. Leave '{key}' out."
            )
    if len(spec.benchmark.batch_sizes) > 1:
        raise spec.mistake("benchmark.batch_sizes", "give the one size that your clients send.")


def _export_at(
    precision: str, today: ModelFolder, spec: Spec, task: Task, scratch: Path
) -> ModelFolder:
    manifest = today.manifest(today.current_version())
    if not manifest or task.black_box or manifest.source["identity"] != task.checkpoint.identity:
        raise spec.mistake(
            "precisions",
            f"{precision} needs a new export, and '{today.name}' was not exported from this "
            "reference. Run `check` on its source first, or leave the precisions out.",
        )
    own = {"name": today.name, "repository": scratch / precision, "precision": precision}
    own |= {"precisions": (), "layouts": (), "reference": None}
    with exported(
        spec.model_copy(update=own), None if spec.model else task.checkpoint
    ) as candidate:
        candidate.publish()
    return ModelFolder(scratch / precision, today.name)


@dataclass
class _Tuning:
    """One search, with the validations of its winners."""

    spec: Spec
    task: Task
    examples: Any
    # The model at each precision, today's first.
    sources: dict[str | None, ModelFolder]
    scratch: Path
    served: Served
    reports: dict[CandidateConfig, Report] = field(default_factory=dict)
    # Each says whether a candidate shares the cause for which a winner was rejected.
    ruled_out: list[Callable[[CandidateConfig], bool]] = field(default_factory=list)

    def run(self, deadline: float) -> Report:
        """Return the report of the best candidate that passed, with all the candidates."""
        spec = self.spec
        today = next(iter(self.sources.values()))
        # The models that a script calls by name must be there under that name.
        root = copy_served(today, self.scratch / "trials").root
        with open_server(spec, root) as server:
            search = self._search(cast(ManagedServer, server), root, deadline)
            best = next((w for w in self._winners(search) if self._passes(w, search.space)), None)
        entries = {each: self._entry(each, search) for each in search.measured}
        listed = sorted(entries.values(), key=lambda entry: -entry["throughput"])
        report = self.reports[best] if best else self._without_winner(search)
        notes = ["The time budget ended the search. Raise --budget for more."] * search.ran_out
        if best:
            caveat = " (it has no reference, so it was only compared with itself)"
            summary = _summary(entries[best], spec) + caveat * self.served.is_own_reference
            report = replace(report, summary=summary, best=entries[best])
        report = replace(report, version=self.served.folder.current_version(), candidates=listed)
        if best and spec.publish and best != search.space.current:
            report = self._published(best, entries[best], report)
        elif best and best != search.space.current:
            notes.append("Nothing that is served has changed. To serve this, add --publish.")
        rejected = [Path(each.report_dir) for each in self.reports.values() if each.report_dir]
        return deliver(replace(report, notes=[*report.notes, *notes]), spec, keep=rejected)

    def _published(self, best: CandidateConfig, entry: Json, report: Report) -> Report:
        source = self.sources[best.precision]
        try:
            version = self.served.publish(source, best.changes, entry, report, self.spec)
        except InputError as error:
            found = to_paste(report.to_dict())
            raise InputError(f"{error}\nThe search had found this:\n{found}") from error
        return replace(report, published=True, version=version)

    def _search(self, server: ManagedServer, root: Path, deadline: float) -> Search:
        settings = self.spec.benchmark
        short = {"window": _WINDOW_SECONDS, "max_windows": 3}
        short = {key: value for key, value in short.items() if key not in settings.model_fields_set}
        spec = self.spec.model_copy(update={"benchmark": settings.model_copy(update=short)})
        today = next(iter(self.sources.values()))
        workload: Workload = workload_for(today.name, spec, self.task, self.examples, None)
        bound = settings.latency_bound or 0
        clients = max(settings.clients, default=_MOST_CLIENTS)
        rows = clients * max(settings.batch_sizes, default=1)
        steps = Space.steps_of(today, self.served.fixed_steps())
        space = Space(steps, tuple(self.sources), usable_cores(), bound, rows)
        return Search(space, Trials(server, root, self.sources, workload, bound, clients), deadline)

    def _winners(self, search: Search) -> Iterator[CandidateConfig]:
        def is_allowed(candidate: CandidateConfig) -> bool:
            return candidate not in self.reports and not any(r(candidate) for r in self.ruled_out)

        while len(self.reports) < _MOST_VALIDATIONS and (winner := search.winner(is_allowed)):
            yield winner

    def _passes(self, candidate: CandidateConfig, space: Space) -> bool:
        log.info("Validating %s", describe_changes(candidate.precision, candidate.changes))
        number = len(self.reports) + 1
        source = self.sources[candidate.precision]
        root = copy_served(source, self.scratch / f"winner-{number}").root
        folder = copy_changed(source, root, candidate.changes)
        # Instances and merging show only under concurrent requests.
        concurrency = None if self.spec.concurrency == 1 else self.spec.concurrency
        own = {"precision": candidate.precision, "concurrency": concurrency}
        spec = self.spec.model_copy(update=own)
        target = ValidationTarget(folder.name, spec, self.task, self.examples, folder)
        outcome: Outcome = Validation.plan(target).run(lambda: open_server(spec, root))
        report = outcome.report
        gaps = [gap for gap in report.coverage.get("untested", ()) if "merged requests" in gap]
        is_unproven = report.verdict == "pass" and gaps and space.starts_merging(candidate)
        if is_unproven:
            summary = f"it starts to merge requests, and the validation could not test {gaps[0]}"
            report = replace(report, verdict="inconclusive", summary=summary)
        if report.verdict != "pass":
            place = report_folder.for_run(spec.report_dir, folder.name) / f"rejected-{number}"
            report = deliver(
                report, spec.model_copy(update={"report_dir": place}), outcome.case, folder
            )
            found = report.diagnosis or {}
            if is_unproven or found.get("trigger") == MERGED:
                self.ruled_out.append(space.merges)
            elif report.verdict == "inconclusive" or found.get("stage") in ("export", "reference"):
                self.ruled_out.append(lambda other: other.precision == candidate.precision)
        self.reports[candidate] = report
        return report.verdict == "pass"

    def _entry(self, candidate: CandidateConfig, search: Search) -> Json:
        figures = search.measured[candidate]
        report = self.reports.get(candidate)
        is_ruled_out = not report and any(rule(candidate) for rule in self.ruled_out)
        return {
            "triton_config": search.space.triton_config(candidate, self.spec.triton_config),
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

    def _without_winner(self, search: Search) -> Report:
        if self.reports:
            return replace([*self.reports.values()][-1], report_dir=None)
        bound = search.space.bound_ms
        today = search.measured[search.space.current]
        detail = f"no config keeps p99 under {bound:g} ms. With today's, {today.problem}"
        reason = "Raise --latency-bound, or allow a faster precision with --precisions."
        result = CheckResult("tune", "fail", detail, 1, diagnosis=Diagnosis("serving", reason))
        if any(figures.client_bound for figures in search.measured.values()):
            detail += ", but the client was the bottleneck"
            result = replace(result, status="inconclusive", detail=detail)
        return build_report(next(iter(self.sources.values())).name, [result])


def _summary(best: Json, spec: Spec) -> str:
    rate = f"{best['throughput']:,.1f} samples a second"
    said = f"{rate} with p99 under {spec.benchmark.latency_bound:g} ms"
    if best["client_bound"]:
        said += " (the client was the bottleneck, so the model can do more)"
    if best["today"]:
        return f"today's config serves {said}, and none that is right is clearly faster"
    gain = best["gain"] or {}
    return f"{best['label']} serves {said}" + (f", {gain['ratio']:.2f}× today's" if gain else "")
