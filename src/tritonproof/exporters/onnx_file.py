"""Publish an ONNX file that was made elsewhere, without changing it."""

import shutil
from pathlib import Path

from tritonproof.errors import InputError, LoadRefused
from tritonproof.exporters import Serving
from tritonproof.exporters.onnx_config import onnx_config
from tritonproof.files import sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, read_facts, read_signature
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.base import TensorTask
from tritonproof.triton.graph_contract import can_batch


class OnnxFileExporter:
    """Copies an ONNX file and its external weights, and derives a config from its graph."""

    libraries: tuple[str, ...] = ()
    method: str | None = None

    def __init__(self, spec: Spec, task: TensorTask) -> None:
        self._spec = spec
        self._files = _files_of(spec)
        self._graph = read_facts(self._files[DEFAULT_FILE])
        self._name_map = spec.name_map
        # The graph has no say in its own tolerance, beyond what its outputs declare.
        half = any(tensor.data_type == "FP16" for tensor in self._graph.outputs)
        self.precision: str = standard_of(spec).precision("fp16" if half else "fp32").name
        self.settings = {name: sha256_of(path) for name, path in self._files.items()}

    @staticmethod
    def preflight(spec: Spec) -> None:
        _files_of(spec)
        if spec.pipeline.is_staged or spec.format != "onnx":
            raise InputError("An ONNX file is published as it is. Leave out --stages and --format.")

    def write(self, files: Path) -> None:
        for name, path in self._files.items():
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, files / name)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        if not can_batch([*self._graph.inputs, *self._graph.outputs]):
            overrides = {"max_batch_size": 0} | overrides
        signature = read_signature(files / DEFAULT_FILE)
        config = onnx_config(self._spec, self.precision, name, signature, overrides)
        return Serving(config, name_map=self._name_map)


def _files_of(spec: Spec) -> dict[str, Path]:
    path = Path(spec.onnx_file or "")
    try:
        external = read_facts(path).external_data
    except LoadRefused as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path and the file.") from error
    for name in external:
        if (
            Path(name).is_absolute()
            or ".." in Path(name).parts
            or not (path.parent / name).is_file()
        ):
            raise InputError(
                f"{path} keeps weights in '{name}', which is not beside it. Put it there."
            )
    return {name: path.parent / name for name in external} | {DEFAULT_FILE: path}
