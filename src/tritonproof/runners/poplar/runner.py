"""Run a compiled executable on IPUs, through poptorch."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tritonproof.files import scratch_folder
from tritonproof.runners.poplar.sdk import EXECUTABLE, JOB_FILE, WorkerProcess, running_worker
from tritonproof.tensors import Arrays, Capacity, row_count


class PoptorchRunner:
    """Runs a version's executable. It holds the IPUs from its first run until it is released."""

    def __init__(self, python: str, version: Path, save_weights: Callable[[Path], None]) -> None:
        self._python = python
        self._version = version
        self._save_weights = save_weights
        self._job = json.loads((version / JOB_FILE).read_bytes())
        self._resources = ExitStack()
        self._worker: WorkerProcess | None = None

    def run(self, inputs: Arrays) -> Arrays:
        """Fill the batch up to the compiled size, run it, and return its own rows' outputs."""
        worker = self._worker or self._start()
        rows = row_count(inputs)
        path = self._folder / "arrays.npz"
        np.savez(
            path, allow_pickle=False, **Capacity(self._job["rows"], fixed_rows=True).fill(inputs)
        )
        worker.call("run", path=path)
        with np.load(path) as outputs:
            return {name: outputs[name][:rows] for name in outputs}

    def release(self) -> None:
        """End the worker, which frees the IPUs for the server."""
        self._resources.close()
        self._worker = None

    def _start(self) -> WorkerProcess:
        self._folder = self._resources.enter_context(scratch_folder())
        # On attaching, poptorch uploads the host model's weights, and not those in the file.
        self._save_weights(self._folder)
        worker = self._resources.enter_context(running_worker(self._python))
        worker.call(
            "load", job=self._job, weights=self._folder, executable=self._version / EXECUTABLE
        )
        self._worker = worker
        return worker
