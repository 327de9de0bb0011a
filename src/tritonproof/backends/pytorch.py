"""Serve a TorchScript file by the rules of Triton's `pytorch` backend."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.backends.refusal import Refusal, Unsupported, last_line, refuse_any
from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    backend_dims,
    controls_of,
    is_batched,
    names_of,
    parameters_of,
    state_pairs,
    states_of,
    type_of,
)

LIBRARY = "torch"
# A name such as INPUT__1 gives a tensor's place. The backend looks after the first "__".
_PLACED = re.compile(r"(?:(?!__).)*__(\d*)")
_NO_TORCH_TYPE = ("UINT16", "UINT32", "UINT64")
_SWITCHES = (
    "DISABLE_OPTIMIZED_EXECUTION",
    "DISABLE_CUDNN",
    "INFERENCE_MODE",
    "ENABLE_CACHE_CLEANING",
    "ENABLE_WEIGHT_SHARING",
)
_TRUE = ("true", "on", "1")
_FALSE = ("false", "off", "0")

# Each argument of `forward` after `self`, with its type as TorchScript writes it.
Arguments = Mapping[str, str]


def file_name(config: Fields) -> str:
    """Return the name of the file that the backend opens."""
    return config.get("default_model_filename") or "model.pt"


def conflicts(config: Fields) -> Iterator[Conflict]:
    """Find what the backend refuses in a config, whatever the file holds."""
    for side in ("input", "output"):
        if not config.get(side):
            problem = f"the config lists no {side}, and the PyTorch backend completes none"
            yield Conflict(problem, f"List each {side}")
        for entry in config.get(side, []):
            what = f"{side} '{entry.get('name', '')}'"
            if type_of(entry) in _NO_TORCH_TYPE:
                problem = f"{what} is TYPE_{type_of(entry)}, which the PyTorch backend lacks"
                yield Conflict(problem, "Use a signed type")
            if type_of(entry) == "STRING" and len(backend_dims(entry)) + is_batched(config) > 1:
                problem = f"{what} holds strings in more than one axis, counting the batch"
                yield Conflict(problem, "Set max_batch_size to 0, or reshape it to []")
    for name, value in parameters_of(config).items():
        if name in _SWITCHES and value.lower() not in _TRUE + _FALSE:
            yield Conflict(f"the parameter '{name}' is '{value}'", 'Set it to "true" or "false"')
    yield from _sequence_conflicts(config)


def _sequence_conflicts(config: Fields) -> Iterator[Conflict]:
    made = [control.name for control in controls_of(config)]
    made += [name for pair in state_pairs(config).items() for name in pair]
    if states_of(config):
        made += [*names_of(config, "input"), *names_of(config, "output")]
    for name in made:
        if not _PLACED.fullmatch(name):
            problem = f"'{name}' does not say its place, as a PyTorch model of sequences must"
            yield Conflict(problem, "End its name in two underscores and its place, such as __1")


def argument_conflicts(config: Fields, arguments: Arguments) -> Iterator[Conflict]:
    """Hold the config's inputs against the arguments of `forward`."""
    if _takes_dict(arguments):
        return
    for name, kind in arguments.items():
        if kind != "Tensor" and not kind.startswith("List["):
            problem = f"forward's argument '{name}' is of the type {kind}"
            yield Conflict(problem, "Export it with tensors, lists of strings or one dict alone")
    fed = input_names(config)
    if len(fed) != len(arguments):
        problem = f"the config feeds {len(fed)} inputs, and forward takes {len(arguments)}"
        yield Conflict(problem, f"List one input for each of {', '.join(arguments)}")
    elif sorted(_input_places(fed, arguments).values()) != list(range(len(fed))):
        problem = f"the places in the names {', '.join(fed)} do not count up from 0"
        yield Conflict(f"{problem}, so every request will fail", "Renumber them", "warning")


def input_names(config: Fields) -> list[str]:
    """List every tensor that reaches `forward`, in the backend's order."""
    batch = [name for item in config.get("batch_input", []) for name in item["target_name"]]
    controls = [control.name for control in controls_of(config)]
    return [*names_of(config, "input"), *batch, *controls, *state_pairs(config)]


def places(names: Sequence[str]) -> dict[str, int]:
    """Place tensors by their names' numbers if they all have one, and else in their order."""
    matches = [_PLACED.fullmatch(name) for name in names]
    if all(matches):
        return {match[0]: int(match[1] or 0) for match in matches if match}
    return {name: place for place, name in enumerate(names)}


