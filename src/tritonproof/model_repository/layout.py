"""Name the folders and files of a model repository, and read them without taking a lock."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tritonproof.errors import InputError, did_you_mean
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.manifest import Manifest, read_manifest
from tritonproof.model_repository.origins import shown
from tritonproof.triton.model import ensemble_steps


def model_names(root: Path) -> list[str]:
    """Return the name of every folder in the root. Triton takes even a hidden one for a model."""
    try:
        return sorted(path.name for path in root.iterdir() if path.is_dir())
    except OSError as error:
        raise InputError(
            f"Cannot read the repository {root}: {error.strerror}. Check --repository."
        ) from error


def stage_name(ensemble: str, version: int, number: int) -> str:
    """Return the model name of one stage of a pipeline.

    Each version has stages of its own, so that none ever changes under a running server.
    """
    return f"{ensemble}.v{version}.stage{number}"


def stage_owner(name: str) -> tuple[str, int] | None:
    """Return the ensemble and version that a stage belongs to, or None for any other name."""
    match = re.fullmatch(r"(.+)\.v(\d+)\.stage\d+", name)
    return (match[1], int(match[2])) if match else None


def step_key(name: str) -> str:
    """Return a step's key in `triton_config`: its name, or for a stage, such as `stage2`."""
    return name.rpartition(".")[2] if stage_owner(name) else name


def top_models(root: Path) -> list[str]:
    """Return the names of the repository's models, without the stages of its pipelines."""
    return [name for name in model_names(root) if not stage_owner(name)]


@dataclass(frozen=True)
class ModelFolder:
    """One model's folder in a repository. The folder need not exist yet."""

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
        """Return the folder of the model `name`, or raise InputError if there is none."""
        folder = cls(root, name)
        names = model_names(root)
        if name not in names:
            raise InputError(f"{shown(root)} has no model '{name}'. {did_you_mean(name, names)}")
        return folder

    @property
    def path(self) -> Path:
        return self.root / self.name

    def side_file(self, purpose: str) -> Path:
        """Return the path of one of our own files for this model, such as its lock.

        It is a plain file in the root, where Triton ignores it. No model's name holds a '='.
        """
        return self.root / f".tritonproof={self.name}={purpose}"

    def version_path(self, version: int) -> Path:
        """Return the folder of a version, whether or not it exists."""
        return self.path / str(version)

    def versions(self) -> list[int]:
        """Return the versions in rising order. Like Triton, skip numbers with a leading zero."""
        names = [path.name for path in self.path.glob("*") if path.is_dir()]
        return sorted(int(n) for n in names if n.isascii() and n.isdigit() and n == str(int(n)))

    def stages(self) -> dict["ModelFolder", int]:
        """Return this model's stages in the repository, with the version that each belongs to."""
        owners = {name: stage_owner(name) for name in model_names(self.root)}
        return {
            ModelFolder(self.root, name): owner[1]
            for name, owner in owners.items()
            if owner and owner[0] == self.name
        }

    def config(self) -> configs.Config:
        """Return the parsed config.pbtxt, which is empty if the file is missing or broken."""
        return configs.read(self.path)

    def served_versions(self) -> list[int]:
        """Return the versions that the config tells Triton to load, in rising order."""
        return configs.served_versions(self.config(), self.versions())

    def current_version(self) -> int | None:
        """Return the version that answers a request which names none."""
        return max(self.served_versions(), default=None)

    def ensemble_pins(self) -> dict[int, str]:
        """Return each version that an ensemble asks for by number, with that ensemble's name."""
        return {
            int(step["model_version"]): name
            for name in model_names(self.root)
            for step in ensemble_steps(ModelFolder(self.root, name).config())
            if step.get("model_name") == self.name and int(step.get("model_version", -1)) > 0
        }

    def manifest(self, version: int | None) -> Manifest | None:
        """Return a version's manifest, or None if it has none. A damaged one raises InputError."""
        return None if version is None else read_manifest(self.version_path(version))

    def readable_manifest(self, version: int | None) -> Manifest | None:
        """Return a version's manifest, or None if it has none or a damaged one."""
        with suppress(InputError):
            return self.manifest(version)
        return None

    def require_version(self, version: int) -> None:
        """Raise InputError unless the model has this version."""
        if version not in self.versions():
            present = ", ".join(map(str, self.versions())) or "none"
            raise InputError(f"'{self.name}' has no version {version}. It has: {present}.")
