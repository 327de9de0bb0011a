"""The record that each version carries: where it came from, its hashes and its verdict."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from tritonproof.errors import InputError
from tritonproof.files import sha256_of
from tritonproof.model_repository import config as configs

MANIFEST_NAME = "manifest.json"
FORMAT = "tritonproof-manifest"
FORMAT_VERSION = 1


class Manifest(BaseModel):
    # Keys from a later release survive a rewrite by this one.
    model_config = ConfigDict(frozen=True, extra="allow")

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    name: str
    version: int
    created: str
    source: dict[str, Any]
    spec: dict[str, Any]
    # Equal for two exports that would write the same files.
    export_key: str
    files: dict[str, str]
    libraries: dict[str, str]
    # The config.pbtxt that serves this version, for rolling back to it.
    config: str
    # For an ensemble: the name and config of each stage. Their files are listed as `stage-N/...`.
    stages: dict[str, str] = {}
    # False while only a pytest session has served it. A rollback passes over such a version.
    released: bool = True
    verdict: Literal["unvalidated", "pass", "inconclusive"] = "unvalidated"
    accepted_inconclusive: bool = False
    validation: dict[str, Any] | None = None

    def path_of(self, version: Path, file: str) -> Path:
        places = {f"stage-{number}": name for number, name in enumerate(self.stages, 1)}
        first, _, rest = file.partition("/")
        return (
            version.parent.parent / places[first] / "1" / rest
            if first in places
            else version / file
        )

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest | None:
    """None for a version that someone else made."""
    path = folder / MANIFEST_NAME
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    # Another tool's file of the same name is none of our business.
    with suppress(ValueError, RecursionError):
        if FORMAT.encode() not in raw and json.loads(raw) is not None:
            return None
    try:
        manifest = Manifest.model_validate_json(raw)
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged, or from a later tritonproof: {error.errors()[0]['msg']}. "
            "Restore it, upgrade, or export the model again."
        ) from error
    if manifest.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a later tritonproof. Upgrade to read it.")
    return manifest


def hash_files(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): sha256_of(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / MANIFEST_NAME
    }


def altered_files(folder: Path, manifest: Manifest) -> list[str]:
    """Each file that no longer matches the manifest, and how."""
    problems = []
    for name, digest in manifest.files.items():
        path = manifest.path_of(folder, name)
        if not path.is_file():
            problems.append(f"{name} is missing")
        elif sha256_of(path) != digest:
            problems.append(f"{name} has changed since it was published")
    for name, config in manifest.stages.items():
        if configs.read_text(folder.parent.parent / name) != config:
            problems.append(f"the config of {name} is not the one that was published")
    return problems
