"""Check a version's ONNX file, and hold the config against it as the backend would."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tritonproof.errors import LoadRefused
from tritonproof.model_repository import onnx_graph
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.onnx_graph import GraphFacts
from tritonproof.model_repository.releases import Release
from tritonproof.triton import graph_contract, onnx_completion, onnx_options
from tritonproof.triton.config_fields import Conflict, errors_among, may_use_gpu
from tritonproof.triton.graph_contract import NATIVE_RELEASE, GraphSignature


@dataclass
class GraphReview:
    """What lint learns from one ONNX file."""

    # The config as the backend completes it, and the graph as ONNX Runtime sees it.
    config: Config
    graph: GraphSignature | None = None
    # The conflicts for which the file is to blame, and those for which the config is.
    in_file: list[Conflict] = field(default_factory=list)
    in_config: list[Conflict] = field(default_factory=list)


def review_graph(path: Path, config: Config, release: Release | None = None) -> GraphReview:
    """Check an ONNX file and its config for a Triton release, or for the default one."""
    try:
        model = onnx_graph.load_graph(path)
    except LoadRefused as error:
        fix = "Export or copy it again; fetch it if it is a Git LFS pointer"
        return GraphReview(config, in_file=[Conflict(str(error), fix)])
    facts = onnx_graph.facts_of(model)
    in_file = list(_file_conflicts(path, facts, release))
    declared = GraphSignature(facts.inputs, facts.outputs, facts.defaulted)
    graph = declared
    try:
        if not in_file:
            graph = onnx_graph.inferred_signature(model, path, config)
    except LoadRefused as error:
        in_file.append(_refusal(str(error), config))

    rules = release.name if release else NATIVE_RELEASE
    in_config = _contract_conflicts(config, graph, rules)
    as_declared = [conflict.problem for conflict in _contract_conflicts(config, declared, rules)]
    for name in _frozen_outputs(declared, graph):
        blamed = [c for c in in_config if f"'{name}'" in c.problem]
        if blamed and not any(f"'{name}'" in problem for problem in as_declared):
            in_config = [conflict for conflict in in_config if conflict not in blamed]
            problem = f"an axis of '{name}' is declared dynamic, but frozen in the graph"
            fix = f"{blamed[0].fix}. If the axis should vary, mend the export"
            in_file.append(Conflict(f"{problem}: {blamed[0].problem}", fix))
    return GraphReview(onnx_completion.completed(config, graph), graph, in_file, in_config)


def _file_conflicts(path: Path, facts: GraphFacts, release: Release | None) -> Iterator[Conflict]:
    for name, size in facts.external_data.items():
        data = path.parent / name
        if not data.is_file() or data.stat().st_size < size:
            state = f"shorter than the {size:,} bytes needed" if data.is_file() else "missing"
            yield Conflict(f"its external data {name} is {state}", "Copy it beside the graph")
    if release and (facts.opset > release.max_opset or facts.ir_version > release.max_ir_version):
        yield Conflict(
            f"it has opset {facts.opset} and IR version {facts.ir_version}, and Triton "
            f"{release.name} loads up to {release.max_opset} and {release.max_ir_version}",
            f"Export it with --triton-release {release.name}",
        )


def _refusal(reason: str, config: Config) -> Conflict:
    """Lint has only the CPU's own operators, so it cannot speak for a server that has more."""
    extended = (
        onnx_options.op_libraries(config)
        or onnx_options.accelerators(config, "cpu")
        or (may_use_gpu(config) and onnx_options.accelerators(config, "gpu"))
    )
    no_kernel = onnx_graph.NO_KERNEL in reason
    unknown_operator = "is not a registered function/op" in reason
    if (no_kernel and may_use_gpu(config)) or (extended and (no_kernel or unknown_operator)):
        problem = f"ONNX Runtime cannot run it with the CPU's own operators ({reason})"
        return Conflict(problem, "Try it on a server that has the operator", "warning")
    return Conflict(f"ONNX Runtime refuses it ({reason})", "Export it again")


def _contract_conflicts(config: Config, graph: GraphSignature, release: str) -> list[Conflict]:
    refusals = errors_among(onnx_completion.completion_conflicts(config, graph, release=release))
    complete = onnx_completion.completed(config, graph)
    return refusals or list(graph_contract.conflicts(complete, graph, release))


def _frozen_outputs(declared: GraphSignature, inferred: GraphSignature) -> Iterator[str]:
    for stated, actual in zip(declared.outputs, inferred.outputs, strict=True):
        if (stated.shape or ()).count(-1) > (actual.shape or ()).count(-1):
            yield actual.name
