"""Carry a validation's settings and files to workers that share no disk with the driver."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tritonproof import file_cache
from tritonproof.errors import EnvironmentProblem, InputError, first_line
from tritonproof.files import sha256_of
from tritonproof.model_repository.dependencies import needed_paths
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import fetch
from tritonproof.models.module_source import ModuleSource
from tritonproof.spec import Spec
from tritonproof.spec.loading import factory_parts
from tritonproof.tasks.base import Example
from tritonproof.tasks.reference_task import open_reference_task
from tritonproof.validation.target import ValidationTarget

_PART_BYTES = 32 << 20
# These keys of a spec may name a local file or folder that the reference is made from.
_SOURCE_KEYS = ("model", "tokenizer", "example_inputs")
# A trainer leaves these beside a model, and they can be many times its size.
_TRAINING_STATE = (".", "checkpoint-", "optimizer.")


@dataclass(frozen=True)
class Parcel:
    """Some files and folders, in Ray's object store."""

    folders: Sequence[Path]
    # Each file's hash, and the references to its parts.
    files: Mapping[Path, tuple[str, list[Any]]]

    @classmethod
    def of(cls, root: Path, paths: Iterable[Path]) -> "Parcel":
        """Put these files and folders in the object store, by their places under `root`."""
        import ray

        folders = []
        files = {}
        for path in set(paths):
            if path.is_dir():
                folders.append(path.relative_to(root))
            elif path.is_file():
                with path.open("rb") as file:
                    parts = [ray.put(part) for part in iter(partial(file.read, _PART_BYTES), b"")]
                files[path.relative_to(root)] = (sha256_of(path), parts)
        return cls(folders, files)

    def unpack(self, root: Path) -> None:
        """Write everything under `root`. A file that this node has had before is not sent again."""
        for folder in self.folders:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, (digest, parts) in self.files.items():
            file_cache.obtain(digest, root / name, partial(_write_parts, parts))


@dataclass(frozen=True)
class ShippedTarget:
    """All that a worker needs to make the driver's ValidationTarget again."""

    name: str
    spec: Spec
    identity: str | None
    # The first examples, on which tolerances are measured.
    examples: Sequence[Example]
    # The reference's files by the spec's key, with the folder that they were in.
    sources: Mapping[str, tuple[Path, Parcel]]
    # The reference, if the caller gave one that was already loaded.
    given: Any
    repository: Parcel | None

    @classmethod
    def of(cls, target: ValidationTarget, examples: Sequence[Example]) -> "ShippedTarget":
        """Put the target's files in the object store."""
        spec = target.spec
        folder = target.folder
        settings = {
            # Several workers may share a node.
            "server": spec.server.model_copy(update={"grpc_port": None, "http_port": None}),
            # Ray shows each worker only its own GPU.
            "device": spec.device.partition(":")[0],
            "revision": target.task.checkpoint.revision or spec.revision,
        }
        sources = {key: found for key in _SOURCE_KEYS if (found := _source(getattr(spec, key)))}
        return cls(
            target.name,
            spec.model_copy(update=settings),
            target.task.identity,
            examples,
            sources,
            _given(target),
            Parcel.of(folder.root, _served_files(folder, spec)) if folder else None,
        )

    def unpack(self, scratch: Path) -> ValidationTarget:
        """Write the files under `scratch`, and open the task from them."""
        import ray

        moved = {}
        for key, (folder, parcel) in self.sources.items():
            parcel.unpack(scratch / key)
            old = getattr(self.spec, key)
            moved[key] = type(old)(scratch / key / Path(old).absolute().relative_to(folder))
        spec = self.spec.model_copy(update=moved)
        task = open_reference_task(spec, self.given and ray.get(self.given))
        if task.identity != self.identity:
            raise EnvironmentProblem(
                f"it finds other files for {self.spec.model} than the driver. Give a local folder."
            )
        model = None
        if self.repository:
            self.repository.unpack(scratch / "repository")
            model = ModelFolder(scratch / "repository", self.name)
        return ValidationTarget(self.name, spec, task, self.examples, model)


def _write_parts(parts: Sequence[Any], path: Path) -> None:
    import ray

    with path.open("wb") as file:
        for part in parts:
            file.write(ray.get(part))


def _served_files(folder: ModelFolder, spec: Spec) -> Iterator[Path]:
    others = [(ModelFolder(folder.root, name), None) for name in spec.server.also_load]
    for model, version in [(folder, spec.model_version), *others]:
        for path in needed_paths(fetch(model, version), version):
            yield from (path, *path.rglob("*"))


def _source(value: str | Path | None) -> tuple[Path, Parcel] | None:
    """Return the files behind a key of the spec, or None for an id on the hub or a package."""
    if value is None:
        return None
    factory = factory_parts(str(value))
    path = Path(factory[0] if factory else value).absolute()
    if not path.exists() or (factory and not path.is_file()):
        return None
    folder = path if path.is_dir() else path.parent
    # A factory may import its neighbours, and a graph's weights may lie beside it.
    beside = {".py": "*.py", ".json": "*"}.get(path.suffix, f"{path.name}*")
    found = folder.glob("**/*" if path.is_dir() else beside)
    steps = {each: each.relative_to(folder).parts for each in found}
    kept = (
        p for p, names in steps.items() if not any(n.startswith(_TRAINING_STATE) for n in names)
    )
    return folder, Parcel.of(folder, [path, *kept])


def _given(target: ValidationTarget) -> Any:
    import ray

    source = target.task.checkpoint
    if source.label == target.spec.model:
        return None
    given = source if isinstance(source, ModuleSource) else getattr(source, "module", None)
    try:
        return None if given is None else ray.put(given)
    except TypeError as error:
        raise InputError(
            f"Cannot send {source.label} to Ray's workers: {first_line(error)}. "
            "Give it as a folder or a factory."
        ) from error
