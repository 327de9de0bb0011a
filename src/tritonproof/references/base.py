"""What the validation needs of a reference, and what a reference may offer beyond that."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonproof.runners import Runner
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task
from tritonproof.tensors import Arrays

if TYPE_CHECKING:
    from tritonproof.runners.torch_runner import TorchRunner


class Reference(ABC):
    """What a served model must equal. Subclass this and write `run`; the rest is optional.

    docs/extending.md has a whole one, and lists the members that are public.
    """

    def __init__(self, task: Task, spec: Spec, files: Path | None) -> None:
        """`files` is the folder of the version under test, if that is at hand."""
        self.task = task
        self.spec = spec
        self.files = files

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Return the model's outputs for a batch. Both are NumPy arrays under the task's names."""

    def run_at(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        """Run at another precision, so that the reference's own rounding can be measured.

        Each `draw` above 0 should round differently, as another honest kernel might. A reference
        that has one precision measures no rounding, and so is held to that precision's floor.
        """
        return self.run(inputs)

    def second_opinion(self) -> Runner | None:
        """Return another honest implementation. Where the two disagree, an input is undefined."""
        return None

    @property
    def notes(self) -> list[str]:
        """What the report should say of how the reference has behaved."""
        return []

    def torch_runner(self, precision: str) -> "TorchRunner | None":
        """Expose the torch modules, which naming a wrong layer and scoring generated text need."""
        return None

    @property
    def cache_key(self) -> object:
        """All that decides the outputs besides the inputs, as JSON. With None, nothing is kept."""
        return None

    def release(self, keep: str | None = None) -> None:  # noqa: B027 (optional)
        """Free the memory and devices of every precision but `keep`. It may be run again later."""

    def describe(self) -> dict[str, Any]:
        """Return what the report says of the reference."""
        checkpoint = self.task.checkpoint
        return {
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "task": self.task.name,
            "runtime": self.spec.reference_runtime,
            "device": self.spec.device,
            "tf32": "off",
        }
