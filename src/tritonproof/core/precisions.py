"""How a model of each precision is judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

_EXCEPT = " except "
# Ways to quantise a language model, which `runners.torch_quantising` carries out.
INT8_WEIGHTS = "int8 weights"
INT8_PRODUCTS = "int8 weights and activations"
FP8_PRODUCTS = "fp8 weights and activations"
INT4_WEIGHTS = "int4 weights"


@dataclass(frozen=True)
class Precision:
    """The rules that turn a reference's own rounding error into a tolerance."""

    name: str
    # The rounding error is the gap between the reference at these two precisions.
    rough: str
    fine: str
    # The tolerance is this many times the rounding error.
    multiple: float
    # The least and the greatest tolerance, as shares of the output's magnitude.
    floor: float
    ceiling: float
    # The least tolerance of a value near zero, in an output whose values reach 1.
    epsilon: float
    # Two answers whose scores are this close may rightly come out in either order.
    near_tie: float
    # A quantised model is far from its reference by design. It is held tightly to its own file
    # instead, and its quality is judged statistically.
    quantised: bool = False
    # The copies of a language model that show what an honest engine may lose, the finest first.
    simulated: tuple[str, ...] = ()

    @property
    def is_full(self) -> bool:
        """Whether the model claims the same arithmetic as the fp32 reference."""
        return self.name == "fp32"

    def on_an_engine(self) -> "Precision":
        """Return the rules for another's engine, which repeats itself only as closely as fp16."""
        if not self.quantised:
            return self
        return replace(
            _FP16, name=self.name, near_tie=self.near_tie, quantised=True, simulated=self.simulated
        )

    def allowed(self, rounding: float, scale: float) -> float:
        """Return the tolerance for values of magnitude `scale` with that rounding error."""
        return min(max(self.multiple * rounding, self.floor * scale), self.ceiling * scale)


def with_fp32_layers(precision: str, layers: Sequence[str]) -> str:
    """Name the precision of a reference that keeps those layers in fp32."""
    return f"{precision}{_EXCEPT}{','.join(sorted(layers))}" if layers else precision


def split_fp32_layers(precision: str) -> tuple[str, tuple[str, ...]]:
    """Undo `with_fp32_layers`."""
    name, _, layers = precision.partition(_EXCEPT)
    return name, tuple(layers.split(",")) if layers else ()


# The multiples were chosen with benchmarks/calibration.py; docs/status.md has its table.
_FP32 = Precision("fp32", "fp32", "fp64", 16, 4e-6, 2e-3, epsilon=2.5e-7, near_tie=1e-3)
# A quantised model is compared with the same file in process, which should be the same arithmetic.
# Its choices are judged as quality, so none of them is wrong alone.
_QUANTISED = replace(_FP32, near_tie=math.inf, quantised=True)
_FP16 = Precision("fp16", "fp16", "fp32", 4, 2e-3, 0.1, 1e-3, near_tie=0.1, simulated=("fp16",))
PRECISIONS = {
    "fp32": _FP32,
    "tf32": Precision("tf32", "tf32", "fp32", 8, 1e-3, 0.1, epsilon=1e-3, near_tie=0.1),
    "fp16": _FP16,
    "bf16": Precision(
        "bf16", "bf16", "fp32", 4, 1.6e-2, 0.5, epsilon=8e-3, near_tie=0.5, simulated=("bf16",)
    ),
    "int8": replace(_QUANTISED, name="int8", simulated=(INT8_WEIGHTS, INT8_PRODUCTS)),
    "fp8": replace(_QUANTISED, name="fp8", simulated=(FP8_PRODUCTS,)),
    "int4": replace(_QUANTISED, name="int4", simulated=(INT4_WEIGHTS,)),
}
ONLY_FOR_GENERATION = ("fp8", "int4")
# How far a quantised model may be from its reference: a multiple of the gap between the reference
# and a quantised copy of it. `runners.torch_modes.Quantised` describes the two schemes.
OWN_QUANTISATION = Precision("int8", "int8", "fp32", 4, 2e-3, 4, epsilon=1e-3, near_tie=math.inf)
ANY_QUANTISATION = replace(OWN_QUANTISATION, rough="coarse int8", floor=0.03, epsilon=0.03)
