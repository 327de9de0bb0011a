"""Find the OpenVINO files behind a served model, and run them in process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tritonproof.backends import openvino
from tritonproof.core.artifact import Artifact
from tritonproof.core.constants import Constant
from tritonproof.formats.backend_runner import BackendRunner, loading_with
from tritonproof.formats.graph_constants import MOST_VALUES, Operation, compared_constants
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.tensors import Signature
from tritonproof.triton.model import signature_of
from tritonproof.triton.onnx_completion import DEFAULT_MAX_BATCH_SIZE

_PADDING = {"ENABLE_BATCH_PADDING": {"string_value": "YES"}}
_NUMBER_TYPES = {"f16": "<f2", "f32": "<f4", "f64": "<f8", "i32": "<i4", "i64": "<i8"}


@dataclass(frozen=True)
class OpenVinoArtifact(Artifact):
    """A model in OpenVINO's format. It is run in fp32, which a server need not do."""

    runtime = "OpenVINO"
    library = "openvino"

    path: Path
    # It is empty for a file that a script wraps.
    config: Config
    # None leaves the choice to OpenVINO.
    precision: str | None = "f32"

    def load(self, like: Signature) -> BackendRunner:
        with loading_with(self.library):
            model, config = self._opened()
        return BackendRunner(model.run, signature_of(config))

    def constants(self) -> Iterator[Constant]:
        if self.path.suffix != ".xml":
            return
        net = ElementTree.parse(self.path).getroot()
        layers = {layer.attrib["id"]: layer for layer in net.findall("layers/layer")}
        sources: dict[str, list[str]] = {name: [] for name in layers}
        for edge in sorted(net.findall("edges/edge"), key=lambda each: int(each.attrib["to-port"])):
            sources[edge.attrib["to-layer"]].append(edge.attrib["from-layer"])
        order = TopologicalSorter(sources).static_order()
        operations = [Operation(layers[n].attrib["type"], sources[n], [n]) for n in order]
        inputs = [each.outputs[0] for each in operations if each.kind == "Parameter"]
        yield from compared_constants(
            operations, inputs, lambda name: self._small_tensor(layers[name]), self.label
        )

    def _small_tensor(self, layer: ElementTree.Element) -> Sequence[Any]:
        data = layer.find("data")
        if layer.get("type") != "Const" or data is None:
            return ()
        kind = _NUMBER_TYPES.get(data.attrib["element_type"])
        count = int(data.attrib["size"]) // np.dtype(kind).itemsize
        if kind is None or count > MOST_VALUES:
            return ()
        weights = self.path.with_suffix(".bin")
        return np.fromfile(weights, kind, count, offset=int(data.attrib["offset"])).tolist()

    def as_server_computes(self) -> tuple[Artifact, str] | None:
        lowered = replace(self, precision=None)
        chosen = lowered._opened()[0].precision
        if chosen == self.precision:
            return None
        name = "fp16" if chosen == "f16" else chosen
        return lowered, (
            f"{self.label} is right in fp32, and wrong in {name}, in which OpenVINO computes on "
            f"this CPU unless it is told otherwise. If that is meant, give --precision {name}."
        )

    def _opened(self) -> tuple[openvino.Model, Config]:
        parameters = self.config.get("parameters", {}) | _PADDING
        config = self.config | {"parameters": parameters}
        if self.config:
            config = openvino.completed(self.path, config, DEFAULT_MAX_BATCH_SIZE)
        else:
            config |= openvino.own_tensors(self.path)
        return openvino.Model(self.path, config, self.precision), config


def openvino_artifacts(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every OpenVINO file that the model, or one of its steps, may be running."""
    for member, number in members(folder, version):
        config = member.config()
        place = member.version_path(number or 0)
        is_native = chosen_backend(config, member) == "openvino"
        if is_native:
            files = [place / openvino.file_name(config)]
        else:
            files = [path for path in place.rglob("*.xml") if path.with_suffix(".bin").is_file()]
        for file in sorted(files):
            label = file.relative_to(folder.root).as_posix()
            own = config | {"backend": "openvino"} if is_native else {}
            yield OpenVinoArtifact(label, member.name, is_native and member == folder, file, own)
