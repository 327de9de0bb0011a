"""What a check is, what it may need, and what it is given to work with."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tritonproof import progress, registry
from tritonproof.core.check_names import CHECKS_GROUP, CheckName
from tritonproof.core.deployment import Connection, Deployment, ScriptLines
from tritonproof.core.results import CheckResult, Unaccounted
from tritonproof.core.rounds import Round, Sender, ask, in_turn
from tritonproof.errors import EnvironmentProblem, RequestFailed, did_you_mean
from tritonproof.tasks.base import Example
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.run import Run
from tritonproof.validation.session import (
    EXAMPLES_AFTER_FAILURE,
    DataComparison,
    Session,
    compare_data,
)

EARLIER_FAILURE = "an earlier check failed"
_EMPTY_ANSWERS = "empty-answers"
# These go where no example does, so the reference may rightly find nothing there.
_MAY_BE_BLANK = {
    *(CheckName.VALUES, CheckName.VOCABULARY, CheckName.CONSTANTS, CheckName.ABSENCES),
    *(CheckName.EXPLORE, CheckName.EXTREMES, CheckName.WEIGHTS, CheckName.BOUNDARIES),
}
# These vary the company and the order of ordinary inputs. Where those fail alone, all that these
# can add is an error of another kind, which their first or last round shows.
_CUT_WHEN_FAILING = {
    *(CheckName.BATCH_SIZES, CheckName.BATCH_ORDER, CheckName.NEIGHBOURS, CheckName.REPEATS),
    *(CheckName.CONCURRENCY, CheckName.LOOK_ALIKES, CheckName.VOCABULARY),
}
_SHORT_BURST = 6

# Sends all of a session's examples to both sides.
DataPass = Callable[[Session, RequestLog], DataComparison]


@dataclass
class CheckContext:
    """The state of a run on one deployment. docs/reference/extending.md lists what is public."""

    run: Run
    deployment: Deployment
    # The user's settings. They are for other packages' checks, and ours never read them.
    spec: Any
    data_pass: DataPass
    # None until the model has loaded, and the client until its tensors are matched to the task's.
    connection: Connection | None = None
    client: Sender | None = None
    # None with no reference, and once a check has shown that nothing can be compared.
    open_session: Session | None = None
    # The lines of the deployment's scripts that have run, while those are counted.
    lines: ScriptLines | None = None
    unreached_lines: Mapping[str, list[int]] = field(default_factory=dict)
    log: RequestLog = field(default_factory=RequestLog)
    results: tuple[CheckResult, ...] = ()
    _data: DataComparison | None = None
    _scores: Scores | None = None

    @property
    def examples(self) -> Sequence[Example]:
        return self.run.examples

    @property
    def session(self) -> Session:
        """The open session. A check that uses it must list `reference` among its needs."""
        assert self.open_session
        return self.open_session

    @property
    def has_failed(self) -> bool:
        return any(result.status == "fail" for result in self.results)

    @property
    def has_compared_data(self) -> bool:
        """Whether the data pass has come to its end."""
        return self._data is not None

    def compare_data(self) -> DataComparison:
        """Return both sides' answers to the examples. Only the first call sends them."""
        if self._data is None:
            if self.session.may_stop(self.log):
                self.session.keep_examples(EXAMPLES_AFTER_FAILURE, self.log)
                self._data = compare_data(self.session, self.log)
            else:
                self._data = self.data_pass(self.session, self.log)
        return self._data

    def score_data(self) -> Scores:
        """Return the task's metrics and agreement for those answers."""
        if self._scores is None:
            data = self.compare_data()
            examples = self.session.examples
            self._scores = Scores(
                self.run.task, examples, data.reference, data.served, decided=data.decided
            )
        return self._scores

    def requests_for(self, examples: Sequence[Example]) -> list[Any]:
        """Return requests that carry these examples. For tensors, each is a dict of arrays."""
        return self.session.requests_for(examples)

    def infer(self, request: Any) -> Any:
        """Return the deployment's answer to one request. An error fails the check that asked."""
        return ask(self.session.client, request)

    def compare(self, name: str, about: str, requests: Sequence[Any]) -> CheckResult:
        """Send the requests one by one, and hold each answer to the reference's."""
        return self.compare_rounds(name, about, in_turn(requests))

    def compare_rounds(self, name: str, about: str, rounds: Sequence[Round]) -> CheckResult:
        """Send the rounds in order, and hold each answer to the reference's."""
        may_cut = name in _CUT_WHEN_FAILING and not self.run.standard.exhaustive
        if may_cut and self.log.fails_nearly_always:
            rounds = self._cut_short(name, rounds)
        total = _request_count(rounds)
        declined = self.log.declined
        with progress.counting(f"Probing {name}", total, "requests", announce=False) as advance:
            comparisons = self.session.exchange(name, rounds, self.log, advance)
        if rounds and not comparisons:
            about = "the reference refuses these probes"
        elif rounds and all(each.is_empty for each in comparisons):
            about = "no answer held anything that could be compared"
        elif len(comparisons) < total:
            side = "one side" if self.log.declined > declined else "the reference"
            about += f"; {total - len(comparisons)} more were dropped, as {side} refuses them"
        tally = Tally.of(comparisons)
        sent = tally.compared
        if tally.says_too_little(sent) and name not in _MAY_BE_BLANK:
            for spare in self.session.spare_rounds(name):
                tally += Tally.of(self.session.exchange(name, spare, self.log, lambda _: None))
                if not tally.says_too_little(sent):
                    break
        return self.result_of(name, about, tally, sent)

    def _cut_short(self, name: str, rounds: Sequence[Round]) -> list[Round]:
        ends = [*rounds[:1], *rounds[1:][-1:]]
        kept = [replace(each, requests=each.requests[:_SHORT_BURST]) for each in ends]
        if left := _request_count(rounds) - _request_count(kept):
            self.log.cut_short[str(name)] = left
        return kept

    def result_of(self, name: str, about: str, tally: Tally, planned: int = 0) -> CheckResult:
        """Return a check's result, in which only the answers that hold something count."""
        result = tally.result(name, about, self.session.unit)
        if result.status != "pass" or not tally.blank:
            return result
        result = replace(
            result,
            detail=f"{result.detail}; in {tally.blank:,} of them, neither side found anything",
            compared=tally.compared - tally.blank or tally.compared,
            figures={**result.figures, "empty": tally.blank},
        )
        is_excused = name in _MAY_BE_BLANK or _EMPTY_ANSWERS in self.run.standard.ignored
        if is_excused or not tally.says_too_little(planned or tally.compared):
            return result
        why = (
            f"the reference finds nothing in {tally.blank:,} of the {tally.compared:,} requests of "
            f"'{name}', so give --data in which it finds more"
        )
        return replace(
            result, status="inconclusive", unaccounted=(Unaccounted(_EMPTY_ANSWERS, why),)
        )


