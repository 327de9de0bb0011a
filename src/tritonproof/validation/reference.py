"""The torch model that the served one must equal, at each precision, behind the cache."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from tritonproof.errors import InputError
from tritonproof.files import cache_folder, fingerprint, scratch_folder
from tritonproof.references.cache import DEFAULT_MAX_BYTES, CachedRunner, OutputStore
from tritonproof.runners import Runner
from tritonproof.runners.poplar.runner import PoptorchRunner
from tritonproof.runners.poplar.sdk import JOB_FILE, find_python
from tritonproof.runners.torch_runner import TorchRunner, require_device
from tritonproof.spec import Spec
from tritonproof.tasks.base import PretrainedTask, Task
from tritonproof.tensors import Arrays

CACHE_SIZE_VARIABLE = "TRITONPROOF_CACHE_MB"


@dataclass(frozen=True)
class _Calling:
    run: Callable[[Arrays], Arrays]


class Reference:
    def __init__(self, task: Task, device: str, stores: list[OutputStore]) -> None:
        self._task = task
        self._device = device
        self._stores = stores
        self._runners: dict[str, TorchRunner] = {}

    def uncached(self, precision: str = "fp32") -> TorchRunner:
        if precision not in self._runners:
            self._runners[precision] = TorchRunner(
                self._task.load, self._outputs, precision, self._device
            )
        return self._runners[precision]

    def at(self, precision: str = "fp32", draw: int = 0) -> Runner:
        run = partial(self.uncached(precision).run, draw=draw)
        return self.cached(run, [precision, self._outputs, draw])

    def tapped(self, precision: str, boundaries: list[str]) -> Runner:
        run = partial(self.uncached(precision).tap, boundaries=boundaries)
        return self.cached(run, [precision, boundaries])

    def cached(self, run: Callable[[Arrays], Arrays], settings: object) -> Runner:
        runner = cast(Runner, _Calling(run))
        for store in self._stores:
            runner = CachedRunner(runner, store, fingerprint([self._identity, settings]))
        return runner

    @cached_property
    def _identity(self) -> object:
        libraries = [version(name) for name in ("torch", "transformers", "tritonproof")]
        return [self._task.identity, self._task.name, self._hardware(), libraries]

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

    @property
    def _outputs(self) -> list[str]:
        return [port.name for port in getattr(self._task, "outputs", ())]

    def _hardware(self) -> str:
        import torch

        if self._device == "cpu":
            return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return str(torch.cuda.get_device_name(self._device))


class PoptorchReference(Reference):
    """The served executable itself, which has one precision. Its rounding then measures 0."""

    def __init__(self, task: Task, runner: PoptorchRunner, stores: list[OutputStore]) -> None:
        super().__init__(task, "cpu", stores)
        self._runner = runner

    def uncached(self, precision: str = "fp32") -> Any:
        return self._runner

    def at(self, precision: str = "fp32", draw: int = 0) -> Runner:
        return self.cached(self._runner.run, "poptorch")

    def release(self, keep: str | None = None) -> None:
        if keep is None:
            self._runner.release()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"device": "ipu"}


@contextmanager
def open_reference(task: Task, spec: Spec, files: Path | None = None) -> Iterator[Reference]:
    """`files` is the folder of the version under test, if that is at hand."""
    on_ipus = spec.reference_runtime == "poptorch"
    require_device(spec.device)
    with ExitStack() as stack:
        stores = []
        if spec.cache and not (on_ipus or spec.golden_only) and task.identity:
            stores.append(OutputStore(cache_folder("reference") / "v1.sqlite", _cache_bytes()))
        if spec.runs_reference_first:
            # Unbounded, since an output that was dropped would bring the reference back.
            stores.append(OutputStore(stack.enter_context(scratch_folder()) / "spool", None))
        for store in stores:
            stack.enter_context(closing(store))
        reference = Reference(task, spec.device, stores)
        if on_ipus:
            if not (files and (files / JOB_FILE).is_file() and isinstance(task, PretrainedTask)):
                raise spec.mistake(
                    "reference_runtime",
                    "poptorch needs a PopEF export of ours in --repository. Use torch otherwise.",
                )
            runner = PoptorchRunner(find_python(spec.poplar_python)[0], files, task.save)
            reference = PoptorchReference(task, runner, stores)
        stack.callback(reference.release)
        yield reference


def _cache_bytes() -> int:
    megabytes = os.environ.get(CACHE_SIZE_VARIABLE)
    if megabytes and not (megabytes.isdecimal() and int(megabytes)):
        raise InputError(f"{CACHE_SIZE_VARIABLE} must be a whole number of MiB, such as 2048.")
    return int(megabytes) << 20 if megabytes else DEFAULT_MAX_BYTES
