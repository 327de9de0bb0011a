"""A model that has answered, with the comparator that its answers are held to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tritonproof import progress
from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment
from tritonproof.core.precisions import Precision
from tritonproof.core.results import CheckResult, Json, Unaccounted
from tritonproof.core.rounds import Round, Sender
from tritonproof.disk_lists import MOST_IN_MEMORY, Selection, Spool
from tritonproof.errors import Declined, RequestFailed
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Prediction
from tritonproof.tasks.media_example import Media
from tritonproof.validation.comparison import Comparator, Comparison
from tritonproof.validation.edit_plan import EditPlan
from tritonproof.validation.quality.statistics import Parity
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.run import Run
from tritonproof.validation.turns import giving_way

# Only one chunk's tensors are in memory at a time.
CHUNK_EXAMPLES = 256
_CHUNK_FILES = 32
# Enough to show what an established fault does to the user's own data.
EXAMPLES_AFTER_FAILURE = 32

Advance = Callable[[int], object]


def chunks_of(examples: Sequence[Example]) -> Iterable[Sequence[Example]]:
    """Cut the examples into the chunks that the data check works on."""
    size = _CHUNK_FILES if examples and isinstance(examples[0], Media) else CHUNK_EXAMPLES
    return (examples[at : at + size] for at in range(0, len(examples), size))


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


@dataclass(frozen=True)
class Accepted:
    """What a deployment accepts, and how much of its ids and outputs the probes covered."""

    # The longest input and the largest batch. None where the deployment states no limit.
    longest: int | None
    most_rows: int | None
    # For each kind of id, how many distinct ones were compared and how many there are.
    ids: Mapping[str, tuple[int, int]]
    # For each output, whether it was compared with anything.
    outputs: Mapping[str, bool]
    # Why some rows have no one right answer.
    why_undefined: str
    # Whatever else this kind of model leaves untested.
    gaps: Sequence[str] = ()
    unaccounted: Sequence[Unaccounted] = ()
    # The deployment's name for each of the task's outputs.
    served_names: Mapping[str, str] = field(default_factory=dict)


class Session(ABC):
    """One deployment during one run, once it has answered and the tolerances are measured."""

    # What one comparison is called in a report.
    unit: str

    run: Run
    deployment: Deployment
    # Sends requests in the task's terms.
    client: Sender
    comparator: Comparator
    precision: Precision
    # What opening the session proved, such as that the reference repeats itself.
    opening_results: Sequence[CheckResult]
    # The examples that the data check sends.
    examples: Sequence[Example]
    # False where only a mean over many values is judged.
    applies_tolerances = True

    @property
    @abstractmethod
    def edit_plan(self) -> EditPlan:
        """The edits that this deployment's requests allow."""

    @abstractmethod
    def offers(self) -> Mapping[str, Callable[[], object]]:
        """Return a test for each of `checks.OFFERS` that a run of this modality may have."""

    @abstractmethod
    def requests_for(self, examples: Sequence[Example]) -> list[Any]:
        """Return requests that carry these examples."""

    @abstractmethod
    def compare_chunk(
        self, examples: Sequence[Example], log: RequestLog, advance: Advance
    ) -> DataComparison:
        """Run one chunk of examples through both sides. It needs nothing of any other chunk."""

    @abstractmethod
    def accepted(self, log: RequestLog) -> Accepted:
        """Say what the deployment accepts, and which ids and outputs the log's probes covered."""

    def exchange(
        self, check: str, rounds: Sequence[Round], log: RequestLog, advance: Advance
    ) -> list[Comparison]:
        """Send the rounds in order, compare each answer, and record all of it in the log.

        A probe that the reference refuses is dropped. The user's own data never is.
        """
        requests = [request for round in rounds for request in round.requests]
        comparator = self.comparator_for(check).prepared(requests)
        is_data = check == CheckName.DATA
        found = []
        for whole in rounds:
            kept = [each for each in whole.requests if is_data or comparator.accepts(each)]
            refused = [each for each in whole.requests if not any(each is k for k in kept)]
            if not whole.is_guess:
                log.dropped += refused
            if not (is_data or whole.optional or whole.is_guess):
                log.planned_probes += len(whole.requests)
                log.lost_probes += len(refused)
            if kept:
                round = replace(whole, requests=kept)
                with giving_way():
                    outcomes = self.client.send(round)
                excused = RequestFailed if round.optional else () if is_data else Declined
                if any(isinstance(each, excused) for each in outcomes):
                    log.declined += len(kept)
                else:
                    comparisons = comparator.compare(round, outcomes)
                    log.record(check, round, comparisons)
                    found += comparisons
            advance(len(whole.requests))
        return found

    def may_stop(self, log: RequestLog) -> bool:
        """Say whether the model has failed so surely that more examples are not worth sending."""
        return log.has_established_failure and not self.run.standard.exhaustive

    def keep_examples(self, count: int, log: RequestLog) -> None:
        """Leave out all but the first examples, and note that for the report."""
        if count < len(self.examples):
            log.cut_short[str(CheckName.DATA)] = len(self.examples) - count
            self.examples = Selection(self.examples, range(count))

    def spare_rounds(self, check: str) -> Iterable[Sequence[Round]]:
        """Yield other draws of a check's probes, made from the examples that say something."""
        return ()

    def settled_keys(self) -> Json:
        """Return the keys of a spec that this session worked out, which a golden file must keep."""
        return {}

    def judges_by_scores(self, data: DataComparison, has_labels: bool) -> bool:
        """Say whether the verdict on this data turns on the examples' scores."""
        return self.precision.quantised or any(t.needs_quality for t in data.tallies.values())

    def comparator_for(self, check: str) -> Comparator:
        """Return the comparator that this check's answers are held to."""
        return self.comparator


def compare_data(session: Session, log: RequestLog) -> DataComparison:
    """Run the examples through both sides, a chunk at a time."""

    def chunks(advance: Advance) -> Iterator[tuple[DataComparison, RequestLog]]:
        for examples in chunks_of(session.examples):
            own_log = RequestLog(log.history)
            yield session.compare_chunk(examples, own_log, advance), own_log

    with progress.counting("Comparing", len(session.examples), "examples") as advance:
        return merge_chunks(chunks(advance), session, log)


def merge_chunks(
    chunks: Iterable[tuple[DataComparison, RequestLog]], session: Session, log: RequestLog
) -> DataComparison:
    """Add up the chunks of the session's examples in order, until the model has surely failed."""
    merged = DataComparison()
    store: Any = Spool if len(session.examples) > MOST_IN_MEMORY else list
    reference, served = store(), store()
    for chunk, own_log in chunks:
        reference.extend(chunk.reference)
        served.extend(chunk.served)
        merged += replace(chunk, reference=(), served=())
        log.merge(own_log)
        if session.may_stop(log):
            session.keep_examples(len(served), log)
            break
    return replace(merged, reference=reference, served=served)
