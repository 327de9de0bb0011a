"""From a task's torch model to the files of one version. One module and one line for each."""

from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from tritonproof.model_repository.config import Config
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task
from tritonproof.tensors import Signature

EXPORTERS = {"onnx": "tritonproof.exporters.onnx:OnnxExporter"}


class Exporter(Protocol):
    # Everything besides the model that decides what the files hold.
    settings: dict[str, Any]
    libraries: tuple[str, ...]

    def __init__(self, spec: Spec) -> None:
        """Refuses settings that it cannot honour, before anything is loaded."""

    def write(self, task: Task, version: Path) -> None: ...

    def describe(self, version: Path) -> tuple[Config, Signature]:
        """The config fields that choose the backend, and the signature, from the files alone."""


def exporter_for(spec: Spec) -> Exporter:
    module, _, name = EXPORTERS[spec.format].partition(":")
    return getattr(import_module(module), name)(spec)
