"""The model on trial, and the two ways in which it is spoken to. `deployments` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

from tritonproof.core.ensemble import Ensemble
from tritonproof.core.generation import Generation, GenerationDefaults, GenerationRequest, Generator
from tritonproof.core.results import Unaccounted
from tritonproof.core.rounds import Round, attempt, patiently
from tritonproof.errors import InputError, QueueFull, RequestFailed, UnknownSignature
from tritonproof.tensors import Arrays, Signature
from tritonproof.threads import in_background

TensorOutcome = Arrays | RequestFailed
TextOutcome = list[Generation] | RequestFailed
# What a model is for, which chooses the endpoint on a server that has one for each purpose.
Purpose = Literal["embedding", "ranking", "chat", "completion", "other"]
_PURPOSE_OF_INPUT: Mapping[str, Purpose] = {
    "input": "embedding",
    "document": "ranking",
    "messages": "chat",
    "prompt": "completion",
}


def purpose_of(inputs: Iterable[str]) -> Purpose | None:
    """Return the purpose that the names of some inputs show, if they do."""
    return next(filter(None, map(_PURPOSE_OF_INPUT.get, inputs)), None)


@dataclass(frozen=True)
class ServingConfig:
    """What a model's config says of how it is served. The defaults are for one with no config."""

    # Whether the server takes the first axis for a batch, and may merge requests along it.
    batches: bool = False
    may_merge: bool = False
    # The most instances that the model, or any of its steps, has.
    instances: int = 1
    streams: bool = False
    has_label_file: bool = False
    is_ensemble: bool = False
    # For an export of ours: the tensors between its stages, and those that its last step is given.
    stage_boundaries: tuple[str, ...] = ()
    finished_tensors: frozenset[str] = frozenset()
    # How many states the server keeps for the model.
    states: int = 0
    # Where this server pairs states as written, and a native backend need not: each pair that the
    # two would differ on, as a problem and its fix. None on any other server.
    crossed_states: tuple[tuple[str, str], ...] | None = None


class TensorConnection(ABC):
    """A served model that takes and gives tensors, under its own names.

    A subclass sets the attributes and writes `run`. The rest is what it may offer.
    """

    name: str
    signature: Signature
    version: int | None = None
    # What the report says of the server.
    description: Mapping[str, Any]
    config = ServingConfig()
    # The whole config, in the server's own terms.
    settings: Mapping[str, Any] = {}
    # The model's tensors that this connection leaves out.
    unaccounted: Sequence[Unaccounted] = ()
    # A connection that changes responses calls this with each as it came.
    on_response: Callable[[Arrays], None] | None = None

    @property
    def wire_signature(self) -> Signature:
        """The tensors as the server declares them."""
        return self.signature

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Send one request, and return its outputs or raise RequestFailed."""

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        """Send a request without waiting, and return a function that waits for its outputs."""
        return in_background(partial(self.run, inputs))

    def abandon(self, inputs: Arrays) -> Arrays:
        """Send sequences, and never tell the server that they have ended."""
        return self.run(inputs)

    def for_load(self) -> "TensorConnection":
        """Return a connection that sends nothing but what it is given."""
        return self

    def ensemble(self) -> Ensemble | None:
        """Return the model's steps, if it has some that can be called one by one."""
        return None

    def merged_requests(self) -> int | None:
        """Return how many executions batching has saved so far, if the server counts them."""
        return None

    def class_names(self, inputs: Arrays, output: str) -> dict[int, str]:
        """Return the server's names for an output's classes by number, or raise RequestFailed."""
        raise RequestFailed("it has no classification extension")

    def is_same_model(self, other: "TensorConnection") -> bool:
        """Say whether both lead to one model on one server. Each must have answered a request."""
        places = {(each.description.get("url"), each.name, each.version) for each in (self, other)}
        return len(places) == 1

    def require_unchanged(self) -> None:  # noqa: B027 (optional)
        """Raise ServerError if a rollout has replaced the model, which would explain a failure."""

    def send(self, round: Round) -> list[TensorOutcome]:
        """Return one outcome for each request, in order."""
        waits = [self._start(request, round) for request in round.requests]
        outcomes = [attempt(wait) for wait in waits]
        if any(isinstance(outcome, RequestFailed) for outcome in outcomes):
            self.require_unchanged()
        for index, request in enumerate(round.requests):
            if isinstance(outcomes[index], QueueFull):
                outcomes[index] = attempt(partial(patiently, partial(self.run, request)))
        return outcomes

    def _start(self, request: Arrays, round: Round) -> Callable[[], Arrays]:
        if round.mode == "unfinished":
            return partial(self.abandon, request)
        if round.mode == "sync":
            return partial(self.run, request)
        return self.submit(request)


@dataclass(frozen=True)
class TextConnection:
    """A generator behind a server, or one that runs a version's files in process."""

    generator: Generator
    description: Mapping[str, Any] = field(default_factory=dict)
    version: int | None = None

    def send(self, round: Round) -> list[TextOutcome]:
        """Return one outcome for each request, in order."""
        with ThreadPoolExecutor(len(round.requests) if round.concurrent else 1) as threads:
            return list(threads.map(self._outcome, round.requests))

    def _outcome(self, request: GenerationRequest) -> TextOutcome:
        prompts = list(map(self.generator.features.sendable, request.prompts))
        generate = partial(self.generator.generate, prompts, request.settings)
        return attempt(partial(patiently, generate))


Connection = TensorConnection | TextConnection
# Puts a user's codec around a connection.
WithCodec = Callable[[TensorConnection], TensorConnection]


class ScriptLines(Protocol):
    """Tells which lines of a deployment's scripts run."""

    def newly_run(self) -> set[tuple[str, int]]:
        """Return the script and the number of each line that has run since the last question."""

    def unreached(self) -> dict[str, list[int]]:
        """Return those that never ran, for each imported script, by its path in the repository."""


class Deployment:
    """One model on one server. A subclass writes one or both ways to connect to it."""

    # Whether we started the server, so that it is not production.
    managed = False

    @property
    def notes(self) -> Sequence[str]:
        """What the report should say of the server."""
        return ()

    def connect_tensors(
        self, most_sequences: int | None = None, purpose: Purpose | None = None
    ) -> TensorConnection:
        """Connect to the loaded model. At most `most_sequences` may be open at once."""
        raise InputError("This server only generates text. Check --reference and --task.")

    def connect_text(self, defaults: GenerationDefaults) -> TextConnection:
        """Connect to the loaded model as one that generates text."""
        raise UnknownSignature("This server is no engine that generates text.")

    def load(self) -> None:
        """Load the model or raise LoadRefused, if the server is ours to control."""

    def counting_lines(self) -> AbstractContextManager[ScriptLines | None]:
        """Count the lines that its scripts run, if it can be done. Load it inside the block."""
        return nullcontext()

    def over_other_protocol(self) -> AbstractContextManager["Deployment | None"]:
        """Give the same model over HTTP in place of gRPC or the reverse, if that can be done."""
        return nullcontext()

    def reset(self) -> bool:
        """Clear any state that the model has gathered, and say whether that could be done."""
        return False

    def log_tail(self) -> str:
        """Return the end of the server's log, if it is ours to read."""
        return ""

    def shares_library(self, library: str) -> bool:
        """Say whether the server is known to run the version of a library that this process has."""
        return False


OpenDeployment = Callable[[], AbstractContextManager[Deployment]]
