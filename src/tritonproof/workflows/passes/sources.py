"""Find every file that a `check` reads, or find that it depends on something with no hash."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.data.records import ReadOptions
from tritonproof.data.yolo import YAML_SUFFIXES, YoloSet
from tritonproof.models.files import ADAPTER_CONFIG, CheckpointFiles, locate
from tritonproof.models.module_source import is_program
from tritonproof.spec import DataSpec, Spec
from tritonproof.spec.loading import derived_name, is_spec_file, looks_like_path, reference_of
from tritonproof.workflows.deployed_reference import names_deployment

# Each brings in code, a server or a device that no hash covers, or asks for more than a verdict.
_ALWAYS_RUN_WITH = (
    *("trust_remote_code", "codec", "run_code", "reference_runtime", "device", "format", "ray"),
    *("url", "compare_speed", "explore", "update_golden", "poplar_python"),
)
# The run writes to these.
_OUTPUT_KEYS = {"repository", "report_dir"}
# No loader reads these subfolders, and a trainer's hold gigabytes.
_UNREAD_FOLDER = re.compile(r"\.git|\.cache|checkpoint-\d+")
_MOST_MODEL_FILES = 1000
_MOST_DATA_FILES = 200_000


class Unhashable(Exception):
    """The check depends on something whose content cannot be known without running it."""


@dataclass(frozen=True)
class Sources:
    """The models and the other files that one `check` reads."""

    # The exported model's, unless that is an ONNX file.
    exported: CheckpointFiles | None
    models: Sequence[CheckpointFiles]
    others: Sequence[Path]
    data_folder: Path | None
    outputs: Sequence[Path]

    @classmethod
    def of(cls, spec: Spec) -> "Sources":
        """Ask the hub for each model's commit, and download no weights. Raises Unhashable."""
        defaults = Spec()
        if any(getattr(spec, key) != getattr(defaults, key) for key in _ALWAYS_RUN_WITH):
            raise Unhashable
        server = spec.server
        is_ours = server.chosen_launcher == "embedded" and not server.arguments
        if not (is_ours and isinstance(spec.repository, Path)):
            raise Unhashable
        judged_by = reference_of(spec)
        if names_deployment(derived_name(spec), judged_by.model):
            raise Unhashable
        own = (spec.model, spec.revision)
        named = [own, (judged_by.model, judged_by.revision), (spec.teacher, None)]
        named += [(spec.tokenizer, None), (judged_by.tokenizer, None)]
        found = {pair: _located(*pair) for pair in dict.fromkeys(named) if pair[0]}
        models = [*found.values(), *(each.base for each in found.values() if each.base)]
        others = list(_files_named_in(spec.model_dump(exclude=_OUTPUT_KEYS)))
        if spec.onnx_file:
            others += _external_weights(spec.onnx_file)
        return cls(
            None if spec.onnx_file else found.get(own),
            models,
            others,
            _data_folder(spec.data),
            [each for each in (spec.repository, spec.report_dir) if each],
        )

    def files(self) -> list[Path]:
        """List the files as they are now. Raises Unhashable if there are too many."""
        found = list(self.others)
        # An adapter's own folder is not its config's.
        folders = {each.config.parent for each in self.models} | set(map(_folder_of, self.models))
        for folder in folders:
            found += self._files_under(folder, _MOST_MODEL_FILES)
        if self.data_folder:
            found += self._files_under(self.data_folder, _MOST_DATA_FILES, skips=False)
        return sorted({path.absolute() for path in found})

    def is_downloaded(self, path: Path) -> bool:
        """Say whether a file belongs to a commit on the hub, and so may arrive during the run."""
        return any(each.revision and path.is_relative_to(_folder_of(each)) for each in self.models)

    def _files_under(self, folder: Path, most: int, skips: bool = True) -> list[Path]:
        found: list[Path] = []
        for count, (parent, folders, names) in enumerate(os.walk(folder, followlinks=True)):
            found += [Path(parent, name) for name in names]
            # Links may lead in a circle.
            if len(found) + count > most:
                raise Unhashable
            folders[:] = [
                name
                for name in folders
                if Path(parent, name).absolute() not in self.outputs
                and not (skips and _UNREAD_FOLDER.fullmatch(name))
            ]
        return found


def _located(model: str | None, revision: str | None) -> CheckpointFiles:
    assert model
    is_other_kind = is_spec_file(model) or model.lower().endswith(".onnx") or "://" in model
    if is_program(model) or is_other_kind:
        raise Unhashable
    config = Path(model, "config.json")
    if Path(model).is_dir() and not (config.exists() or Path(model, ADAPTER_CONFIG).exists()):
        # A tokenizer may be saved with no model.
        return CheckpointFiles(model, config, None)
    return locate(model, revision)


def _folder_of(model: CheckpointFiles) -> Path:
    if not model.revision:
        return Path(model.location)
    own = model.find_own(ADAPTER_CONFIG) if model.base else None
    return (own or model.config).parent


def _files_named_in(value: Any) -> Iterator[Path]:
    """Yield each path among the settings, and each text that names a file."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _files_named_in(each)
    elif isinstance(value, Path) and not value.is_file():
        raise Unhashable
    elif isinstance(value, Path):
        yield value
    # pathlib raises on a text that is too long for a file's name.
    elif isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113
        yield Path(value)


def _external_weights(path: Path) -> list[Path]:
    from tritonproof.model_repository.onnx_graph import read_facts

    return [path.parent / name for name in read_facts(path).external_data]


def _data_folder(data: DataSpec) -> Path | None:
    """Return None for one file, or for no data. Raises Unhashable for data that is elsewhere."""
    source = data.source
    if source is None or source == "generated":
        return None
    path = Path(source)
    if path.is_file() and looks_like_path(source) and path.suffix.lower() not in YAML_SUFFIXES:
        return None
    card = path / "README.md"
    # A data set's card may name files anywhere.
    if not path.is_dir() or (card.is_file() and b"data_files" in card.read_bytes()):
        raise Unhashable
    # Its labels and the names of its classes may lie beside or above the folder.
    if YoloSet.find(path, data.split, ReadOptions()):
        raise Unhashable
    return path
