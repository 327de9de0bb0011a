"""A failing case in one .npz file, which replays with no reference."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from pydantic import BaseModel

from tritonproof.core.deployment import Connection, Deployment, WithCodec
from tritonproof.core.results import Json
from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, first_line
from tritonproof.tensors import Array, Arrays, restored, storable
from tritonproof.validation.comparison import Difference

FORMAT_VERSION = 4
# A race does not show every time.
CONCURRENT_TRIES = 5
# Quick requests are merged only by luck on a busy machine, so a quick case gets further tries.
_MOST_TRIES = 100
_RETRY_SECONDS = 2

# Stores an array in the file, and returns the name of its entry.
Put = Callable[[Array], str]


class CaseRecording(Protocol):
    """Rounds of requests, and what the answers to the last round should be."""

    kind: ClassVar[str]

    def store(self, put: Put) -> Json:
        """Return its keys of the file's index."""

    @classmethod
    def restore(cls, index: Json, entries: Mapping[str, Array]) -> "CaseRecording":
        """Rebuild it from a file. Raises KeyError or ValueError for a damaged one."""

    def connect(self, deployment: Deployment, with_codec: WithCodec | None) -> Connection:
        """Connect to the model, once it has loaded."""

    def replay(self, connection: Any) -> Difference:
        """Send the rounds once, and return the worst difference in the last."""


class _CaseHeader(BaseModel):
    format_version: int
    # Version 1 had no such key, since it held only tensors.
    kind: str = "tensors"
    model: str
    repository: str | None
    model_version: int | None
    stage: str


@dataclass(frozen=True)
class SavedCase:
    """A recording of a failure, and the model that it belongs to."""

    model: str
    stage: str
    recording: CaseRecording
    # None for a server behind a URL. A relative path starts at the file's folder.
    repository: str | None = None
    model_version: int | None = None

    def replay(self, connection: Any) -> Difference:
        """Send the case until it fails or has passed several times, and return the last result."""
        deadline = time.monotonic() + _RETRY_SECONDS
        for tries in range(1, _MOST_TRIES + 1):
            worst = self.recording.replay(connection)
            if not worst.passed or (tries >= CONCURRENT_TRIES and time.monotonic() > deadline):
                break
        return worst

    def save(self, path: Path) -> None:
        """Write the case as a NumPy archive with no pickles."""
        entries: Arrays = {}

        def put(array: Array) -> str:
            entries[f"tensor-{len(entries)}"] = storable(array)
            return next(reversed(entries))

        header = _CaseHeader(
            format_version=FORMAT_VERSION,
            kind=self.recording.kind,
            model=self.model,
            repository=self.repository,
            model_version=self.model_version,
            stage=self.stage,
        )
        index = header.model_dump() | self.recording.store(put)
        entries["index"] = np.array(json.dumps(index))
        np.savez_compressed(path, allow_pickle=False, **entries)

    @classmethod
    def load(cls, path: Path, recording_of: Callable[[str], type[CaseRecording]]) -> "SavedCase":
        """Read a case that this or an earlier release saved, with its modality's recording."""
        advice = "Give a case-N.npz from a report folder."
        entries = {name: restored(array) for name, array in read_arrays(path, advice).items()}
        try:
            index = json.loads(str(entries["index"]))
            header = _CaseHeader.model_validate(index)
            if header.format_version > FORMAT_VERSION:
                raise InputError(
                    f"{path} was written by a later tritonproof. Upgrade to replay it."
                )
            recording = recording_of(header.kind).restore(index, entries)
        except (KeyError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}. {advice}") from error
        return cls(header.model, header.stage, recording, header.repository, header.model_version)
