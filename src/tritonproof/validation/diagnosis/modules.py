"""Find the first torch module whose output the ONNX graph does not reproduce."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tritonproof.errors import ModelError
from tritonproof.model_repository.onnx_graph import SCOPES_KEY, load_graph, module_scopes
from tritonproof.precisions import Precision
from tritonproof.references.base import Reference
from tritonproof.reports.results import Json
from tritonproof.runners.binding import Binding
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import share
from tritonproof.validation.tensors.artifact import Artifact

if TYPE_CHECKING:
    from tritonproof.runners.torch_runner import TorchRunner


@dataclass(frozen=True)
class Layer:
    """How far one module's output in the graph is from the reference's."""

    module: str
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return share(self.error, self.allowed)

    def to_dict(self) -> Json:
        """Return this layer's entry in the report."""
        return vars(self) | {"ratio": self.ratio, "passed": self.ratio <= 1}


@dataclass(frozen=True)
class FailingInput:
    """One failing input, and what is needed to look inside the graph while it runs."""

    artifact: Artifact
    binding: Binding
    inputs: Arrays
    significant: Array
    still_fails: Callable[[Arrays], bool]


def trace_layers(failing: FailingInput, reference: Reference, precision: Precision) -> list[Layer]:
    """Return each module's error in running order, if both sides expose their modules."""
    models = [load_graph(path) for path in failing.artifact.paths]
    runners = {each: reference.torch_runner(each) for each in (precision.rough, precision.fine)}
    if not all(runners.values()):
        return []
    traces = {each: runner.trace(failing.inputs) for each, runner in runners.items() if runner}
    graphs = [model.graph for model in models]
    module = cast("TorchRunner", runners["fp32"]).module
    boundaries = _boundaries(graphs) or _any_value(graphs, traces[precision.fine], module)
    reference.release(keep="fp32")
    boundaries = {name: boundaries[name] for name in traces[precision.fine] if name in boundaries}
    boundaries, values = _tap_without_hiding(models, boundaries, failing)

    layers = []
    for name, outputs in boundaries.items():
        want = traces["fp32"][name]
        errors = [
            _gap(values[output].reshape(want.shape), want, failing.significant)
            for output in outputs
            if _could_be(values.get(output), want)
        ]
        if errors and name in traces[precision.rough]:
            rounding = _gap(
                traces[precision.rough][name], traces[precision.fine][name], failing.significant
            )
            scale = _gap(want, np.zeros_like(want), failing.significant)
            layers.append(Layer(name, min(errors), precision.allowed(rounding, scale)))
    return layers


def first_wrong(layers: list[Layer]) -> str | None:
    """Return the first module that is wrong, along with its parents.

    An exporter may move work across a module's edge, but a real fault shows in its parents too.
    """
    for layer in layers:
        parents = (other for other in layers if layer.module.startswith(f"{other.module}."))
        if layer.ratio > 1 and all(parent.ratio > 1 / 4 for parent in parents):
            return layer.module
    return None


def _could_be(value: object, want: Array) -> bool:
    """A graph may hold a module's output with its batch and positions as one axis."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return False
    return value.shape == want.shape or (value.shape, want.ndim) == (_flat_shape(want), 3)


def _flat_shape(array: Array) -> tuple[int, int]:
    return array[..., 0].size, array.shape[-1]


def _any_value(graphs: list[Any], traced: Arrays, module: Any) -> dict[str, list[str]]:
    """In a graph that does not name modules, any value may be any module's output."""
    nodes = (node for graph in graphs for node in graph.node if node.op_type != "Constant")
    values = [name for node in nodes for name in node.output if name]
    kinds = {name: type(each).__name__ for name, each in module.named_modules()}
    names = list(traced)
    # An exporter folds a batch norm into the module before it, whose own output is then gone.
    folded = {name for name, after in pairwise(names) if "BatchNorm" in kinds[after]}
    return {name: values for name in names if name and name not in folded and traced[name].ndim}


def _boundaries(graphs: list[Any]) -> dict[str, list[str]]:
    """For each module, the values that its nodes hand to the rest of the graph."""
    nodes = [node for graph in graphs for node in graph.node]
    scopes = [_scopes(node) for node in nodes]
    readers = defaultdict(list)
    for node, inside in zip(nodes, scopes, strict=True):
        for name in node.input:
            readers[name].append(inside)
    for output in graphs[-1].output:
        readers[output.name].append(set())
    boundaries: dict[str, list[str]] = defaultdict(list)
    for node, inside in zip(nodes, scopes, strict=True):
        for module in inside:
            leaving = (n for n in node.output if any(module not in r for r in readers[n]))
            boundaries[module].extend(leaving)
    return boundaries


def _scopes(node: Any) -> set[str]:
    return module_scopes(next((e.value for e in node.metadata_props if e.key == SCOPES_KEY), ""))


def _tap_without_hiding(
    models: list[Any], boundaries: Mapping[str, list[str]], failing: FailingInput
) -> tuple[dict[str, list[str]], Arrays]:
    """An extra output stops a fusion, which may be the fault. Then tap coarser modules only."""
    own = [len(model.graph.output) for model in models]
    taps: set[str] = set()
    for depth in sorted({name.count(".") for name in boundaries}, reverse=True):
        tapped = {
            module: names for module, names in boundaries.items() if module.count(".") <= depth
        }
        finer, taps = taps, {name for names in tapped.values() for name in names}
        if taps == finer:
            continue
        for graph, count in zip((model.graph for model in models), own, strict=True):
            del graph.output[count:]
            made = {name for node in graph.node for name in node.output}
            for name in sorted((taps & made) - {output.name for output in graph.output}):
                graph.output.add(name=name)
        with suppress(ModelError):
            runner = failing.artifact.runner(graphs=[m.SerializeToString() for m in models])
            values = runner.run(failing.binding.outgoing(failing.inputs))
            if failing.still_fails(failing.binding.incoming(values)):
                return tapped, values
    return {}, {}


def _gap(one: Array, other: Array, significant: Array) -> float:
    if one.shape[:2] == significant.shape:
        one, other = one[significant], other[significant]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(one.astype(np.float64) - other)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
