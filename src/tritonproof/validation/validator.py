"""What the run needs for one kind of model: its probes, and how two answers are compared."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from tritonproof import progress
from tritonproof.disk_lists import Spool
from tritonproof.errors import RequestFailed, SignatureMismatch
from tritonproof.precisions import Precision
from tritonproof.references.cache import CachedReference
from tritonproof.reports.results import CheckResult, Diagnosis, Json
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Prediction
from tritonproof.validation import golden
from tritonproof.validation.comparison import Comparator, Comparison
from tritonproof.validation.deployment import Deployment, Round
from tritonproof.validation.quality.statistics import Parity
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.turns import giving_way

if TYPE_CHECKING:
    from tritonproof.validation.checks import Check, CheckContext
    from tritonproof.validation.coverage import Reach

# Only one chunk's tensors are in memory at a time.
CHUNK_EXAMPLES = 256
# With more examples than this, their predictions are kept on disk.
_MOST_IN_MEMORY = 8192
# The name under which the user's own examples are logged.
DATA = "data"

Advance = Callable[[int], object]


def chunks_of(examples: Sequence[Example]) -> Iterable[Sequence[Example]]:
    """Cut the examples into the chunks that the data check works on."""
    return (examples[at : at + CHUNK_EXAMPLES] for at in range(0, len(examples), CHUNK_EXAMPLES))


@dataclass(frozen=True)
class DataComparison:
    """Both sides' answers to some examples. Those of consecutive chunks add up."""

    # By the name of the check that each stands for.
    tallies: Mapping[str, Tally] = field(default_factory=dict)
    reference: Sequence[Prediction] = ()
    # None where the server gave nothing usable.
    served: Sequence[Prediction | None] = ()
    # Where a text left the reference's at a near-tie.
    near_ties: tuple[str, ...] = ()
    # The judgement of quality at which the comparison stopped early, if it did.
    decided: Parity | None = None

    def __add__(self, later: "DataComparison") -> "DataComparison":
        names = {**self.tallies, **later.tallies}
        return DataComparison(
            {n: self.tallies.get(n, Tally()) + later.tallies.get(n, Tally()) for n in names},
            (*self.reference, *later.reference),
            (*self.served, *later.served),
            self.near_ties + later.near_ties,
        )


