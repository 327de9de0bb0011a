"""The base of every reference that runs the task's own model, ours and other packages'."""

from pathlib import Path
from typing import Any

from tritonproof.core.reference import ModelReference
from tritonproof.spec import Spec
from tritonproof.tasks.model_task import ModelTask


class Reference(ModelReference):
    """What a served model must equal. Subclass this and write `run`; the rest is optional.

    docs/reference/extending.md has a whole one, and lists the members that are public.
    """

    def __init__(self, task: ModelTask, spec: Spec, files: Path | None) -> None:
        """`files` is the folder of the version under test, if that is at hand."""
        self.task = task
        self.spec = spec
        self.files = files

    def describe(self) -> dict[str, Any]:
        checkpoint = self.task.checkpoint
        return {
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "runtime": self.spec.reference_runtime,
            "device": self.spec.device,
            "tf32": "off",
        }
