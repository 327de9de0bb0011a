"""Find the first torch module whose output the artifact does not reproduce."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tritonproof.core.artifact import InnerValues
from tritonproof.core.binding import Binding
from tritonproof.core.precisions import Precision
from tritonproof.core.reference import BaseReference
from tritonproof.core.results import Json
from tritonproof.errors import ModelError
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import share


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

    values: InnerValues
    binding: Binding
    inputs: Arrays
    significant: Array
    still_fails: Callable[[Arrays], bool]


def trace_layers(
    failing: FailingInput, reference: BaseReference, precision: Precision
) -> list[Layer]:
    """Return each module's error in running order, if the reference exposes its modules."""
    modules = reference.inspect_modules()
    if modules is None:
        return []
    traces = {p: modules.outputs(failing.inputs, p) for p in (precision.rough, precision.fine)}
    boundaries = failing.values.by_module()
    boundaries = boundaries or _any_value(failing.values, traces[precision.fine], modules.types())
    reference.release("fp32")
    boundaries = {name: boundaries[name] for name in traces[precision.fine] if name in boundaries}
    boundaries, values = _exposed_without_hiding(boundaries, failing)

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


def _any_value(
    inner: InnerValues, traced: Arrays, kinds: Mapping[str, str]
) -> dict[str, list[str]]:
    """In a graph that does not name modules, any value may be any module's output."""
    values = inner.names()
    names = list(traced)
    # An exporter folds a batch norm into the module before it, whose own output is then gone.
    folded = {name for name, after in pairwise(names) if "BatchNorm" in kinds[after]}
    return {name: values for name in names if name and name not in folded and traced[name].ndim}


def _exposed_without_hiding(
    boundaries: Mapping[str, list[str]], failing: FailingInput
) -> tuple[dict[str, list[str]], Arrays]:
    """An extra output stops a fusion, which may be the fault. Then expose coarser modules only."""
    exposed: set[str] = set()
    for depth in sorted({name.count(".") for name in boundaries}, reverse=True):
        kept = {module: names for module, names in boundaries.items() if module.count(".") <= depth}
        finer = exposed
        exposed = {name for names in kept.values() for name in names}
        if exposed == finer:
            continue
        with suppress(ModelError):
            values = failing.values.exposing(exposed).run(failing.binding.outgoing(failing.inputs))
            if failing.still_fails(failing.binding.incoming(values)):
                return kept, values
    return {}, {}


def _gap(one: Array, other: Array, significant: Array) -> float:
    if one.shape[:2] == significant.shape:
        one, other = one[significant], other[significant]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(one.astype(np.float64) - other)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
