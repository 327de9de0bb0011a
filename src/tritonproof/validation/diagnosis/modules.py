"""Find the first torch module whose output the ONNX graph does not reproduce."""

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.errors import ModelError
from tritonproof.model_repository.onnx_graph import SCOPES_KEY, load_graph
from tritonproof.runners.binding import Binding
from tritonproof.runners.onnx_runner import OnnxRunner
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.artifact import Artifact
from tritonproof.validation.comparison import share
from tritonproof.validation.reference import Reference
from tritonproof.validation.tolerances import Rule

# The attribute under which our exporter's wrapper holds the model.
_WRAPPER = "model."


@dataclass(frozen=True)
class Layer:
    module: str
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return share(self.error, self.allowed)


@dataclass(frozen=True)
class Tapping:
    """One failing input, and what is needed to look inside the graph while it runs."""

    artifact: Artifact
    binding: Binding
    inputs: Arrays
    significant: Array
    still_fails: Callable[[Arrays], bool]


def trace_layers(tapping: Tapping, reference: Reference, rule: Rule) -> list[Layer]:
    """Each module's error in running order. Empty if the graph does not name its modules."""
    model = load_graph(tapping.artifact.path)
    boundaries = _boundaries(model.graph)
    if not boundaries:
        return []
    traces = {p: reference.uncached(p).trace(tapping.inputs) for p in (rule.rough, rule.fine)}
    reference.release(keep="fp32")
    boundaries = {name: boundaries[name] for name in traces[rule.fine] if name in boundaries}
    boundaries, values = _tap_without_hiding(model, boundaries, tapping)

    layers = []
    for name, outputs in boundaries.items():
        want = traces["fp32"][name]
        errors = [
            _gap(values[output], want, tapping.significant)
            for output in outputs
            if isinstance(values.get(output), np.ndarray) and values[output].shape == want.shape
        ]
        if errors and name in traces[rule.rough]:
            rounding = _gap(traces[rule.rough][name], traces[rule.fine][name], tapping.significant)
            scale = _gap(want, np.zeros_like(want), tapping.significant)
            layers.append(Layer(name, min(errors), rule.allowed(rounding, scale)))
    return layers


def first_wrong(layers: list[Layer]) -> str | None:
    """An exporter may move work across a module's edge. A real fault shows in its parents too."""
    for layer in layers:
        parents = (other for other in layers if layer.module.startswith(f"{other.module}."))
        if layer.ratio > 1 and all(parent.ratio > 1 / 4 for parent in parents):
            return layer.module
    return None


def _boundaries(graph: Any) -> dict[str, list[str]]:
    """For each module, the values that its nodes hand to the rest of the graph."""
    scopes = [_scopes(node) for node in graph.node]
    readers = defaultdict(list)
    for node, inside in zip(graph.node, scopes, strict=True):
        for name in node.input:
            readers[name].append(inside)
    for output in graph.output:
        readers[output.name].append(set())
    boundaries: dict[str, list[str]] = defaultdict(list)
    for node, inside in zip(graph.node, scopes, strict=True):
        for module in inside:
            leaving = (n for n in node.output if any(module not in r for r in readers[n]))
            boundaries[module].extend(leaving)
    return boundaries


def _scopes(node: Any) -> set[str]:
    for entry in node.metadata_props:
        if entry.key == SCOPES_KEY:
            with suppress(ValueError, SyntaxError):
                # The last is the operator's own name.
                return {
                    scope.removeprefix(_WRAPPER) for scope in ast.literal_eval(entry.value)[1:-1]
                }
    return set()


def _tap_without_hiding(
    model: Any, boundaries: Mapping[str, list[str]], tapping: Tapping
) -> tuple[dict[str, list[str]], Arrays]:
    """An extra output stops a fusion, which may be the fault. Then tap coarser modules only."""
    own = len(model.graph.output)
    for depth in sorted({name.count(".") for name in boundaries}, reverse=True):
        del model.graph.output[own:]
        tapped = {
            module: names for module, names in boundaries.items() if module.count(".") <= depth
        }
        taps = {name for names in tapped.values() for name in names}
        for name in sorted(taps - {output.name for output in model.graph.output}):
            model.graph.output.add(name=name)
        with suppress(ModelError):
            artifact = tapping.artifact
            runner = OnnxRunner(artifact.path, artifact.level, graph=model.SerializeToString())
            values = runner.run(tapping.binding.outgoing(tapping.inputs))
            if tapping.still_fails(tapping.binding.incoming(values)):
                return tapped, values
    return {}, {}


def _gap(one: Array, other: Array, significant: Array) -> float:
    if one.shape[:2] == significant.shape:
        one, other = one[significant], other[significant]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(one.astype(np.float64) - other)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
