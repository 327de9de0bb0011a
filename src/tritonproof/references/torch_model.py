"""The task's torch model, run in this process, as the reference."""

import platform
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import torch

from tritonproof.references.base import Reference
from tritonproof.runners.torch_runner import TorchRunner, require_device
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task
from tritonproof.tensors import Arrays

# Raise this when a change should make cached outputs out of date.
_REVISION = 3


class TorchReference(Reference):
    """Keeps one copy of the model for each precision, loaded when it is first used."""

    def __init__(self, task: Task, spec: Spec, files: Path | None) -> None:
        super().__init__(task, spec, files)
        require_device(spec.device)
        self._runners: dict[str, TorchRunner] = {}

    def run(self, inputs: Arrays) -> Arrays:
        return self.run_at(inputs, "fp32", 0)

    def run_at(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        return self.torch_runner(precision).run(inputs, draw)

    def torch_runner(self, precision: str) -> TorchRunner:
        if precision not in self._runners:
            self._runners[precision] = TorchRunner(
                self.task.load, None, precision, self.spec.device
            )
        return self._runners[precision]

    def second_opinion(self) -> TorchRunner | None:
        """The library's default attention kernel and its eager one differ on fully masked rows."""
        if not self.task.has_attention_kernels or self.spec.attention:
            return None
        eager = TorchRunner(partial(self.task.load, "eager"), None, "fp32", self.spec.device)
        return self._runners.setdefault("eager", eager)

    @property
    def notes(self) -> list[str]:
        changed = sorted({name for runner in self._runners.values() for name in runner.changed})
        shown = min(changed, key=len, default="")
        note = (
            f"The reference changes itself when it runs ({shown}), so it was reset for each input."
        )
        return [note] if changed else []

    @cached_property
    def cache_key(self) -> object:
        libraries = [version(name) for name in ("torch", "transformers", "tritonproof")]
        identity = self.task.identity
        return identity and [identity, self.task.name, self._hardware(), libraries, _REVISION]

    def release(self, keep: str | None = None) -> None:
        for precision, runner in self._runners.items():
            if precision != keep:
                runner.release()

    def _hardware(self) -> str:
        if self.spec.device == "cpu":
            return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return str(torch.cuda.get_device_name(self.spec.device))
