"""Run a sequence-batched model on whole sequences, from arrays to arrays.

Each row of a request is one sequence, with its steps on the second axis. The sequences of a request
are sent at the same time, so their steps interleave.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Semaphore
from typing import Any

from tritonproof.core.sequence_arrays import split_sequences, stack_sequences, with_steps
from tritonproof.errors import RequestFailed, ServerError, TritonproofError
from tritonproof.tensors import Arrays, Signature
from tritonproof.threads import in_background
from tritonproof.triton.client import Client, Request, Response
from tritonproof.triton.config_fields import SEQUENCE_ID, controls_of
from tritonproof.triton.model import TritonModel

MAX_OPEN_SEQUENCES = 257
# Triton says this when it has dropped a sequence for being idle.
_TIMED_OUT = "must specify the START flag"
_TRIES = 3


class SequenceIds:
    """Lends out ids, the most recently returned first, so that every id is used again."""

    def __init__(self, data_type: str, most: int) -> None:
        self._settings = (data_type, most)
        self._free: list[int | str] = []
        self._room = Semaphore(most)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets ids of its own."""
        return type(self), self._settings

    def unbounded(self) -> "SequenceIds":
        """Return a lender of the same kind of ids that keeps no sequence waiting."""
        return SequenceIds(self._settings[0], 2**30)

    @contextmanager
    def borrowed(self) -> Iterator[int | str]:
        """Wait until there is room for another sequence, and yield its id."""
        with self._room:
            try:
                own = self._free.pop()
            except IndexError:
                own = self._new()
            try:
                yield own
            finally:
                self._free.append(own)

    def _new(self) -> int | str:
        """Ids are large and random, so that none is that of a real client's sequence."""
        data_type = self._settings[0]
        bits = 30 if data_type.endswith("32") else 52
        number = 2**bits + secrets.randbits(bits)
        return f"tritonproof-{number}" if data_type in ("STRING", "BYTES") else number


@dataclass(frozen=True, kw_only=True)
class SequenceRequest(Request):
    """The requests for all the steps of some sequences."""

    sequences: tuple[tuple[Request, ...], ...]
    ids: SequenceIds
    # If false, no step says that it is the last, as when a client goes away.
    finish: bool = True

    def send(self, client: Client) -> tuple[tuple[Response, ...], ...]:
        first, *others = (partial(self._play, client, steps) for steps in self.sequences)
        waits: list[Callable[[], tuple[Response, ...]]] = [first, *map(in_background, others)]
        try:
            return tuple(wait() for wait in waits)
        except TritonproofError:
            # No sequence may run on into the next request.
            for wait in waits[1:]:
                with suppress(TritonproofError):
                    wait()
            raise

    def _play(self, client: Client, steps: Sequence[Request]) -> tuple[Response, ...]:
        last = len(steps) - 1 if self.finish else None
        with self.ids.borrowed() as own:
            for _ in range(_TRIES):
                try:
                    return tuple(
                        client.infer(replace(step, sequence=(own, number == 0, number == last)))
                        for number, step in enumerate(steps)
                    )
                except RequestFailed as error:
                    if _TIMED_OUT not in str(error):
                        raise
        raise ServerError(
            f"{client.endpoint.url} lost a sequence between two steps, {_TRIES} times. Raise "
            "max_sequence_idle_microseconds, or give the address of one server, not a balancer's."
        )


class SequenceModel(TritonModel):
    """A stateful model, whose signature gains an axis of steps after that of the sequences."""

    def __init__(self, client: Client, name: str, version: int | None, most: int | None) -> None:
        """`most` bounds the sequences that are open at once."""
        super().__init__(client, name, version)
        self._step = TritonModel(client, name, version)
        self._batched = bool(self.signature.max_batch_size)
        stateful = [each for each in self.member_configs() if "sequence_batching" in each]
        self.slots = min(map(_slots, stateful))
        types = (c.data_type for s in stateful for c in controls_of(s) if c.kind == SEQUENCE_ID)
        most = most or MAX_OPEN_SEQUENCES
        self._sequence_ids = SequenceIds(next(types, "UINT64"), most)
        self.signature = Signature(
            with_steps(self.signature.inputs, self._batched),
            with_steps(self.signature.outputs, self._batched),
            # Past its slots, a server must keep sequences waiting.
            min(2 * self.slots + 1, most),
            has_steps=True,
        )

    def request(self, inputs: Arrays) -> SequenceRequest:
        def encoded(step: Arrays) -> Request:
            return self._step.request({n: a[None] if self._batched else a for n, a in step.items()})

        sequences = tuple(tuple(map(encoded, steps)) for steps in split_sequences(inputs))
        return SequenceRequest(self.name, "", "", (), sequences=sequences, ids=self._sequence_ids)

    def unthrottled(self, requests: Sequence[Any]) -> list[SequenceRequest]:
        """Return these requests with no bound on their open sequences, for a load that sets one."""
        ids = self._sequence_ids.unbounded()
        return [replace(request, ids=ids) for request in requests]

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        return in_background(lambda: self.run(inputs))

    def abandon(self, inputs: Arrays) -> Arrays:
        """Send the sequences without ending them. The next ones will start again on their ids."""
        request = replace(self.request(inputs), finish=False)
        return self.outputs(request, request.send(self.client))

    def outputs(self, request: Any, response: Any) -> Arrays:
        def decoded(step: Request, answer: Response) -> Arrays:
            outputs = self._step.outputs(step, answer)
            # A script may leave the batch axis out, which the comparison then shows.
            return {n: a[0] if self._batched and len(a) == 1 else a for n, a in outputs.items()}

        pairs = zip(request.sequences, response, strict=True)
        try:
            return stack_sequences([list(map(decoded, *pair)) for pair in pairs])
        except ValueError:
            raise RequestFailed("an output changes its rank within a sequence") from None


def _slots(config: Mapping[str, Any]) -> int:
    """Return how many sequences the model works on at once."""
    candidates = config["sequence_batching"].get("oldest", {}).get("max_candidate_sequences")
    instances = sum(
        int(group.get("count", 1)) * max(len(group.get("gpus", [])), 1)
        for group in config.get("instance_group", [{}])
    )
    return max(int(candidates or config.get("max_batch_size", 0)), 1) * instances