class Session(ABC):
    """A deployment that has answered, and the comparator that its answers are held to."""

    # The need that this kind of session meets: "tensors" or "generation".
    kind: ClassVar[str]
    # What one comparison is called in a report.
    unit: ClassVar[str]

    deployment: Deployment
    comparator: Comparator
    precision: Precision
    # What opening the session proved, such as that the reference repeats itself.
    opening_results: Sequence[CheckResult]
    # The examples that the data check sends.
    examples: Sequence[Example]

    @abstractmethod
    def checks(self, context: "CheckContext") -> Iterable["Check"]:
        """Yield the checks of a full validation. Each runs before the next is asked for."""

    @abstractmethod
    def requests_for(self, examples: Sequence[Example]) -> list[Any]:
        """Return requests that carry these examples."""

    @abstractmethod
    def compare_chunk(
        self, examples: Sequence[Example], log: RequestLog, advance: Advance
    ) -> DataComparison:
        """Run one chunk of examples through both sides. It needs nothing of any other chunk."""

    @abstractmethod
    def investigate(self, log: RequestLog) -> tuple[Diagnosis, SavedCase]:
        """Explain the log's failure, and return a small case that shows it."""

    @abstractmethod
    def reach(self, log: RequestLog) -> "Reach":
        """Say what the deployment accepts, and which ids and outputs the log's probes covered."""

    def exchange(
        self, check: str, rounds: Sequence[Round], log: RequestLog, advance: Advance
    ) -> list[Comparison]:
        """Send the rounds in order, compare each answer, and record all of it in the log.

        A probe that the reference refuses is dropped. The user's own data never is.
        """
        requests = [request for round in rounds for request in round.requests]
        comparator = self.comparator_for(check).prepared(requests)
        found = []
        for whole in rounds:
            kept = [each for each in whole.requests if check == DATA or comparator.accepts(each)]
            log.dropped.extend(each for each in whole.requests if not any(each is k for k in kept))
            if kept:
                round = replace(whole, requests=kept)
                with giving_way():
                    outcomes = self.deployment.send(round)
                if round.optional and any(isinstance(each, RequestFailed) for each in outcomes):
                    log.declined += len(kept)
                else:
                    comparisons = comparator.compare(round, outcomes)
                    log.record(check, round, comparisons)
                    found += comparisons
            advance(len(whole.requests))
        return found

    @property
    def settled_keys(self) -> Json:
        """The keys of a spec that this session worked out, which a golden file must keep."""
        return {}

    def judges_by_scores(self, data: DataComparison, has_labels: bool) -> bool:
        """Say whether the verdict on this data turns on the examples' scores."""
        return self.precision.quantised or any(t.needs_quality for t in data.tallies.values())

    def comparator_for(self, check: str) -> Comparator:
        """Return the comparator that this check's answers are held to."""
        return self.comparator

    def compare_data(self, log: RequestLog) -> DataComparison:
        """Run all the examples through both sides, a chunk at a time, and merge the chunks."""
        merged = DataComparison()
        store: Any = Spool if len(self.examples) > _MOST_IN_MEMORY else list
        reference, served = store(), store()
        with progress.counting("Comparing", len(self.examples), "examples") as advance:
            for examples in chunks_of(self.examples):
                own_log = RequestLog(log.history)
                chunk = self.compare_chunk(examples, own_log, advance)
                reference.extend(chunk.reference)
                served.extend(chunk.served)
                merged += replace(chunk, reference=(), served=())
                log.merge(own_log)
        return replace(merged, reference=reference, served=served)


class Validator(ABC):
    """Opens the deployment and the session for one kind of model. `run.py` does the rest."""

    def __init__(self, target: ValidationTarget, reference: CachedReference) -> None:
        self.target = target
        self.reference = reference

    def for_replica(self, target: ValidationTarget) -> "Validator":
        """Return a validator for another server, which shares all that this one has prepared."""
        other = copy.copy(self)
        other.target = target
        return other

    def changes_in(self, deployment: Any) -> Json:
        """Return how the deployment's config differs from the reference's, if that has one."""
        return {}

    @classmethod  # noqa: B027 (optional)
    def preflight(cls, target: ValidationTarget) -> None:
        """Refuse settings that should not cost an export or a server."""

    @property
    def settings(self) -> Json:
        """The keys of the report that say how both sides were run."""
        return {}

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Do work that needs no server, while that loads. Failures will show again later."""

    @abstractmethod
    def run_reference_first(self, start_server: OpenServer) -> None:
        """Do the reference's work before the server starts. Failures will show again later."""

    @abstractmethod
    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        """Return the reference's own predictions, with no server and no cache."""

    @abstractmethod
    def connect(self, server: Server) -> Deployment:
        """Return the model on a server that has loaded it."""

    @abstractmethod
    def open_session(self, server: Server, deployment: Any) -> Session:
        """Measure the reference's tolerances. Raises SignatureMismatch or ReferenceFailed."""

    @abstractmethod
    def golden_answer(self, deployment: Any, example: Example, tie: float) -> golden.Answer:
        """Return what the deployment gives for one example. Scores within `tie` are near-ties."""

    def declared_precision(self, deployment: Any) -> str:
        """Return the precision that the deployment's own signature shows."""
        return "fp32"

    def explain_signature(self, error: SignatureMismatch, deployment: Any) -> Diagnosis:
        """Name the stage that gave the deployment a signature that does not fit the task."""
        return Diagnosis(error.stage, "That is the signature that the server reports.")
