"""The parameters and accelerators that Triton's ONNX Runtime backend reads from a config.

Lint applies these rules, and so does the backend inside the embedded server, which gets a copy of
this file. The backend ignores a parameter that it does not know.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    asks_for_gpu,
    may_use_gpu,
    parameters_of,
)
from tritonproof.triton.graph_contract import NATIVE_RELEASE, optimisation_level

_FIRST_WITH_CUDA_ACCELERATOR = "24.06"
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class _Syntax(NamedTuple):
    expected: str
    # Gives None for a text that the backend refuses.
    parse: Callable[[str], Any]


def _integer(low: int, high: int, expected: str) -> _Syntax:
    def parse(text: str) -> int | None:
        # As in C++, whatever follows the digits is ignored.
        match = re.match(r"\s*[+-]?\d{1,30}", text, re.ASCII)
        return int(match[0]) if match and low <= int(match[0]) <= high else None

    return _Syntax(expected, parse)


def _one_of(*choices: str) -> _Syntax:
    return _Syntax(" or ".join(choices), lambda text: text if text in choices else None)


_INTEGER = _integer(-(2**31), 2**31 - 1, "a whole number")
_BOOLEAN = _Syntax("true or false", lambda text: _BOOLEANS.get(text.lower()))
_SESSION_PARAMETERS = {
    "execution_mode": _integer(0, 1, "0 or 1"),
    "intra_op_thread_count": _INTEGER,
    "inter_op_thread_count": _INTEGER,
    "enable_mem_arena": _BOOLEAN,
    "enable_mem_pattern": _BOOLEAN,
}
_GPU_PARAMETERS = {
    "cudnn_conv_algo_search": _integer(0, 2, "0, 1 or 2"),
    "arena_extend_strategy": _integer(0, 1, "0 or 1"),
}
# Each release adds keys, so only the values of these long-standing ones are checked.
_GPU_ACCELERATORS = {
    "cuda": {"do_copy_in_default_stream": _BOOLEAN, "use_ep_level_unified_stream": _BOOLEAN},
    "tensorrt": {
        "precision_mode": _one_of("FP32", "FP16", "BF16", "INT8"),
        "max_workspace_size_bytes": _integer(-(2**64), 2**64 - 1, "a whole number"),
    },
}


def accelerators(config: Fields, device: str) -> list[Fields]:
    """List the config's execution accelerators for "cpu" or "gpu"."""
    listed = config.get("optimization", {}).get("execution_accelerators", {})
    return list(listed.get(f"{device}_execution_accelerator", []))


def op_libraries(config: Fields) -> list[str]:
    """List the libraries of custom operators that the config has the backend load."""
    return list(config.get("model_operations", {}).get("op_library_filename", []))


def graph_optimisation(config: Fields) -> str:
    """Return ONNX Runtime's name for the config's level of graph optimisation."""
    return optimisation_level(config.get("optimization", {}).get("graph", {}).get("level", 0))


def session_settings(config: Fields) -> dict[str, Any]:
    """Parse the parameters that shape a session. A value that cannot be parsed is None."""
    given = parameters_of(config)
    return {key: s.parse(given[key]) for key, s in _SESSION_PARAMETERS.items() if key in given}


def option_conflicts(config: Fields) -> Iterator[Conflict]:
    """Find the parameters and accelerators that the backend refuses on any device."""
    yield from _value_conflicts(parameters_of(config), _SESSION_PARAMETERS)
    for name in (accelerator.get("name", "") for accelerator in accelerators(config, "cpu")):
        if name != "openvino":
            yield Conflict(f"there is no CPU accelerator '{name}'", "Use openvino, or remove it")


def gpu_option_conflicts(config: Fields, release: str = NATIVE_RELEASE) -> Iterator[Conflict]:
    """Find what the backend refuses on a GPU. An instance on the CPU never reads these options."""
    if any(map(asks_for_gpu, config.get("instance_group", []))):
        yield from _gpu_refusals(config, release)
    elif may_use_gpu(config):
        for problem, fix, _ in _gpu_refusals(config, release):
            yield Conflict(f"{problem}, so a server with a GPU refuses the model", fix, "warning")


def _gpu_refusals(config: Fields, release: str) -> Iterator[Conflict]:
    yield from _value_conflicts(parameters_of(config), _GPU_PARAMETERS)
    for accelerator in accelerators(config, "gpu"):
        name = accelerator.get("name", "")
        if name not in _GPU_ACCELERATORS:
            yield Conflict(f"there is no GPU accelerator '{name}'", "Use cuda or tensorrt")
        elif name == "cuda" and release < _FIRST_WITH_CUDA_ACCELERATOR:
            yield Conflict(
                f"Triton {release} has no GPU accelerator 'cuda'",
                f"Remove it, or use Triton {_FIRST_WITH_CUDA_ACCELERATOR} or later",
            )
        else:
            yield from _value_conflicts(accelerator.get("parameters", {}), _GPU_ACCELERATORS[name])


def _value_conflicts(given: Mapping[str, str], known: dict[str, _Syntax]) -> Iterator[Conflict]:
    for key, syntax in known.items():
        if key in given and syntax.parse(given[key]) is None:
            problem = f"the parameter '{key}' cannot be '{given[key]}'"
            yield Conflict(problem, f"Set it to {syntax.expected}")