def _request_count(rounds: Sequence[Round]) -> int:
    return sum(len(round.requests) for round in rounds)


class Check(ABC):
    """One thing that a validation tests. docs/reference/extending.md has a whole one."""

    name: str
    # Keys of OFFERS and CONDITIONS. A check whose needs are not met is skipped, with the reason.
    needs: tuple[str, ...] = ("reference",)

    @abstractmethod
    def run(self, context: CheckContext) -> CheckResult | Iterable[CheckResult]:
        """Test the deployment, and return what was found."""

    def applies(self, context: CheckContext) -> bool:
        """Say whether one of our own checks belongs in this run's report at all."""
        return not any(unmet(need, context) for need in self.needs if need in OFFERS)


@dataclass
class ProbeCheck(Check):
    """A check that is nothing but requests, whose answers must equal the reference's."""

    name: str
    about: str
    rounds: Sequence[Round]

    def run(self, context: CheckContext) -> CheckResult:
        return context.compare_rounds(self.name, self.about, self.rounds)


# What the deployment, the reference or the artifact may offer, and what is said if it does not.
OFFERS = {
    "tensors": "the model does not take and give tensors",
    "generation": "the model does not generate text",
    "artifact": "no file of the model can be run in process",
    "model-reference": "the reference is not the task's own model",
    "quantised-reference": "the model is not quantised, or its reference cannot be",
    "recorded-answers": "the data holds no recorded outputs",
    "stages": "the model is no pipeline of ours",
    "paired-states": "the server pairs no states in our own way",
    "class-scores": "no output scores every class",
}


