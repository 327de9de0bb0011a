"""What a check is, what it may need, and what it is given to work with."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tritonproof import progress, registry
from tritonproof.errors import EnvironmentProblem, RequestFailed, did_you_mean
from tritonproof.reports.report import CHECK_NAMES, CHECKS_GROUP
from tritonproof.reports.results import CheckResult
from tritonproof.serving.server import Server
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example
from tritonproof.validation.cluster.driver import compare_on_cluster
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.deployment import Deployment, Round, in_turn
from tritonproof.validation.quality.early_stop import compare_until_decided
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.validator import DataComparison, Session, Validator

EARLIER_FAILURE = "an earlier check failed"


@dataclass
class CheckContext:
    """The state of a run, as a check sees it. docs/extending.md lists what is public."""

    validator: Validator
    server: Server
    # None until the model has loaded.
    deployment: Deployment | None = None
    # None with no reference, and once a check has shown that nothing can be compared.
    open_session: Session | None = None
    log: RequestLog = field(default_factory=RequestLog)
    results: tuple[CheckResult, ...] = ()
    _data: DataComparison | None = None
    _scores: Scores | None = None

    @property
    def target(self) -> ValidationTarget:
        return self.validator.target

    @property
    def spec(self) -> Spec:
        return self.target.spec

    @property
    def examples(self) -> Sequence[Example]:
        return self.target.examples

    @property
    def session(self) -> Session:
        """The open session. A check that uses it must list `reference` among its needs."""
        assert self.open_session
        return self.open_session

    @property
    def has_failed(self) -> bool:
        return any(result.status == "fail" for result in self.results)

    # Not a cached_property, whose lock in Python 3.11 would stop the other replicas' runs.
    @property
    def data(self) -> DataComparison:
        """Both sides' answers to the examples. The first check that asks has them sent."""
        if self._data is None and self.spec.ray:
            self._data = compare_on_cluster(self.validator, self.session, self.log)
        elif self._data is None and self.spec.stop_early:
            settings = (self.target.task, self.log, self.spec.margin, self.spec.seed)
            self._data = compare_until_decided(self.session, *settings)
        elif self._data is None:
            self._data = self.session.compare_data(self.log)
        return self._data

    @property
    def scores(self) -> Scores:
        """The task's metrics and agreement, for those answers."""
        if self._scores is None:
            sides = (self.data.reference, self.data.served)
            self._scores = Scores(
                self.target.task, self.session.examples, *sides, decided=self.data.decided
            )
        return self._scores

    def requests_for(self, examples: Sequence[Example]) -> list[Any]:
        """Return requests that carry these examples. For tensors, each is a dict of arrays."""
        return self.session.requests_for(examples)

    def infer(self, request: Any) -> Any:
        """Return the deployment's answer to one request. An error fails the check that asked."""
        [outcome] = self.session.deployment.send(Round([request]))
        if isinstance(outcome, RequestFailed):
            raise outcome
        return outcome

    def compare(self, name: str, about: str, requests: Sequence[Any]) -> CheckResult:
        """Send the requests one by one, and hold each answer to the reference's."""
        return self.compare_rounds(name, about, in_turn(requests))

    def compare_rounds(self, name: str, about: str, rounds: Sequence[Round]) -> CheckResult:
        """Send the rounds in order, and hold each answer to the reference's."""
        total = sum(len(round.requests) for round in rounds)
        with progress.counting(f"Probing {name}", total, "requests", announce=False) as advance:
            comparisons = self.session.exchange(name, rounds, self.log, advance)
        if rounds and not comparisons:
            about = "the reference refuses these probes"
        elif rounds and all(each.is_empty for each in comparisons):
            about = "no answer held anything that could be compared"
        elif len(comparisons) < total:
            side = "one side" if any(round.optional for round in rounds) else "the reference"
            about += f"; {total - len(comparisons)} more were dropped, as {side} refuses them"
        return Tally.of(comparisons).result(name, about, self.session.unit)


class Check(ABC):
    """One thing that a validation tests. docs/extending.md has a whole one."""

    name: str
    # Keys of NEEDS. A check whose needs are not met is skipped, with the reason.
    needs: tuple[str, ...] = ("reference",)

    @abstractmethod
    def run(self, context: CheckContext) -> CheckResult | Iterable[CheckResult]:
        """Test the deployment, and return what was found."""


@dataclass
class ProbeCheck(Check):
    """A check that is nothing but requests, whose answers must equal the reference's."""

    name: str
    about: str
    rounds: Sequence[Round]

    def run(self, context: CheckContext) -> CheckResult:
        return context.compare_rounds(self.name, self.about, self.rounds)


def _lacks_reference(context: CheckContext) -> str | None:
    if context.open_session:
        return None
    return "no reference was loaded" if context.spec.golden_only else EARLIER_FAILURE


def _lacks_kind(kind: str, reason: str) -> Callable[[CheckContext], str | None]:
    return lambda c: _lacks_reference(c) or (None if c.session.kind == kind else reason)


# For each need, a function that says why a run does not meet it, or None if it does.
NEEDS: dict[str, Callable[[CheckContext], str | None]] = {
    "deployment": lambda c: None if c.deployment else EARLIER_FAILURE,
    "reference": _lacks_reference,
    "tensors": _lacks_kind("tensors", "the model does not take and give tensors"),
    "generation": _lacks_kind("generation", "the model does not generate text"),
    "manifest": lambda c: None if c.target.manifest else "the version has no manifest",
    "managed-server": lambda c: None if c.server.managed else "the server is not ours to upset",
    "no-failure": lambda c: EARLIER_FAILURE if c.has_failed else None,
}


def run_check(check: Check, context: CheckContext) -> list[CheckResult]:
    """Run one check and time it, or skip it if the run does not meet its needs."""
    if reason := next(filter(None, (NEEDS[need](context) for need in check.needs)), None):
        return [CheckResult(check.name, "skipped", reason)]
    started = time.monotonic()
    try:
        found = check.run(context)
        *others, last = [found] if isinstance(found, CheckResult) else found
    except RequestFailed as error:
        return [CheckResult(check.name, "fail", describe_failure(error), 1)]
    seconds = round(time.monotonic() - started, 3)
    return [*others, replace(last, figures={**last.figures, "seconds": seconds})]


def installed_checks() -> list[Check]:
    """Return the checks that other packages have registered, named by their entry points."""
    checks = []
    for name, entry in registry.registered(CHECKS_GROUP, {}).items():
        check = registry.load(entry)()
        check.name = name
        if name in CHECK_NAMES:
            raise EnvironmentProblem(f"{entry.value} takes the name of our '{name}'. Rename it.")
        for need in set(check.needs) - NEEDS.keys():
            hint = did_you_mean(need, NEEDS)
            raise EnvironmentProblem(f"The check '{name}' needs '{need}', which is unknown. {hint}")
        checks.append(check)
    return checks
