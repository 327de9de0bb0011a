"""Turn a task's torch model into the files of one version.

To add an exporter, write its module and list it in `modalities.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tritonproof.modalities import MODALITIES, load_part
from tritonproof.model_repository.config import Config
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task


@dataclass(frozen=True)
class Serving:
    """The configs that serve a version's files."""

    config: Config
    # For an ensemble: the config of each stage, whose files are in `stage-1/` and so on.
    stages: list[Config] = field(default_factory=list)
    # The task's names to the config's, where they differ.
    name_map: Mapping[str, str] = field(default_factory=dict)


class Exporter(Protocol):
    """Writes the files of a version in one format, and derives the config that serves them."""

    # Everything besides the model that decides what the files hold.
    settings: dict[str, Any]
    libraries: tuple[str, ...]
    precision: str
    # How `write` traced the model, if it did.
    method: str | None

    def __init__(self, spec: Spec, task: Any) -> None:
        """Refuse a plan that does not suit the model, before any weights are read."""

    @staticmethod
    def preflight(spec: Spec) -> None:
        """Refuse whatever can be seen to be wrong before the model is fetched."""

    def write(self, files: Path) -> None:
        """Write the version's files into an empty folder."""

    def serving(self, files: Path, name: str, version: int, overrides: Config) -> Serving:
        """Return the configs for those files, with the spec's `triton_config` applied."""


def preflight(spec: Spec) -> None:
    """Refuse a spec that its exporter cannot carry out, before the model is fetched."""
    _exporter_class(spec, "tensors").preflight(spec)


def exporter_for(spec: Spec, task: Task) -> Exporter:
    """Return the exporter for the spec's format and the task's modality."""
    return _exporter_class(spec, task.modality)(spec, task)


def _exporter_class(spec: Spec, modality: str) -> type[Exporter]:
    source: str = "onnx file" if spec.onnx_file else spec.format
    if spec.state and source != "onnx":
        raise spec.mistake(
            "state",
            "only a torch module that is exported to ONNX gets its state kept by Triton. Write any "
            "other model's config by hand, and run `validate`.",
        )
    source = "onnx with state" if spec.state else source
    if spec.interface == "raw" and source != "onnx":
        raise spec.mistake(
            "interface", "only a transformers model that is exported to ONNX can take raw input."
        )
    source = "raw onnx" if spec.interface == "raw" else source
    exporters = MODALITIES[modality].exporters
    if source not in exporters:
        raise spec.mistake(
            "format", f"Models for {modality} cannot be served as {source}. Export ONNX."
        )
    return load_part(exporters[source])
