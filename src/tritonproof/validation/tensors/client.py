"""Speak to a served model in a task's names, and look between the steps of an ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tritonproof.core.binding import Binding
from tritonproof.core.deployment import TensorConnection, TensorOutcome
from tritonproof.core.reference import NEEDS_STATE
from tritonproof.core.rounds import Round, ask
from tritonproof.errors import InputError, RequestFailed
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.finishing.json_answers import split_by_row
from tritonproof.tensors import Array, Arrays, Signature, as_text, is_text, row_count, strings
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.declarations import DeclarationLog, as_declared
from tritonproof.validation.tensors.first_contact import settled_signature
from tritonproof.validation.tensors.interface import Interface, without_ignored


class WithInnerTensors(TensorConnection):
    """An ensemble that also gives some tensors from between its steps, by calling those."""

    def __init__(self, outer: TensorConnection, tensors: Sequence[str]) -> None:
        ensemble = outer.ensemble()
        if not (ensemble and ensemble.makers.keys() >= set(tensors)):
            names = " and ".join(f"'{name}'" for name in tensors)
            raise InputError(f"No step of '{outer.name}' gives {names}. Validate it anew.")
        self._outer = outer
        self._ensemble = ensemble
        self._tensors = tensors
        self.name = outer.name
        inner = map(ensemble.declaration_of, tensors)
        self.signature = replace(outer.signature, outputs=(*outer.signature.outputs, *inner))

    def run(self, inputs: Arrays) -> Arrays:
        return self._outer.run(inputs) | self._inner(inputs)

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        wait = self._outer.submit(inputs)
        return lambda: wait() | self._inner(inputs)

    def require_unchanged(self) -> None:
        self._outer.require_unchanged()

    def _inner(self, inputs: Arrays) -> Arrays:
        trace = self._ensemble.trace(inputs, until=self._tensors)
        if trace.error:
            raise trace.error
        # Rows past the request's own are the further windows of long texts.
        rows = row_count(inputs) if self.signature.max_batch_size else None
        return {name: a[:rows] for name, a in trace.tensors.items() if name in self._tensors}


@dataclass(frozen=True)
class TensorClient:
    """Takes requests in the task's names, and gives the served model's answers in them."""

    connection: TensorConnection
    # The same model, giving `inner_tensors` too.
    sender: TensorConnection
    # The tensors between an ensemble's steps that are compared beside its outputs.
    inner_tensors: tuple[str, ...]
    # The sender's signature, with what each of a classifier's outputs was found to hold.
    signature: Signature
    interface: Interface
    declarations: DeclarationLog
    # Those of the task's ways to send an input that the model answers.
    answered_ways: Sequence[str]

    @property
    def binding(self) -> Binding:
        return self.interface.binding

    @property
    def codec(self) -> Codec:
        return self.interface.codec

    def send(self, round: Round) -> list[TensorOutcome]:
        """Return one outcome for each request, in order."""
        requests = [self.binding.outgoing(request) for request in round.requests]
        outcomes = self.sender.send(replace(round, requests=requests))
        return list(map(self.incoming, outcomes, requests))

    def run(self, inputs: Arrays) -> Arrays:
        """Send one request, and raise RequestFailed if it fails."""
        return ask(self, inputs)

    def incoming(self, outcome: TensorOutcome, request: Arrays | None = None) -> TensorOutcome:
        """Put a response into the task's names, and note where it breaks a declaration."""
        if isinstance(outcome, RequestFailed):
            return outcome
        if self.connection.on_response is None:
            self.declarations.record(request, outcome)
        if request and self.interface.task.raw_inputs:
            outcome = {name: _by_row(array, row_count(request)) for name, array in outcome.items()}
        return self.binding.incoming(as_declared(outcome, self.signature))


def _by_row(array: Array, rows: int) -> Array:
    """A script may answer a whole batch with one text in JSON."""
    if rows < 2 or array.size != 1 or not is_text(array):
        return array
    parts = split_by_row(as_text(array).item(), rows)
    return strings(parts, (rows, *array.shape[1:])) if parts else array


def require_readable(connection: TensorConnection) -> None:
    """Refuse a model that streams or keeps state, which the task's own model never does."""
    if connection.signature.has_steps:
        raise InputError(NEEDS_STATE)
    if connection.config.streams:
        raise InputError(f"'{connection.name}' streams its responses, which this task cannot read.")


def open_client(run: Run, connection: TensorConnection) -> TensorClient:
    """Find out how to speak to the model, which may take a few requests.

    Raises SignatureMismatch or InputError if the task's tensors cannot be matched to its own.
    """
    task = run.task
    assert isinstance(task, TensorTask)
    looks_inside = (
        run.looks_inside and run.model_reference and not (run.golden_only or run.with_codec)
    )
    inner = _network_outputs(task, connection) if looks_inside else ()
    client = _client(run, connection, inner)
    if looks_inside and (scores := _inner_scores(run, client)):
        return _client(run, connection, (scores,))
    return client


def _client(run: Run, connection: TensorConnection, inner: tuple[str, ...]) -> TensorClient:
    sender = WithInnerTensors(connection, inner) if inner else connection
    signature, ways = settled_signature(run, sender)
    declarations = DeclarationLog(without_ignored(connection.wire_signature, run).outputs)
    if run.with_codec:
        connection.on_response = partial(declarations.record, None)
    return TensorClient(
        connection, sender, inner, signature, Interface.of(run, signature), declarations, ways
    )


def _network_outputs(task: TensorTask, connection: TensorConnection) -> tuple[str, ...]:
    """Name the model's outputs inside our own export that takes raw input, if this is one."""
    names = tuple(port.name for port in task.outputs)
    is_ours = connection.config.finished_tensors >= set(names)
    return names if is_ours and connection.ensemble() else ()


def _inner_scores(run: Run, client: TensorClient) -> str | None:
    """Find the scores inside an ensemble that gives only labels, which hide small errors."""
    binding = client.binding
    classes = client.interface.task.classes
    gives_scores = any(port.kind == "float" for port in binding.output_ports)
    if not classes or gives_scores or binding.unbatched:
        return None
    ensemble = client.connection.ensemble()
    if ensemble is None:
        return None
    codec = client.codec
    inputs = codec.collate(codec.encode(run.examples[:1])[:1])
    real = codec.significant(inputs)
    trace = ensemble.trace(binding.outgoing(inputs))
    if trace.error:
        return None
    inner = ensemble.makers.keys() - {info.name for info in client.signature.outputs}
    for name, array in trace.tensors.items():
        fits = array.shape[:1] == real.shape[:1] and array.shape[real.ndim :] == (
            len(classes.names),
        )
        if fits and array.dtype.kind == "f" and name in inner:
            return name
    return None
