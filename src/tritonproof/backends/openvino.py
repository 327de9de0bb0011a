"""Serve a model by the rules of Triton's `openvino` backend."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.backends.refusal import Refusal, Unsupported, last_line, refuse_any
from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    asks_for_gpu,
    backend_dims,
    is_batched,
    parameters_of,
    type_of,
)

LIBRARY = "openvino"
_TYPES = {"BOOL": "boolean", "FP16": "f16", "FP32": "f32"} | {
    f"{name}{bits}": f"{letter}{bits}"
    for name, letter in (("INT", "i"), ("UINT", "u"))
    for bits in (8, 16, 32, 64)
}
# The parameters that the backend checks, with the values that it takes in any case of letters.
_VALUES = {
    "INFERENCE_NUM_THREADS": (r"\d+", "a number"),
    "COMPILATION_NUM_THREADS": (r"\d+", "a number"),
    "HINT_BF16": ("yes", "YES, or leave it out"),
    "NUM_STREAMS": (r"auto|numa|\d+", "AUTO, NUMA or a number"),
    "PERFORMANCE_HINT": ("latency|(cumulative_)?throughput", "LATENCY or THROUGHPUT"),
}


def file_name(config: Fields) -> str:
    """Return the name of the file that the backend opens."""
    return config.get("default_model_filename") or "model.xml"


def conflicts(config: Fields) -> Iterator[Conflict]:
    """Find what the backend refuses in a config, whatever the file holds."""
    parameters = parameters_of(config)
    for name, (pattern, wanted) in _VALUES.items():
        if parameters.get(name) and not re.fullmatch(pattern, parameters[name].lower()):
            yield Conflict(f"the parameter '{name}' is '{parameters[name]}'", f"Set it to {wanted}")
    for group in config.get("instance_group", []):
        if asks_for_gpu(group) or group.get("kind") == "KIND_MODEL":
            problem = "the OpenVINO backend takes only an instance_group on the CPU"
            yield Conflict(problem, "Use KIND_CPU")
    for entry in (*config.get("input", []), *config.get("output", [])):
        if type_of(entry) not in _TYPES:
            problem = f"'{entry.get('name')}' is TYPE_{type_of(entry)}, which the backend lacks"
            yield Conflict(problem, "Use another type")
    rows = int(config.get("max_batch_size", 0))
    if rows > 1 and not _is_on(config, "ENABLE_BATCH_PADDING"):
        problem = f"with max_batch_size {rows}, the OpenVINO backend refuses every smaller batch"
        yield Conflict(problem, 'Set the parameter ENABLE_BATCH_PADDING to "YES"', "warning")


def completed(path: Path, config: Fields, default_batch_size: int) -> dict[str, Any]:
    """Return the config as the backend's auto-completion leaves it."""
    import openvino

    graph = _read(path)
    result = dict(config)
    ports = (*graph.inputs, *graph.outputs)
    if all(openvino.layout_helpers.has_batch(port.get_node().get_layout()) for port in ports):
        result["max_batch_size"] = config.get("max_batch_size") or max(default_batch_size, 1)
        if result["max_batch_size"] > 1 and "sequence_batching" not in config:
            result.setdefault("dynamic_batching", {})
    for side, own in (("input", graph.inputs), ("output", graph.outputs)):
        if not config.get(side):
            entries = [_entry_for(port, is_batched(result)) for port in own]
            # The backend leaves every size open as soon as one is.
            for entry, port in zip(entries, own, strict=True):
                if port.get_partial_shape().is_dynamic:
                    entry["dims"] = [-1] * len(entry["dims"])
            result[side] = entries
    return result


def own_tensors(path: Path) -> dict[str, Any]:
    """Return the inputs and outputs of a config that runs the file just as it is."""
    graph = _read(path)
    sides = (("input", graph.inputs), ("output", graph.outputs))
    return {side: [_entry_for(port, batched=False) for port in ports] for side, ports in sides}


