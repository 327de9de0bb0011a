"""The steps before and after the network, and those that several tasks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonproof.core.binding import Port
from tritonproof.processing.outputs import GiveVector, PassOn, PickClass
from tritonproof.tensors import DYNAMIC, TensorInfo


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
    # The most rows in a request. Inputs whose answers padding would change must come alone.
    max_rows: int | None = None
    # For a script that makes several rows of one: the most that it adds to a request's.
    further_rows: int = 0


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


RawSteps = tuple[Preprocessing, Postprocessing]


def class_finishing(names: Sequence[str], function: str) -> Postprocessing:
    """Return the step that gives `label` and `score`. A model with one class gives only a score."""
    count = 1 if function == "softmax" else len(names)
    label = column("label", "BYTES", count)
    score = column("score", "FP32", count)
    return Postprocessing(
        PickClass(list(names), function), [label, score] if names[1:] else [score]
    )


def score_function(config: Any) -> str:
    """Name what turns a classifier's logits into its scores."""
    if config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_independent else "softmax"


def plain_finishing(outputs: Sequence[Port]) -> Postprocessing:
    """Return the step that gives the network's outputs as they are, in fp32."""
    rows = ([n if isinstance(n, int) else DYNAMIC for n in port.axes[1:]] for port in outputs)
    columns = [column(port.name, "FP32", *row) for port, row in zip(outputs, rows, strict=True)]
    return Postprocessing(PassOn(), columns, hides_errors=False)


def vector_finishing() -> Postprocessing:
    """Return the step that gives an embedding."""
    return Postprocessing(GiveVector(), [column("embedding", "FP32", DYNAMIC)], hides_errors=False)
