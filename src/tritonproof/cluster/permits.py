"""Hold all workers together to one limit on the requests in flight at a shared deployment."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tritonproof.core.rounds import Round, Sender


class Permits:
    """This Ray actor lets a worker send requests once there is room for them, in order of asking.

    A permit ends with the request's own timeout, so that a lost worker cannot keep it.
    """

    def __init__(self, limit: int, seconds: float) -> None:
        self._limit = limit
        self._seconds = seconds
        # The number of requests of each permit, and when it ends.
        self._held: dict[int, tuple[int, float]] = {}
        self._issued = 0
        self._queue = asyncio.Lock()
        self._returned = asyncio.Event()

    async def take(self, requests: int) -> int:
        """Wait for room for that many requests, and return the permit's number."""
        async with self._queue:
            while self._in_flight() + min(requests, self._limit) > self._limit:
                self._returned.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._returned.wait(), 1)
            self._issued += 1
            self._held[self._issued] = (requests, time.monotonic() + self._seconds)
            return self._issued

    async def give_back(self, permit: int) -> None:
        """Make room for others."""
        self._held.pop(permit, None)
        self._returned.set()

    def _in_flight(self) -> int:
        return sum(count for count, ends in self._held.values() if ends > time.monotonic())


@contextmanager
def permitted(permits: Any, requests: int) -> Iterator[None]:
    """Hold a permit of the `Permits` actor for the `with` block."""
    import ray

    permit = ray.get(permits.take.remote(requests))
    try:
        yield
    finally:
        permits.give_back.remote(permit)


class SharedClient:
    """A client that sends a round only under a permit."""

    def __init__(self, client: Sender, permits: Any) -> None:
        self._client = client
        self._permits = permits

    def send(self, round: Round) -> list[Any]:
        """Return the answer to each request in order, or the RequestFailed in its place."""
        with permitted(self._permits, 1 if round.mode == "sync" else len(round.requests)):
            return self._client.send(round)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)