class Model:
    """A file under its config. With no `precision`, OpenVINO chooses one for this CPU."""

    def __init__(self, path: Path, config: Fields, precision: str | None = None) -> None:
        import openvino

        refuse_any(conflicts(config))
        parameters = parameters_of(config)
        if parameters.get("CPU_EXTENSION_PATH"):
            raise Unsupported("A library in CPU_EXTENSION_PATH is built for another OpenVINO")
        if (parameters.get("TARGET_DEVICE") or "CPU").upper() not in ("CPU", "AUTO"):
            raise Unsupported(f"OpenVINO has no device {parameters['TARGET_DEVICE']} here")
        self._rows = int(config.get("max_batch_size", 0))
        self._pads = _is_on(config, "ENABLE_BATCH_PADDING")
        self._outputs = [entry["name"] for entry in config["output"]]
        # The other parameters change only how fast it runs.
        precision = precision or ("bf16" if parameters.get("HINT_BF16") else None)
        settings = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
        try:
            graph = _configured(_read(path), config)
            self._compiled = openvino.Core().compile_model(graph, "CPU", settings)
        except RuntimeError as error:
            problem = f"OpenVINO cannot compile it for the config ({last_line(error)})"
            raise Refusal(problem, "Check max_batch_size and the dims") from error

    @property
    def precision(self) -> str:
        """OpenVINO's name for the type in which it computes."""
        return str(self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Answer one batch, or raise ValueError. The backend fixes the batch at its largest."""
        rows = len(next(iter(feed.values()))) if self._rows else None
        if rows and rows < self._rows:
            if not self._pads:
                raise ValueError(
                    f"the OpenVINO backend takes only batches of {self._rows}, unless the "
                    'parameter ENABLE_BATCH_PADDING is "YES"'
                )
            feed = {name: _padded(array, self._rows) for name, array in feed.items()}
        try:
            results = self._compiled.create_infer_request().infer(dict(feed))
        except RuntimeError as error:
            raise ValueError(last_line(error)) from error
        return {name: results[name][:rows] if rows else results[name] for name in self._outputs}


def _is_on(config: Fields, parameter: str) -> bool:
    return parameters_of(config).get(parameter, "").lower() == "yes"


def _read(path: Path) -> Any:
    import openvino

    try:
        return openvino.Core().read_model(path)
    except RuntimeError as error:
        problem = f"OpenVINO cannot read it ({last_line(error)})"
        raise Refusal(problem, "Save it again, with its .bin file", blames_file=True) from error


def _name_of(port: Any) -> str:
    if not port.get_names():
        raise Refusal("one of its tensors has no name", "Name them all", blames_file=True)
    return str(port.get_any_name())


def _entry_for(port: Any, batched: bool) -> dict[str, Any]:
    names = {own: name for name, own in _TYPES.items()}
    kind = names.get(port.get_element_type().get_type_name(), "INVALID")
    dims = [axis.get_length() if axis.is_static else -1 for axis in port.get_partial_shape()]
    return {"name": _name_of(port), "data_type": f"TYPE_{kind}", "dims": dims[batched:]}


def _configured(graph: Any, config: Fields) -> Any:
    """Give the graph the config's types and batch size. It converts values on their way."""
    import openvino

    rows = int(config.get("max_batch_size", 0))
    if len(config["input"]) != len(graph.inputs):
        problem = f"the config has {len(config['input'])} inputs, and the model {len(graph.inputs)}"
        raise Refusal(problem, f"List {', '.join(map(_name_of, graph.inputs))}")
    steps = openvino.preprocess.PrePostProcessor(graph)
    for entry in config["input"]:
        shape = _shape_of(graph.inputs, entry, "input")
        tensor = steps.input(entry["name"]).tensor()
        tensor.set_element_type(getattr(openvino.Type, _TYPES[type_of(entry)]))
        dims = backend_dims(entry)
        if _is_on(config, "RESHAPE_IO_LAYERS"):
            tensor.set_shape(openvino.PartialShape([-1, *dims] if rows else dims))
        elif rows:
            _require_shape(entry, shape, [None, *(None if size < 0 else size for size in dims)])
        else:
            _require_shape(entry, shape, list(dims))
        if rows:
            tensor.set_layout(openvino.Layout("N..."))
    graph = steps.build()
    if rows:
        openvino.set_batch(graph, rows)

    steps = openvino.preprocess.PrePostProcessor(graph)
    for entry in config["output"]:
        dims = [rows, *backend_dims(entry)] if rows else backend_dims(entry)
        _require_shape(entry, _shape_of(graph.outputs, entry, "output"), list(dims))
        kind = getattr(openvino.Type, _TYPES[type_of(entry)])
        steps.output(entry["name"]).tensor().set_element_type(kind)
    return steps.build()


def _shape_of(ports: list[Any], entry: Fields, side: str) -> Any:
    shapes = {_name_of(port): port.get_partial_shape() for port in ports}
    if entry["name"] not in shapes:
        problem = f"the model has no {side} '{entry['name']}'"
        raise Refusal(problem, f"Use one of its names: {', '.join(shapes)}")
    return shapes[entry["name"]]


def _require_shape(entry: Fields, shape: Any, dims: list[int | None]) -> None:
    """A size of None is not compared. Even -1 does not match a size that the model fixes."""
    own = [axis.get_length() if axis.is_static else None for axis in shape]
    pairs = zip(own, dims, strict=False)
    if len(own) != len(dims) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        problem = f"'{entry['name']}' has dims {backend_dims(entry)} in the config"
        raise Refusal(f"{problem} and the shape {shape} in the model", "Give both the same sizes")


def _padded(array: Any, rows: int) -> Any:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])
