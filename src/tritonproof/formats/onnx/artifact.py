"""Find the ONNX files behind a served model, and offer all that can be done with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from tritonproof.core.artifact import Artifact, Quantisation, UnknownScheme
from tritonproof.core.constants import Constant
from tritonproof.core.weight_matching import by_shape
from tritonproof.errors import LoadRefused
from tritonproof.formats.onnx.constants import onnx_constants
from tritonproof.formats.onnx.inner_values import OnnxValues
from tritonproof.formats.onnx.quantisation import dequantised_graph, quantisation_of
from tritonproof.formats.onnx.runner import OnnxChain, OnnxRunner
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.onnx_graph import (
    DEFAULT_FILE,
    graph_file,
    load_graph,
    read_facts,
    tensor_values,
    uses_onnx,
)
from tritonproof.tensors import DYNAMIC, Array, Signature
from tritonproof.triton import onnx_options
from tritonproof.triton.model import ensemble_steps

_NO_OPTIMISATION = 2
_OPTIMISER_ADVICE = (
    "It is right with ONNX Runtime's graph optimisations off. "
    "Set optimization.graph.level to 2 in the config, or change the runtime's version."
)
_FEWEST_VALUES = 16


@dataclass(frozen=True)
class OnnxArtifact(Artifact):
    """An ONNX file in a repository, or the chain of files of a pipeline."""

    runtime = "ONNX Runtime"
    library = "onnxruntime"

    paths: tuple[Path, ...]
    folder: ModelFolder
    # Triton's graph optimisation level for it.
    level: int

    @classmethod
    def of(
        cls, paths: Sequence[Path], folder: ModelFolder, level: int, whole: bool
    ) -> "OnnxArtifact":
        """Describe these graphs, of which the first lies in `folder`."""
        label = paths[0].relative_to(folder.root).as_posix()
        if len(paths) > 1:
            label += " and the stages after it"
        return cls(label, folder.name, whole, tuple(paths), folder, level)

    def load(self, like: Signature) -> OnnxChain:
        return self._chain(())

    def rivals(self) -> list[Artifact]:
        """An older version that matches is only the last good one, and no sign of a mistake."""
        if len(self.paths) > 1:
            return []
        [path] = self.paths
        newest = self.folder.version_path(max(self.folder.versions(), default=0))
        others = sorted({*path.parent.glob("*.onnx"), *newest.glob("*.onnx")} - {path})
        return [self.of([other], self.folder, self.level, whole=False) for other in others]

    def unoptimised(self) -> tuple[Artifact, str]:
        return replace(self, level=_NO_OPTIMISATION), _OPTIMISER_ADVICE

    def frozen_output(self, loaded: Signature) -> str | None:
        for declared, actual in zip(
            read_facts(self.paths[-1]).outputs, loaded.outputs, strict=False
        ):
            if (declared.shape or ()).count(DYNAMIC) > actual.shape.count(DYNAMIC):
                return actual.name
        return None

    def stored_precision(self) -> str:
        return read_facts(self.paths[0]).precision

    def weights(self) -> Iterator[Array]:
        for path in self.paths:
            graph = load_graph(path).graph
            constants = (a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute)
            for tensor in (*graph.initializer, *constants):
                if np.prod(tensor.dims) >= _FEWEST_VALUES and len(tensor.dims) > 1:
                    yield tensor_values(tensor, path.parent)

    def constants(self) -> Iterator[Constant]:
        for path in self.paths:
            yield from onnx_constants(path, path.relative_to(self.folder.root).as_posix())

    def inner_values(self) -> OnnxValues:
        return OnnxValues([load_graph(path) for path in self.paths], self._chain)

    def quantisation(self) -> Quantisation:
        if _may_quantise_at_load(self.folder.config()):
            return Quantisation(is_quantised=True)
        return quantisation_of([load_graph(path).graph for path in self.paths])

    def dequantised(self, matrices: Iterable[Array]) -> OnnxChain:
        own = by_shape(matrices)
        try:
            return self._chain([dequantised_graph(path, own) for path in self.paths])
        except LoadRefused as error:
            raise UnknownScheme(str(error)) from error

    def _chain(self, graphs: Sequence[bytes]) -> OnnxChain:
        """Load the files in process. `graphs` replace them, but for their weights."""
        pairs = zip_longest(self.paths, graphs)
        return OnnxChain([OnnxRunner(path, self.level, graph=graph) for path, graph in pairs])


def onnx_artifacts(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every ONNX file that the model, or one of its steps, may be running."""
    manifest = folder.manifest(version)
    if manifest and manifest.stages:
        stages = [ModelFolder(folder.root, name) for name in manifest.stages]
        # An export that takes raw input has a script at either end.
        graphs = [each for each in stages if each.config().get("backend") != "python"] or stages
        paths = [stage.version_path(1) / DEFAULT_FILE for stage in graphs]
        level = _optimisation_level(graphs[0].config())
        yield OnnxArtifact.of(paths, graphs[0], level, whole=graphs == stages)
        return
    for member, number in members(folder, version):
        config = member.config()
        path = member.version_path(number or 0)
        if uses_onnx(config, path):
            level = _optimisation_level(config)
            yield OnnxArtifact.of([graph_file(path, config)], member, level, whole=member == folder)
        elif not ensemble_steps(config):
            # A Python model often wraps a graph that lies beside its script.
            for file in (*sorted(path.rglob("*.onnx")), *sorted(member.path.glob("*.onnx"))):
                yield OnnxArtifact.of([file], member, 0, whole=False)


def _optimisation_level(config: Config) -> int:
    return config.get("optimization", {}).get("graph", {}).get("level", 0)


def _may_quantise_at_load(config: Config) -> bool:
    """Say whether TensorRT or OpenVINO runs the model, so that its ONNX file need not show how."""
    accelerators = [
        *onnx_options.accelerators(config, "cpu"),
        *onnx_options.accelerators(config, "gpu"),
    ]
    runtimes = {config.get("backend"), config.get("platform")}
    runtimes |= {accelerator.get("name") for accelerator in accelerators}
    return bool(runtimes & {"tensorrt", "tensorrt_plan", "openvino"})
