"""The process that generates load. It reads a Job, and writes Ticks until its input closes."""

import os
import pickle
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tritonproof.benchmark.loop import Load, LoadLoop, Send, Tick, TimedResponse
from tritonproof.errors import ServerError
from tritonproof.triton import connect
from tritonproof.triton.client import Client, Request
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.grpc_client import GrpcClient, encode_request

_SAMPLES_PER_TICK = 16
_MAX_SAMPLES = 1000


@dataclass(frozen=True)
class Job:
    """The load that one worker generates, and where it goes."""

    endpoint: Endpoint
    timeout: float
    requests: Sequence[Request]
    connections: int
    load: Load
    keep_responses: bool


def sender(connections: Sequence[Client], requests: Sequence[Request]) -> Send:
    """Return what sends these requests, with the loop's clients spread over the connections.

    A request that is one gRPC call is serialised here, once, and its response stays serialised.
    """
    channels = [each for each in connections if isinstance(each, GrpcClient)]
    if not channels or any(type(request) is not Request for request in requests):
        return lambda client, n: requests[n].send(connections[client % len(connections)])
    messages = [encode_request(request).SerializeToString() for request in requests]
    return lambda client, n: channels[client % len(channels)].infer_serialised(messages[n])


def main() -> None:
    """Run the pickled Job on standard input, and write pickled Ticks to standard output."""
    with suppress(BrokenPipeError):
        job = pickle.load(sys.stdin.buffer)
        try:
            _run(job)
        except Exception as error:
            _write(ServerError(f"Lost Triton under load: {str(error).rstrip('.')}."))
    # Threads that wait on a lost server must not keep the process alive.
    os._exit(0)


def _run(job: Job) -> None:
    connections = [connect(job.endpoint, job.timeout) for _ in range(job.connections)]
    loop = LoadLoop(sender(connections, job.requests), job.load)
    seen: set[int] = set()
    for tick in loop.ticks():
        if job.keep_responses:
            _sample(tick, seen)
        tick.answers = [TimedResponse(*answer[:-1], response=None) for answer in tick.answers]
        _write(tick)
        if select.select([sys.stdin], [], [], 0)[0]:
            loop.stop()


def _sample(tick: Tick, seen: set[int]) -> None:
    """Keep the responses whose hashes are not yet in `seen`, while there is room."""
    for answer in tick.answers:
        sample = (answer.payload, answer.response)
        key = hash(sample)
        if key not in seen and len(tick.samples) < _SAMPLES_PER_TICK and len(seen) < _MAX_SAMPLES:
            seen.add(key)
            tick.samples.append(sample)
        if key in seen:
            tick.covered += 1


def _write(message: Tick | ServerError) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()
