"""Carry a validation's settings and files to workers that share no disk with the driver."""

import os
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
from tritonproof.models.module_source import ModuleSource, code_of, is_program, program_file
from tritonproof.plan import Plan
from tritonproof.references.judges import open_judge
from tritonproof.spec import Spec
from tritonproof.spec.loading import factory_parts
from tritonproof.tasks.base import Example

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

    def is_under(self, root: Path) -> bool:
        """Say whether these very files are already there."""
        return all(
            (root / name).is_file() and sha256_of(root / name) == digest
            for name, (digest, _) in self.files.items()
        )


@dataclass(frozen=True)
class ShippedProgram:
    """A factory or a saved model, with what it imports from the user's folders."""

    # The driver's folder that holds them all.
    root: Path
    parcel: Parcel
    # Where the driver finds its imports.
    folders: Sequence[Path]
    file: Path | None

    @classmethod
    def of(cls, spec: Spec) -> "ShippedProgram":
        """Put the files of the spec's model, which the driver has run, in the object store."""
        code = code_of(spec)
        file = program_file(str(spec.model))
        # The data may reach an import that the probes did not, so its neighbours go too.
        files = {*code.files(), *code.folders[0].glob("*.py"), *([file] if file else [])}
        root = Path(os.path.commonpath([*code.folders, *(each.parent for each in files)]))
        return cls(root, Parcel.of(root, files), code.folders, file)

    def load(self, spec: Spec, scratch: Path) -> ModuleSource:
        """Load the driver's model, whatever other modules of the same names this node has."""
        # On a shared disk the originals are better, since their data lies beside them.
        root = self.root
        if not self.parcel.is_under(root):
            root = scratch
            self.parcel.unpack(root)

        def here(path: Path) -> Path:
            return root / path.relative_to(self.root)

        if self.file:
            factory = factory_parts(spec.model)
            model = f"{here(self.file)}:{factory[1]}" if factory else str(here(self.file))
            spec = spec.model_copy(update={"model": model})
        return ModuleSource.load(spec, [here(folder) for folder in self.folders])


@dataclass(frozen=True)
class ShippedPlan:
    """All that a worker needs to make the driver's Plan again."""

    name: str
    spec: Spec
    identity: str | None
    # The first examples, on which tolerances are measured.
    examples: Sequence[Example]
    # The reference's files by the spec's key, with the folder that they were in.
    sources: Mapping[str, tuple[Path, Parcel]]
    # The reference, if the caller gave one that was already loaded.
    given: Any
    program: ShippedProgram | None
    repository: Parcel | None

    @classmethod
    def of(cls, plan: Plan, examples: Sequence[Example]) -> "ShippedPlan":
        """Put the plan's files in the object store."""
        spec = plan.spec
        folder = plan.folder
        settings = {
            # Several workers may share a node.
            "server": spec.server.model_copy(update={"grpc_port": None, "http_port": None}),
            # Ray shows each worker only its own GPU.
            "device": spec.device.partition(":")[0],
            "revision": plan.judge.task.checkpoint.revision or spec.revision,
        }
        sources = {key: found for key in _SOURCE_KEYS if (found := _source(getattr(spec, key)))}
        given = _given(plan)
        return cls(
            plan.name,
            spec.model_copy(update=settings),
            plan.judge.task.identity,
            examples,
            sources,
            given,
            ShippedProgram.of(spec) if given is None and is_program(spec.model) else None,
            Parcel.of(folder.root, _served_files(folder, spec)) if folder else None,
        )

    def unpack(self, scratch: Path) -> Plan:
        """Write the files under `scratch`, and open the task from them."""
        import ray

        moved = {}
        for key, (folder, parcel) in self.sources.items():
            parcel.unpack(scratch / key)
            old = getattr(self.spec, key)
            moved[key] = type(old)(scratch / key / Path(old).absolute().relative_to(folder))
        spec = self.spec.model_copy(update=moved)
        given = self.given and ray.get(self.given)
        if self.program:
            given = self.program.load(spec, scratch / "program")
        judge = open_judge(spec, given)
        if judge.task.identity != self.identity:
            raise EnvironmentProblem(
                f"it finds other files for {self.spec.model} than the driver. Give a local folder."
            )
        model = None
        if self.repository:
            self.repository.unpack(scratch / "repository")
            model = ModelFolder(scratch / "repository", self.name)
        return Plan(self.name, spec, judge, self.examples, model)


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
    """Return the files behind a key of the spec, or None for an id on the hub or a program."""
    if value is None or is_program(str(value)):
        return None
    path = Path(value).absolute()
    if not path.exists():
        return None
    folder = path if path.is_dir() else path.parent
    # A graph's weights may lie beside it.
    beside = "*" if path.suffix == ".json" else f"{path.name}*"
    found = folder.glob("**/*" if path.is_dir() else beside)
    steps = {each: each.relative_to(folder).parts for each in found}
    kept = (
        p for p, names in steps.items() if not any(n.startswith(_TRAINING_STATE) for n in names)
    )
    return folder, Parcel.of(folder, [path, *kept])


def _given(plan: Plan) -> Any:
    import ray

    source = plan.judge.task.checkpoint
    if source.label == plan.spec.model:
        return None
    given = source if isinstance(source, ModuleSource) else getattr(source, "module", None)
    try:
        return None if given is None else ray.put(given)
    except TypeError as error:
        raise InputError(
            f"Cannot send {source.label} to Ray's workers: {first_line(error)}. "
            "Give it as a folder or a factory."
        ) from error
