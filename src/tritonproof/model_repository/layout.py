"""Where things are in a repository, and what can be read without a lock."""

import re
from dataclasses import dataclass
from pathlib import Path

from tritonproof.errors import InputError, did_you_mean
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.manifest import Manifest, read_manifest
from tritonproof.triton.model import ensemble_steps


def model_names(root: Path) -> list[str]:
    """Triton takes every folder in the root for a model, hidden ones too."""
    try:
        return sorted(path.name for path in root.iterdir() if path.is_dir())
    except OSError as error:
        raise InputError(
            f"Cannot read the repository {root}: {error.strerror}. Check --repository."
        ) from error


def stage_name(ensemble: str, version: int, number: int) -> str:
    """Each version has stages of its own, so that none ever changes under a running server."""
    return f"{ensemble}.v{version}.stage{number}"


def stage_owner(name: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(.+)\.v(\d+)\.stage\d+", name)
    return (match[1], int(match[2])) if match else None


def top_models(root: Path) -> list[str]:
    """Without the stages, which belong to their ensembles."""
    return [name for name in model_names(root) if not stage_owner(name)]


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    name: str

    def __post_init__(self) -> None:
        if self.name in ("", ".", "..") or any(mark in self.name for mark in "/\\\0"):
            raise InputError(
                f"'{self.name}' is not a model's name. Give the name of a folder in the "
                "repository, and the repository itself with --repository."
            )

    @classmethod
    def existing(cls, root: Path, name: str) -> "ModelFolder":
        folder, names = cls(root, name), model_names(root)
        if name not in names:
            raise InputError(f"{root} has no model '{name}'. {did_you_mean(name, names)}")
        return folder

    @property
    def path(self) -> Path:
        return self.root / self.name

    def side_file(self, purpose: str) -> Path:
        """A plain file in the root, where Triton ignores it. No model's name holds a '='."""
        return self.root / f".tritonproof={self.name}={purpose}"

    def version_path(self, version: int) -> Path:
        return self.path / str(version)

    def versions(self) -> list[int]:
        """Triton skips folders that are not numbers, and numbers with a leading zero."""
        names = [path.name for path in self.path.glob("*") if path.is_dir()]
        return sorted(int(n) for n in names if n.isascii() and n.isdigit() and n == str(int(n)))

    def stages(self) -> dict["ModelFolder", int]:
        """Those that are in the repository, with the version that each belongs to."""
        owners = {name: stage_owner(name) for name in model_names(self.root)}
        return {
            ModelFolder(self.root, n): o[1] for n, o in owners.items() if o and o[0] == self.name
        }

    def config(self) -> configs.Config:
        return configs.read(self.path)

    def served_versions(self) -> list[int]:
        return configs.served_versions(self.config(), self.versions())

    def current_version(self) -> int | None:
        """The one that answers a request with no version in it."""
        return max(self.served_versions(), default=None)

    def ensemble_pins(self) -> dict[int, str]:
        """Versions of this model that an ensemble asks for by number, with that ensemble."""
        return {
            int(step["model_version"]): name
            for name in model_names(self.root)
            for step in ensemble_steps(ModelFolder(self.root, name).config())
            if step.get("model_name") == self.name and int(step.get("model_version", -1)) > 0
        }

    def manifest(self, version: int | None) -> Manifest | None:
        return None if version is None else read_manifest(self.version_path(version))

    def require_version(self, version: int) -> None:
        if version not in self.versions():
            present = ", ".join(map(str, self.versions())) or "none"
            raise InputError(f"'{self.name}' has no version {version}. It has: {present}.")
