"""The torch model that the served one must equal, at each precision, behind the cache."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from tritonproof.errors import InputError
from tritonproof.files import cache_folder, fingerprint, scratch_folder
from tritonproof.runners import Runner
from tritonproof.runners.cache import DEFAULT_MAX_BYTES, CachedRunner, OutputStore
from tritonproof.runners.torch_runner import TorchRunner, require_device
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task
from tritonproof.tensors import Arrays

CACHE_SIZE_VARIABLE = "TRITONPROOF_CACHE_MB"


@dataclass(frozen=True)
class _Draw:
    runner: TorchRunner
    draw: int

    def run(self, inputs: Arrays) -> Arrays:
        return self.runner.run(inputs, self.draw)


class Reference:
    def __init__(self, task: Task, device: str, stores: list[OutputStore]) -> None:
        self._task = task
        self._device = device
        self._stores = stores
        self._runners: dict[str, TorchRunner] = {}

    def uncached(self, precision: str = "fp32") -> TorchRunner:
        if precision not in self._runners:
            load = partial(self._task.checkpoint.load, self._task.auto_class)
            outputs = [port.name for port in self._task.outputs]
            self._runners[precision] = TorchRunner(load, outputs, precision, self._device)
        return self._runners[precision]

    def at(self, precision: str = "fp32", draw: int = 0) -> Runner:
        runner: Runner = _Draw(self.uncached(precision), draw)
        libraries = [version(name) for name in ("torch", "transformers", "tritonproof")]
        identity = [self._task.checkpoint.identity, self._task.name, precision, self._hardware()]
        for store in self._stores:
            runner = CachedRunner(runner, store, fingerprint([identity, draw, libraries]))
        return runner

    def release(self, keep: str | None = None) -> None:
        for precision, runner in self._runners.items():
            if precision != keep:
                runner.release()

    def describe(self) -> dict[str, Any]:
        checkpoint = self._task.checkpoint
        return {
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "task": self._task.name,
            "device": self._device,
            "tf32": "off",
        }

    def _hardware(self) -> str:
        import torch

        if self._device == "cpu":
            return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return str(torch.cuda.get_device_name(self._device))


@contextmanager
def open_reference(task: Task, spec: Spec) -> Iterator[Reference]:
    require_device(spec.device)
    with ExitStack() as stack:
        stores = []
        if spec.cache and task.checkpoint.identity:
            stores.append(OutputStore(cache_folder("reference") / "v1.sqlite", _cache_bytes()))
        if spec.reference_first:
            # Unbounded, since an output that was dropped would bring the reference back.
            stores.append(OutputStore(stack.enter_context(scratch_folder()) / "spool", None))
        for store in stores:
            stack.enter_context(closing(store))
        reference = Reference(task, spec.device, stores)
        stack.callback(reference.release)
        yield reference


def _cache_bytes() -> int:
    megabytes = os.environ.get(CACHE_SIZE_VARIABLE)
    if megabytes and not (megabytes.isdecimal() and int(megabytes)):
        raise InputError(f"{CACHE_SIZE_VARIABLE} must be a whole number of MiB, such as 2048.")
    return int(megabytes) << 20 if megabytes else DEFAULT_MAX_BYTES
