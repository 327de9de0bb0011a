"""What a benchmark sends to one kind of model. A new kind is one module and one line here."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.sweep import Inspect, LoadSource
from tritonproof.reports.results import CheckResult
from tritonproof.serving.server import Server
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example
from tritonproof.validation.checks import Check
from tritonproof.validation.deployment import Deployment

_GENERATING = "tritonproof.benchmark.generation:GenerationWorkload"
# By the task's `kind`. With no task, requests are made up from the signature.
WORKLOADS = {
    None: "tritonproof.benchmark.tensors:SignatureWorkload",
    "tensors": "tritonproof.benchmark.tensors:TensorWorkload",
    "generation": _GENERATING,
    "code": _GENERATING,
    "speech": _GENERATING,
}

# By batch size, the requests that the benchmark cycles through.
Requests = dict[int, list[Any]]


@dataclass(frozen=True)
class Workload(ABC):
    """The requests for one model, and the load that they are sent under."""

    name: str
    spec: Spec
    task: Any
    examples: Sequence[Any]
    baseline: gates.Baseline | None

    @abstractmethod
    def connect(self, server: Server) -> Deployment:
        """Return the model on a server that has loaded it."""

    @abstractmethod
    def requests(self, deployment: Any) -> Requests:
        """Draw the requests that suit this deployment."""

    @abstractmethod
    def load_source(self, deployment: Any, requests: list[Any], keep: bool = False) -> LoadSource:
        """Return what sends these requests over and over. With `keep`, it samples the answers."""

    @abstractmethod
    def measure(
        self, deployment: Any, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        """Run every level of load. `inspect` is shown the distinct answers of each."""

    def checks_at_rest(self, session: Any, requests: Requests) -> Iterable[Check]:
        """Return the checks that run before the load, when answers are to be compared."""
        return ()


def workload_for(
    name: str, spec: Spec, task: Any, examples: Sequence[Example], baseline: gates.Baseline | None
) -> Workload:
    """Return the workload for the task's kind, or for a model whose task is unknown."""
    return resolve_name(WORKLOADS[task and task.kind])(name, spec, task, examples, baseline)
