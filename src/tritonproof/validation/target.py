"""What is validated, and against what."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonproof.model_repository.layout import ModelFolder
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, Task


@dataclass(frozen=True)
class ValidationTarget:
    name: str
    spec: Spec
    task: Task
    examples: Sequence[Example]
    # None for a server whose repository is not at hand.
    folder: ModelFolder | None

    @property
    def version(self) -> int | None:
        """The version that should answer."""
        return self.spec.model_version or (self.folder and self.folder.current_version()) or None

    @property
    def files(self) -> Path | None:
        return self.folder.version_path(self.version) if self.folder and self.version else None
