"""Find the inputs on which a model leaves the range of fp16, and the layers that need fp32."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonproof.core.precisions import PRECISIONS, with_fp32_layers
from tritonproof.core.runner import FunctionRunner
from tritonproof.errors import RequestFailed
from tritonproof.tensors import Arrays
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.interface import Interface
from tritonproof.validation.tensors.reference import model_runner


@dataclass(frozen=True)
class Overflow:
    """A request that the reference itself answers wrongly in fp16."""

    request: Arrays
    # What the model is given for it.
    inputs: Arrays
    # Whether the answer holds NaN or an infinity, and is not only far off.
    is_infinite: bool


class HalfRange:
    """Runs the task's own model in fp16, with every value rounded as a GPU rounds it."""

    def __init__(self, run: Run, interface: Interface) -> None:
        self._run = run
        self._codec = interface.codec
        self._outputs = [port.name for port in interface.task.model_ports(interface.binding)[1]]

    def overflows(self, requests: Iterable[Arrays]) -> list[Overflow]:
        """Return those of the requests on which fp16 is past every tolerance."""
        found = []
        for request in requests:
            for inputs in self._model_inputs(request):
                with suppress(RequestFailed):
                    error = self._error(inputs, ())
                    if error > PRECISIONS["fp16"].ceiling:
                        found.append(Overflow(request, inputs, error == np.inf))
        return found

    def fp32_layers(self, overflows: Sequence[Overflow]) -> tuple[str, ...]:
        """Return a small set of layers that mends them all in fp32. It is empty if none does."""
        layers: tuple[str, ...] = ()
        hardest = []
        # A search is costly, so it runs only on the inputs that the layers so far do not mend.
        for overflow in overflows:
            if not self._mends(layers, [overflow]):
                hardest.append(overflow)
                layers = self._search(hardest)
                if not layers:
                    break
        return layers

    def _mends(self, layers: Sequence[str], overflows: Sequence[Overflow]) -> bool:
        try:
            errors = (self._error(each.inputs, layers) for each in overflows)
            return all(error <= PRECISIONS["fp16"].ceiling for error in errors)
        except RequestFailed:
            return False

    def _search(self, overflows: Sequence[Overflow]) -> tuple[str, ...]:
        """Go down from the whole model, as long as some of a module's children are enough."""
        modules = self._run.reference.source.inspect_modules()
        assert modules
        names = [name for name in modules.types() if name]
        suffices = partial(self._mends, overflows=overflows)

        kept = [""]
        waiting = [""]
        while waiting:
            outer = waiting.pop()
            others = [name for name in kept if name != outer]
            inner = [name for name in names if name.rpartition(".")[0] == outer]
            if inner and suffices(others + inner):
                needed = _needed(others, inner, suffices)
                kept = others + needed
                waiting += needed
        return tuple(name for name in names if name in kept)

    def _model_inputs(self, request: Arrays) -> list[Arrays]:
        seen = []

        def keep(inputs: Arrays) -> Arrays:
            seen.append(inputs)
            return self._at("fp32", inputs)

        with suppress(RequestFailed):
            self._codec.as_reference(FunctionRunner(keep)).run(request)
        return seen

    def _at(self, precision: str, inputs: Arrays) -> Arrays:
        return model_runner(self._run.reference, self._outputs, precision).run(inputs)

    def _error(self, inputs: Arrays, layers: Sequence[str]) -> float:
        """Return the largest error of fp16, as a share of its output's magnitude."""
        right = self._at("fp32", inputs)
        rough = self._at(with_fp32_layers("fp16", layers), inputs)
        errors = [0.0]
        for name, array in right.items():
            if array.dtype.kind != "f" or rough[name].shape != array.shape:
                continue
            # A mask's values lie at the end of each type's own range.
            usual = np.abs(array) < np.finfo(np.float32).max / 2
            gaps = np.nan_to_num(
                np.abs(rough[name][usual] - array[usual]), nan=np.inf, posinf=np.inf
            )
            errors.append(gaps.max(initial=0) / (np.abs(array[usual]).max(initial=0) or 1))
        return float(max(errors))


def _needed(
    given: list[str], layers: list[str], suffices: Callable[[list[str]], bool]
) -> list[str]:
    """Halve `layers`, which suffice beside `given`, down to those that cannot be left out."""
    if suffices(given):
        return []
    if len(layers) == 1:
        return layers
    first, second = layers[: len(layers) // 2], layers[len(layers) // 2 :]
    from_second = _needed(given + first, second, suffices)
    return _needed(given + from_second, first, suffices) + from_second
