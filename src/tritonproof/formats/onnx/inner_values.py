"""Name the values inside ONNX graphs, and make outputs of them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir

from tritonproof.core.runner import Runner
from tritonproof.model_repository.onnx_graph import SCOPES_KEY, module_scopes


class OnnxValues:
    """Implements `InnerValues` for the graphs of one artifact, in running order."""

    def __init__(self, models: Sequence[Any], load: Callable[[list[bytes]], Runner]) -> None:
        self._models = models
        self._load = load
        self._own_outputs = [len(model.graph.output) for model in models]

    def names(self) -> list[str]:
        nodes = (node for model in self._models for node in model.graph.node)
        return [
            name for node in nodes if node.op_type != "Constant" for name in node.output if name
        ]

    def by_module(self) -> dict[str, list[str]]:
        leaving: dict[str, list[str]] = defaultdict(list)
        for model in self._models:
            scopes = {node: _modules_around(node) for node in onnx_ir.from_proto(model).graph}
            for node, modules in scopes.items():
                for module in modules:
                    leaving[module] += [
                        str(value.name)
                        for value in node.outputs
                        if value.is_graph_output()
                        or any(module not in scopes.get(user, ()) for user in value.consumers())
                    ]
        return leaving

    def exposing(self, names: Collection[str]) -> Runner:
        for model, count in zip(self._models, self._own_outputs, strict=True):
            graph = model.graph
            del graph.output[count:]
            made = {name for node in graph.node for name in node.output}
            for name in sorted(made.intersection(names) - {each.name for each in graph.output}):
                graph.output.add(name=name)
        return self._load([model.SerializeToString() for model in self._models])


def _modules_around(node: onnx_ir.Node) -> set[str]:
    return module_scopes(node.metadata_props.get(SCOPES_KEY, ""))
