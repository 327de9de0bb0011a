"""What a benchmark sends to a model of one modality."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.sweep import Inspect, LoadSource
from tritonproof.core.deployment import Connection, Deployment
from tritonproof.core.results import CheckResult
from tritonproof.modalities import MODALITIES, load_part
from tritonproof.plan import Plan
from tritonproof.spec import Spec
from tritonproof.validation.checks import Check

# By batch size, the requests that the benchmark cycles through.
Requests = dict[int, list[Any]]


@dataclass(frozen=True)
class Workload(ABC):
    """The requests for one model, and the load that they are sent under.

    A `client` speaks to the model in the task's terms, as the client of a session does.
    """

    spec: Spec
    # None for a model whose task is unknown.
    plan: Plan | None
    baseline: gates.Baseline | None = None

    @abstractmethod
    def connect(self, deployment: Deployment) -> tuple[Connection, Any]:
        """Return the connection to a model that has loaded, and its client."""

    @abstractmethod
    def requests(self, client: Any) -> Requests:
        """Draw the requests that suit this model."""

    @abstractmethod
    def load_source(self, client: Any, requests: list[Any], keep: bool = False) -> LoadSource:
        """Return what sends these requests over and over. With `keep`, it samples the answers."""

    @abstractmethod
    def measure(
        self, client: Any, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        """Run every level of load. `inspect` is shown the distinct answers of each."""

    def checks_at_rest(self, session: Any, requests: Requests) -> Iterable[Check]:
        """Return the checks that run before the load, when answers are to be compared."""
        return ()


def workload_for(spec: Spec, plan: Plan, baseline: gates.Baseline | None = None) -> Workload:
    """Return the workload for the modality of the plan's task."""
    if spec.codec:
        raise spec.mistake(
            "codec", "a load is not sent through one. Give recorded requests as --data."
        )
    return load_part(MODALITIES[plan.judge.task.modality].workload)(spec, plan, baseline)
