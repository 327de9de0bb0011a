"""Run load workers as processes, and merge their reports into one stream."""

import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from tritonproof.benchmark.loop import Tick
from tritonproof.benchmark.worker import Job
from tritonproof.errors import EnvironmentProblem, ServerError

# Not multiprocessing, which would import the caller's script again.
_COMMAND = [sys.executable, "-P", "-c", "from tritonproof.benchmark.worker import main; main()"]


class WorkerPool:
    """The running workers of one level of load."""

    def __init__(self, workers: "Sequence[subprocess.Popen[bytes]]") -> None:
        self._workers = workers
        self._ticks: queue.SimpleQueue[Tick | ServerError | None] = queue.SimpleQueue()
        self._stopping = False
        for worker in workers:
            threading.Thread(target=self._read, args=[worker.stdout], daemon=True).start()

    def ticks(self) -> Iterator[Tick]:
        """Yield every worker's reports. After `stop`, this ends once the last one has finished."""
        running = len(self._workers)
        while running:
            tick = self._ticks.get()
            if tick is None and not self._stopping:
                raise EnvironmentProblem("A load worker died. Check the memory of this machine.")
            if tick is None:
                running -= 1
            elif isinstance(tick, ServerError):
                raise tick
            else:
                yield tick

    def stop(self) -> None:
        """Tell the workers to start no more requests."""
        self._stopping = True
        for worker in self._workers:
            if worker.stdin:
                worker.stdin.close()

    def _read(self, stream: IO[bytes]) -> None:
        with suppress(EOFError, ValueError, pickle.UnpicklingError):
            while True:
                self._ticks.put(pickle.load(stream))
        self._ticks.put(None)


@contextmanager
def running(jobs: Sequence[Job]) -> Iterator[WorkerPool]:
    """Start a worker for each job and yield their pool, killing any that are left at the end."""
    with ExitStack() as stack:
        workers = []
        for job in jobs:
            pipe = subprocess.PIPE
            worker = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
            assert worker.stdin
            pickle.dump(job, worker.stdin)
            worker.stdin.flush()
        yield WorkerPool(workers)
