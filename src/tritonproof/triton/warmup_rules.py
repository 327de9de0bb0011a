"""Check a config's warm-up samples. Triton refuses a model when one of them fails.

Lint applies these rules, and so does the backend inside the embedded server, which gets a copy of
this file.
"""

from collections.abc import Iterator

from tritonproof.triton.config_fields import Conflict, Fields, dims_of, fits, is_batched, type_of
from tritonproof.triton.graph_contract import GraphSignature, GraphTensor


def warmup_samples(config: Fields) -> list[Fields]:
    """List the samples that Triton runs. It skips any whose batch_size is 0."""
    return [sample for sample in config.get("model_warmup", []) if sample.get("batch_size")]


def warmup_conflicts(
    config: Fields, graph: GraphSignature | None, final: bool = True
) -> Iterator[Conflict]:
    """Hold each sample against the config, and against the ONNX graph if there is one.

    Unless the config is `final`, the backend may yet add inputs and raise max_batch_size.
    """
    most = max(config.get("max_batch_size", 0), 1)
    for sample in warmup_samples(config):
        what = f"the model_warmup sample '{sample.get('name', '')}'"
        given = sample.get("inputs", {})
        if sample["batch_size"] > most and (final or is_batched(config)):
            problem = f"{what} has a batch_size of {sample['batch_size']}"
            yield Conflict(f"{problem}, and the model takes {most}", "Lower it")
        expected, required = _expected_inputs(config, graph)
        for name in (name for name in required if name not in given):
            yield Conflict(f"{what} lacks the input '{name}'", "Add it to the sample")
        for name, entry in given.items():
            if name in expected:
                yield from _fit_conflicts(f"{what} gives '{name}'", entry, expected[name])
            elif graph:
                problem = f"{what} gives '{name}', which is no input of the graph"
                yield Conflict(problem, f"Use one of its names: {', '.join(expected)}")


def _expected_inputs(
    config: Fields, graph: GraphSignature | None
) -> tuple[dict[str, GraphTensor], list[str]]:
    """Describe one row of each input that a sample may give, and name those that it must give.

    No scheduler runs during warm-up, so a sample also has to bring the controls and the states.
    """
    made = {name for item in config.get("batch_input", []) for name in item.get("target_name", [])}
    in_graph = (*graph.inputs, *graph.defaulted) if graph else ()
    expected = {
        tensor.name: tensor._replace(shape=tensor.shape and tensor.shape[is_batched(config) :])
        for tensor in in_graph
    }
    required = [tensor.name for tensor in graph.inputs if tensor.name not in made] if graph else []
    for entry in config.get("input", []):
        name = entry.get("name", "")
        expected[name] = GraphTensor(name, type_of(entry), tuple(dims_of(entry)) or None)
        required += [] if entry.get("optional") or name in required else [name]
    return expected, required


def _fit_conflicts(what: str, entry: Fields, tensor: GraphTensor) -> Iterator[Conflict]:
    if tensor.data_type not in ("INVALID", type_of(entry)):
        yield Conflict(f"{what} as TYPE_{type_of(entry)}", f"Use TYPE_{tensor.data_type}")
    if tensor.shape is not None and not fits(dims_of(entry), tensor.shape):
        yield Conflict(
            f"{what} the dims {dims_of(entry)}, and the model takes {list(tensor.shape)}",
            "Give the dims of one row, without the batch axis",
        )
