"""What a task says of the scripts that let its export take raw input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonproof.core.binding import Port
from tritonproof.processing.outputs import GiveVector, PassOn, PickClass
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tensors import DYNAMIC, TensorInfo

EMBEDDING = "embedding"


def column(name: str, datatype: str = "BYTES", *row: int, optional: bool = False) -> TensorInfo:
    """Describe a batched tensor. By default each row holds one text or one file."""
    return TensorInfo(name, datatype, (DYNAMIC, *(row or (1,))), optional)


@dataclass(frozen=True)
class Preprocessing:
    """The step before the network. It gives the network's inputs, under the network's names."""

    # An instance of one of the classes in `tritonproof.processing`.
    script: Any
    inputs: Sequence[TensorInfo]
    # What it imports, besides NumPy.
    packages: Sequence[str]
    # What it gives for the step after the network alone.
    extras: Sequence[TensorInfo] = ()
    # The most rows in a request. Inputs that make tensors of unlike shape must come alone.
    max_rows: int | None = None
    # For a script that makes several rows of one: the most that it gives the network.
    max_network_rows: int | None = None


@dataclass(frozen=True)
class Postprocessing:
    """The step after the network. It takes the network's outputs, and any extras."""

    script: Any
    outputs: Sequence[TensorInfo]
    packages: Sequence[str] = ()
    # The request's inputs, or the network's, that it needs too.
    also_takes: Sequence[str] = ()
    # Whether its outputs could hide a small error in the network's. Those are then compared too.
    hides_errors: bool = True


def class_finishing(classes: ClassOutputs) -> Postprocessing:
    """Return the step that gives `label` and `score`. A model with one class gives only a score."""
    count = len(classes.names) if classes.independent else 1
    label, score = column("label", "BYTES", count), column("score", "FP32", count)
    script = PickClass(list(classes.names), classes.independent)
    return Postprocessing(script, [score] if len(classes.names) == 1 else [label, score])


def plain_finishing(outputs: Sequence[Port]) -> Postprocessing:
    """Return the step that gives the network's outputs as they are, in fp32."""
    rows = ([n if isinstance(n, int) else DYNAMIC for n in port.axes[1:]] for port in outputs)
    columns = [column(port.name, "FP32", *row) for port, row in zip(outputs, rows, strict=True)]
    return Postprocessing(PassOn(), columns, hides_errors=False)


def vector_finishing() -> Postprocessing:
    """Return the step that gives an embedding."""
    return Postprocessing(GiveVector(), [column(EMBEDDING, "FP32", DYNAMIC)], hides_errors=False)
