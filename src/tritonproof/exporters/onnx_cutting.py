"""Cut a traced graph between layers.

Only the hidden state crosses from one stage to the next. Whatever else a layer needs, such as the
mask, each stage works out anew from the model's inputs. So every tensor keeps its batch axis.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir

from tritonproof.errors import ExportFailed
from tritonproof.exporters.pipeline import StagePlan
from tritonproof.model_repository.onnx_graph import SCOPES_KEY, module_scopes
from tritonproof.tensors import AFTER, BEFORE


def cut(model: Any, plan: StagePlan) -> Iterator[Any]:
    """Yield one ONNX model for each stage of the plan."""
    graph = model.graph
    scopes = {node: module_scopes(node.metadata_props.get(SCOPES_KEY, "")) for node in graph}
    boundaries = [_boundary(scopes, str(plan.stack), end) for end in plan.ends[:-1]]
    waiting = list(graph.outputs)
    for index in range(plan.count):
        entering = boundaries[max(index - 1, 0) : index]
        leaving = boundaries[index : index + 1]
        # A layer's own outputs, such as its cache, leave from the stage that holds it.
        ahead = _needed(leaving, entering)[1]
        outputs = [v for v in waiting if not leaving or v.producer() in ahead]
        waiting = [value for value in waiting if value not in outputs]
        sources, nodes = _needed([*leaving, *outputs], entering)
        if any(value.producer() in nodes for value in boundaries[: max(index - 1, 0)]):
            raise ExportFailed(
                f"Stage {index + 1} needs a layer's output from before stage {index}. "
                "Only a model whose layers form a chain can be cut; export it whole."
            )
        view = onnx_ir.GraphView(
            [*entering, *(value for value in graph.inputs if value in sources)],
            [*leaving, *outputs],
            nodes=[node for node in graph if node in nodes],
            initializers=[value for value in graph.initializers.values() if value in sources],
            opset_imports=graph.opset_imports,
            name=f"stage-{index + 1}",
        )
        yield onnx_ir.Model(
            view.clone(), ir_version=model.ir_version, functions=list(model.functions.values())
        )


def _boundary(scopes: dict[Any, set[str]], stack: str, layers_before: int) -> Any:
    layer = f"{stack}.{max(layers_before - 1, 0)}"
    inside = {node: None for node, names in scopes.items() if layer in names}
    if layers_before:
        made = (value for node in reversed(inside) for value in node.outputs)
        crossing = (v for v in made if any(use.node not in inside for use in v.uses()))
    else:
        read = (value for node in inside for value in node.inputs if value is not None)
        crossing = (v for v in read if v.producer() is not None and v.producer() not in inside)
    for value in crossing:
        if (
            value.dtype
            and value.dtype.is_floating_point()
            and value.shape
            and value.shape.is_dynamic(0)
        ):
            value.name = f"{AFTER if layers_before else BEFORE}{layer}"
            return value
    raise ExportFailed(
        f"No batch of hidden states passes through {layer}. Check 'pipeline.layers'."
    )


def _needed(outputs: list[Any], given: list[Any]) -> tuple[set[Any], set[Any]]:
    """Return the inputs and weights, and the nodes, from which `outputs` are computed."""
    sources = set()
    nodes = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or value in given:
            sources.add(value)
        elif node not in nodes:
            nodes.add(node)
            pending += [each for each in node.inputs if each is not None]
    return sources, nodes
