"""Read the record that each version carries: its source, its files' hashes and its verdict."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from tritonproof.errors import InputError
from tritonproof.files import sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.origins import shown

MANIFEST_NAME = "manifest.json"
FORMAT = "tritonproof-manifest"
FORMAT_VERSION = 1


class Manifest(BaseModel):
    """The contents of a version's manifest.json."""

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
    # False until the repository's config has served it. A rollback passes over such a version.
    released: bool = True
    # It is "fail" once a later `check` has failed a version that was already published.
    verdict: Literal["unvalidated", "pass", "inconclusive", "fail"] = "unvalidated"
    accepted_inconclusive: bool = False
    validation: dict[str, Any] | None = None

    @property
    def standing(self) -> str:
        """The verdict with any caveat about the weights, such as "pass, random weights"."""
        return ", ".join(map(str, filter(None, [self.verdict, self.source.get("caveat")])))

    @property
    def is_approved(self) -> bool:
        """Whether a `check` let this version through: it passed, or was accepted inconclusive."""
        return self.verdict == "pass" or self.accepted_inconclusive

    @property
    def is_rollback_target(self) -> bool:
        """Whether a rollback may choose this version: it was once served, and has not failed."""
        return self.released and self.verdict != "fail"

    def path_of(self, version: Path, file: str) -> Path:
        """Return where one of `files` lies, given the version's folder. A stage has its own."""
        places = {f"stage-{number}": name for number, name in enumerate(self.stages, 1)}
        first, _, rest = file.partition("/")
        return (
            version.parent.parent / places[first] / "1" / rest
            if first in places
            else version / file
        )

    def to_json(self) -> str:
        """Return the text of manifest.json."""
        return self.model_dump_json(indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest in a version's folder, or None if someone else made the version."""
    path = folder / MANIFEST_NAME
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it.") from error
    # Another tool's file of the same name is none of our business.
    with suppress(ValueError, RecursionError):
        if FORMAT.encode() not in raw and json.loads(raw) is not None:
            return None
    try:
        manifest = Manifest.model_validate_json(raw)
    except ValidationError as error:
        raise InputError(
            f"{shown(path)} is damaged, or from a later tritonproof: {error.errors()[0]['msg']}. "
            "Restore it, or upgrade tritonproof."
        ) from error
    if manifest.format_version > FORMAT_VERSION:
        raise InputError(f"{shown(path)} was written by a later tritonproof. Upgrade to read it.")
    return manifest


def hash_files(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file in a version's folder but its manifest, by relative path."""
    return {
        path.relative_to(folder).as_posix(): sha256_of(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / MANIFEST_NAME
    }


def altered_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return a sentence for each file that no longer matches the manifest."""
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
