"""An example that is a picture or a sound."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritonproof.data.records import PlainExample
from tritonproof.tasks.audio.segments import Segment


@dataclass(frozen=True)
class Media(PlainExample):
    """One example: where its picture or sound comes from, and its label if that is known."""

    # A path, a file's bytes, or the seed of a made-up one. It is opened when its turn comes.
    source: str | bytes | int
    where: str = ""
    label: Any = None
    # For a sound of which only a part is meant.
    segment: Segment | None = field(default=None, kw_only=True)

    @property
    def labelled(self) -> bool:
        return self.label is not None

    def files(self) -> list[Path]:
        """Return the files that it is read from: its own, and a mask that is its label."""
        named = (each for each in (self.source, self.label) if isinstance(each, str))
        # pathlib raises on a transcript that is too long for a file's name.
        return [Path(each).absolute() for each in named if os.path.isfile(each)]  # noqa: PTH113

    def content(self) -> bytes | None:
        """Return the bytes of its file, if it has one."""
        if isinstance(self.source, int):
            return None
        if self.segment and (part := self.segment.cut(self.source, self.where)):
            return part
        return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()