def _lacks_reference(context: CheckContext) -> str | None:
    if context.open_session:
        return None
    return "no reference was loaded" if context.run.golden_only else EARLIER_FAILURE


def _lacks_manifest(context: CheckContext) -> str | None:
    files = context.run.files
    return None if files and files.hashes is not None else "the version has no manifest"


def _plain_requests_fail(context: CheckContext) -> str | None:
    edited = sum(map(len, context.log.failed_edits.values()))
    return EARLIER_FAILURE if context.log.total.failed > edited else None


# For each need of the run as a whole, a function that says why it is not met, or None if it is.
CONDITIONS: dict[str, Callable[[CheckContext], str | None]] = {
    "deployment": lambda c: None if c.connection else EARLIER_FAILURE,
    "reference": _lacks_reference,
    "manifest": _lacks_manifest,
    "managed-server": lambda c: None if c.deployment.managed else "the server is not ours to upset",
    "plain-requests-pass": _plain_requests_fail,
    "no-failure": lambda c: EARLIER_FAILURE if c.has_failed else None,
}


def unmet(need: str, context: CheckContext) -> str | None:
    """Say why the run does not meet a need, or return None if it does."""
    if need in CONDITIONS:
        return CONDITIONS[need](context)
    if reason := _lacks_reference(context):
        return reason
    is_offered = context.session.offers().get(need)
    return None if is_offered and is_offered() else OFFERS[need]


def run_check(check: Check, context: CheckContext) -> list[CheckResult]:
    """Run one check and time it, or skip it if the run does not meet its needs."""
    for need in check.needs:
        if reason := unmet(need, context):
            return [CheckResult(check.name, "skipped", reason)]
    started = time.monotonic()
    cut_before = len(context.log.cut_short)
    try:
        with progress.waiting(f"Running {check.name}", about=context.run.name, announce=False):
            found = check.run(context)
            results = [found] if isinstance(found, CheckResult) else list(found)
    except RequestFailed as error:
        return [CheckResult(check.name, "fail", describe_failure(error), 1)]
    was_cut = len(context.log.cut_short) > cut_before
    *others, last = (_as_far_as_it_went(each, was_cut, context.log) for each in results)
    seconds = round(time.monotonic() - started, 3)
    return [*others, replace(last, figures={**last.figures, "seconds": seconds})]


def _as_far_as_it_went(result: CheckResult, was_cut: bool, log: RequestLog) -> CheckResult:
    """Part of a check's requests can fail it and cannot pass it. Part of the data has no mean."""
    is_mean = result.judges_quality or result.name == CheckName.ROUGE
    lacks_data = CheckName.DATA in log.cut_short
    was_cut = was_cut or (lacks_data and result.name == CheckName.VALIDATION_DATA)
    if (was_cut and result.status != "fail") or (is_mean and lacks_data):
        detail = f"cut short, since {EARLIER_FAILURE}: {result.detail}"
        return replace(result, status="skipped", detail=detail, judges_quality=False)
    return result


def installed_checks() -> list[Check]:
    """Return the checks that other packages have registered, named by their entry points."""
    known = {*OFFERS, *CONDITIONS}
    checks = []
    for name, entry in registry.registered(CHECKS_GROUP, {}).items():
        check = registry.load(entry)()
        check.name = name
        if name in list(CheckName):
            raise EnvironmentProblem(f"{entry.value} takes the name of our '{name}'. Rename it.")
        for need in set(check.needs) - known:
            hint = did_you_mean(need, known)
            raise EnvironmentProblem(f"The check '{name}' needs '{need}', which is unknown. {hint}")
        checks.append(check)
    return checks
