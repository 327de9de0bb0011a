"""How Triton's ONNX Runtime backend completes a config that lists no inputs or no outputs.

Lint applies these rules, and so does the backend inside the embedded server, which gets a copy of
this file.
"""

from collections.abc import Iterator
from typing import Any

from tritonproof.triton.config_fields import Conflict, Fields, errors_among, is_batched
from tritonproof.triton.graph_contract import (
    NATIVE_RELEASE,
    GraphSignature,
    GraphTensor,
    can_batch,
    conflicts,
)

DEFAULT_MAX_BATCH_SIZE = 4


def sides_to_complete(config: Fields) -> list[str]:
    """List the sides, "input" and "output", that the backend would fill in from the graph."""
    given = {
        "input": config.get("input") or config.get("batch_input"),
        "output": config.get("output"),
    }
    return [side for side, entries in given.items() if not entries]


def completed(
    config: Fields, graph: GraphSignature, default_batch_size: int = DEFAULT_MAX_BATCH_SIZE
) -> dict[str, Any]:
    """Return the config as the backend's auto-completion leaves it."""
    result = dict(config)
    sides = sides_to_complete(config)
    if sides and can_batch([*graph.inputs, *graph.outputs]):
        result["max_batch_size"] = config.get("max_batch_size") or max(default_batch_size, 0)
        if result["max_batch_size"] > 1 and "sequence_batching" not in config:
            result.setdefault("dynamic_batching", {})
    for side in sides:
        tensors = graph.inputs if side == "input" else graph.outputs
        result[side] = [_entry_for(tensor, is_batched(result)) for tensor in tensors]
    return result


def completion_conflicts(
    config: Fields,
    graph: GraphSignature,
    default_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
    release: str = NATIVE_RELEASE,
) -> Iterator[Conflict]:
    """Find why the backend would refuse an incomplete config, once it has completed it."""
    sides = sides_to_complete(config)
    if not sides:
        return
    lacking = f"the config lists no {' or '.join(sides)}, so Triton completes it"
    fixed = [tensor for tensor in (*graph.inputs, *graph.outputs) if not can_batch([tensor])]
    if is_batched(config) and fixed:
        yield Conflict(
            f"{lacking}, and max_batch_size asks for a batch axis that '{fixed[0].name}' lacks",
            "Set max_batch_size to 0, or export with a dynamic first axis",
        )
        return
    errors = errors_among(conflicts(completed(config, graph, default_batch_size), graph, release))
    if errors and not errors_among(conflicts(completed(config, graph, 0), graph, release)):
        yield Conflict(
            f"{lacking} and raises max_batch_size to {default_batch_size}; "
            f"then {errors[0].problem}",
            "List both the inputs and the outputs",
        )
    else:
        yield from errors


def _entry_for(tensor: GraphTensor, batched: bool) -> dict[str, Any]:
    dims = list((tensor.shape or ())[batched:])
    entry = {"name": tensor.name, "data_type": f"TYPE_{tensor.data_type}", "dims": dims or [1]}
    # A config needs at least one size, so a lone number for each row goes as [1].
    return entry | {"reshape": {"shape": []}} if batched and not dims else entry