class Script:
    """A loaded TorchScript module, which is called with named arrays."""

    def __init__(self, path: Path) -> None:
        import torch

        # The native backend has torchvision's operators too.
        with suppress(ImportError, RuntimeError):
            import_module("torchvision")
        try:
            with warnings.catch_warnings(action="ignore"):
                self._module = torch.jit.load(path, map_location="cpu")
        except (RuntimeError, ValueError, OSError) as error:
            if operator := re.search(r"Unknown builtin op: (\S+?)\.?\s", str(error)):
                raise Unsupported(f"The operator {operator[1]} is not installed") from error
            problem = f"it is no TorchScript file ({str(error).strip().splitlines()[0]})"
            raise Refusal(problem, "Save it with torch.jit.save", blames_file=True) from error
        if not hasattr(self._module, "forward"):
            raise Refusal("it has no method 'forward'", "Export that method", blames_file=True)
        own = self._module.forward.schema.arguments[1:]
        self.arguments = {each.name: each.type.annotation_str for each in own}

    def call(self, names: Sequence[str], feed: Mapping[str, Any], optimise: bool = True) -> Any:
        """Return what `forward` gives. `names` lists the inputs in the config's order."""
        import torch

        values = {name: _argument(feed[name]) for name in names}
        if _takes_dict(self.arguments):
            ordered = [values]
        else:
            by_place = {place: name for name, place in _input_places(names, self.arguments).items()}
            if sorted(by_place) != list(range(len(names))):
                raise ValueError(f"the places in {', '.join(names)} do not count up from 0")
            ordered = [values[by_place[place]] for place in range(len(names))]
        try:
            # Like the backend, this leaves a module in training mode if it was saved so.
            with torch.no_grad(), torch.jit.optimized_execution(optimise):
                return self._module(*ordered)
        except (RuntimeError, torch.jit.Error) as error:
            raise ValueError(f"forward failed: {last_line(error)}") from error


class Model:
    """A file under its config."""

    def __init__(self, path: Path, config: Fields) -> None:
        is_script = not path.exists() and path.with_name("model.py").exists()
        if is_script or config.get("platform") == "torch_aoti":
            raise Unsupported("Of PyTorch's formats, only TorchScript is served")
        refuse_any(conflicts(config))
        self._script = Script(path)
        refuse_any(argument_conflicts(config, self._script.arguments))
        self._inputs = input_names(config)
        self._types = {state["output_name"]: type_of(state) for state in states_of(config)}
        self._types |= {entry["name"]: type_of(entry) for entry in config["output"]}
        self._places = places(list(self._types))
        plain = parameters_of(config).get("DISABLE_OPTIMIZED_EXECUTION", "")
        self._optimise = plain.lower() not in _TRUE

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Answer one batch, or raise ValueError."""
        result = self._script.call(self._inputs, feed, self._optimise)
        values = result if isinstance(result, tuple) else (result,)
        arrays = [as_array(value) for value in values]
        outputs = {}
        for name, place in self._places.items():
            if place >= len(arrays):
                raise ValueError(f"'{name}' is result {place}, and forward gives {len(arrays)}")
            given = _type_name(arrays[place])
            if given != self._types[name]:
                raise ValueError(
                    f"'{name}' is TYPE_{self._types[name]} in the config, and forward gives {given}"
                )
            if not arrays[place].ndim:
                raise ValueError(f"'{name}' is a scalar, which the PyTorch backend does not serve")
            outputs[name] = arrays[place]
        return outputs


def _takes_dict(arguments: Arguments) -> bool:
    return [kind.partition("[")[0] for kind in arguments.values()] == ["Dict"]


def _input_places(names: Sequence[str], arguments: Arguments) -> dict[str, int]:
    if set(names) <= set(arguments):
        return {name: list(arguments).index(name) for name in names}
    return places(names)


def _argument(array: Any) -> Any:
    import torch

    if array.dtype.kind in "OSU":
        return [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    return torch.from_numpy(array.copy())


def as_array(value: Any) -> Any:
    """Return one result of `forward` as an array, or raise ValueError."""
    if hasattr(value, "numpy"):
        return value.detach().numpy()
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return np.array([each.encode() for each in value], object)
    raise ValueError(
        f"forward gives a {type(value).__name__}, and the PyTorch backend takes only tensors, "
        "lists of strings, and a tuple of those"
    )


def _type_name(array: Any) -> str:
    return str(array.dtype).upper().replace("FLOAT", "FP").replace("OBJECT", "STRING")
