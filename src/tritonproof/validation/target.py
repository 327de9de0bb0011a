"""The deployed model that a run validates."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.manifest import Manifest
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, Task


@dataclass(frozen=True)
class ValidationTarget:
    """A model's name on the server, with the task, examples and settings that it is judged by."""

    name: str
    spec: Spec
    task: Task
    examples: Sequence[Example]
    # None for a server whose repository is not at hand.
    folder: ModelFolder | None
    # Whether an ensemble's steps may be called too, to see the scores behind its labels.
    looks_inside: bool = True

    @property
    def version(self) -> int | None:
        """The version that should answer."""
        return self.spec.model_version or (self.folder and self.folder.current_version()) or None

    @property
    def files(self) -> Path | None:
        """The folder of that version, if the repository is at hand."""
        return self.folder.version_path(self.version) if self.folder and self.version else None

    @property
    def manifest(self) -> Manifest | None:
        """The manifest of that version, if we exported it."""
        return self.folder.manifest(self.version) if self.folder and self.version else None
