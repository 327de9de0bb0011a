"""The experiments that explain a failure, in the same order for every kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tritonproof.core.results import Diagnosis
from tritonproof.core.rounds import Round, Sender
from tritonproof.reports.wording import counted
from tritonproof.validation.comparison import Comparator
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.saved_case import CONCURRENT_TRIES

_HISTORY_SIZES = (0, 1, 2, 8)
_ROUND_SIZES = (3, 4, 8, 16)
_STATEFUL = "The answer to one input depends on when it is asked."

# A diagnosis, and the rounds that show the failure. The last round is the one that goes wrong.
Explanation = tuple[Diagnosis, Sequence[Round]]


class Investigation(ABC):
    """Asks in turn whether the files, other requests, or the server alone cause the failure."""

    def __init__(
        self,
        log: RequestLog,
        client: Sender,
        comparator: Comparator,
        reset: Callable[[], bool],
    ) -> None:
        """`reset` reloads the model, and says whether it could."""
        assert log.failure
        self.log = log
        self.failure = log.failure
        self.cause = log.failure.comparison.worst.cause
        self.client = client
        self.comparator = comparator
        self._reset = reset

    @abstractmethod
    def blame_files(self) -> Explanation | None:
        """Run the model's files in process, and explain the failure if it shows there too."""

    @abstractmethod
    def blame_server(self) -> Explanation:
        """Explain a failure that one request shows every time, and the files do not."""

    def blame_instances(self) -> Explanation | None:
        """Explain a failure that only some instances of the model show, if that can be told."""
        return None

    def explain(self) -> Explanation:
        """Return the diagnosis, and the smallest rounds that were found to show the failure."""
        return (
            self.blame_files()
            or self.blame_instances()
            or self._blame_concurrency()
            or self._blame_history()
            or self.blame_server()
        )

    def passes(self, sender: Sender, round: Round | None = None) -> bool:
        """Say whether a round is free of this fault. By default it is the failed request alone."""
        round = round or self.failure.alone
        comparisons = self.comparator.compare(round, sender.send(round))
        return not any(each.fails_by(self.cause) for each in comparisons)

    def requests_were_merged(self) -> bool:
        """Say whether the server is known to have merged some requests of the run."""
        return False

    def describe_past(self, earlier: Sequence[Round]) -> str:
        """Return a remark on the requests after which the fault shows, if there is one to make."""
        return ""

    def _blame_concurrency(self) -> Explanation | None:
        if not (self.failure.round.concurrent and self.passes(self.client)):
            return None
        reason = "The same requests are answered rightly one at a time."
        trigger = "Only when requests are in flight together."
        if merged := self.requests_were_merged():
            trigger = "Only when requests are merged."
        diagnosis = Diagnosis("serving", reason, trigger=trigger, only_when_merged=merged)
        requests = self.failure.round.requests
        for size in (size for size in _ROUND_SIZES if size < len(requests)):
            start = Round.together(requests[:size])
            if not any(self.passes(self.client, start) for _ in range(CONCURRENT_TRIES)):
                return diagnosis, [start]
        return diagnosis, [self.failure.round]

    def _blame_history(self) -> Explanation | None:
        failure = self.failure
        earlier = self._needed_history()
        if earlier is None:
            trigger = "Only now and then: the same requests passed when they were sent again."
            return Diagnosis("serving", _STATEFUL, trigger=trigger), [
                *failure.earlier,
                failure.round,
            ]
        if not earlier:
            return None
        count = counted(sum(len(round.requests) for round in earlier), "earlier request")
        trigger = f"Only after {count}{self.describe_past(earlier)}. The same input passes alone."
        return Diagnosis("serving", _STATEFUL, trigger=trigger), [*earlier, failure.alone]

    def _needed_history(self) -> Sequence[Round] | None:
        """The fewest earlier rounds after which it fails on a fresh model. None if it never did."""
        history = self.failure.earlier
        for size in sorted({min(size, len(history)) for size in (*_HISTORY_SIZES, len(history))}):
            earlier = history[len(history) - size :]
            # Where the model cannot be reloaded, the request itself is the most neutral past.
            # Nor may such a server, which could be production, be sent the whole history again.
            gentle = [self.failure.round, *earlier[-_HISTORY_SIZES[-1] :]]
            resent = earlier if self._reset() else gentle
            for round in resent:
                self.client.send(round)
            if not self.passes(self.client):
                return earlier
        return None
