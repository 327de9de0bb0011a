"""A Python-based Triton backend named `onnxruntime`, for the server that lacks the native one.

It follows the native backend's rules, so a repository needs nothing of ours in it. It runs inside
the embedded Triton, beside copies of the few modules of ours that it imports.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from tritonproof.backends.refusal import Unsupported
from tritonproof.serving.inside.batching import Feed
from tritonproof.serving.inside.hosting import Host, default_batch_size
from tritonproof.triton import graph_contract, onnx_completion, onnx_options
from tritonproof.triton.config_fields import (
    OUR_LIMIT,
    Conflict,
    Fields,
    errors_among,
    names_of,
    parameters_of,
    state_pairs,
)
from tritonproof.triton.warmup_rules import warmup_conflicts

_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
# Attention over more tokens than this takes gigabytes, which are given back after the run.
_LONG_INPUT = 2048
# The arena then grows again by this much at once, since small regions would fragment. Pages that
# are never touched cost nothing.
_ARENA_REGROWTH = 1 << 30


class TritonPythonModel:
    """One instance of an ONNX model. Triton looks this class and its methods up by name."""

    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        """Fill in the inputs, outputs and batching that the config leaves out."""
        config = model_config.as_dict()
        if onnx_completion.sides_to_complete(config):
            graph = graph_contract.session_signature(_open_session(config))
            batch_size = default_batch_size()
            _refuse(onnx_completion.completion_conflicts(config, graph, batch_size))
            # Triton reads this very dict back. Its own setters cannot add a reshape.
            config.update(onnx_completion.completed(config, graph, batch_size))
        return model_config

    def initialize(self, arguments: dict[str, str]) -> None:
        """Open the graph, and refuse a config that the native backend would refuse."""
        config = json.loads(arguments["model_config"])
        self._session = _open_session(config)
        graph = graph_contract.session_signature(self._session)
        _refuse(graph_contract.conflicts(config, graph))
        # Triton would find these by running the samples, but it can crash when one fails.
        _refuse(warmup_conflicts(config, graph))
        if onnx_options.accelerators(config, "cpu"):
            raise triton.TritonModelException(f"OpenVINO is not available. {OUR_LIMIT}.")
        scalars = {
            tensor.name
            for tensor in (*graph.inputs, *graph.defaulted)
            if tensor.shape is None and tensor.data_type != "STRING"
        }
        self._host = Host(config, self._run, scalars)
        outputs = [*names_of(config, "output"), *state_pairs(config).values()]
        self._outputs = list(dict.fromkeys(outputs))
        self._run_options = _run_options(parameters_of(config).get(_ARENA_SHRINKAGE))
        self._shrinking_options = _run_options("cpu:0" if _uses_arena(config) else None)

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Answer a batch of requests with one run of the graph."""
        return self._host.execute(requests)

    def _run(self, feed: Feed) -> Feed:
        inputs = {name: _c_strings(array) for name, array in feed.items()}
        tokens = (max(a.shape, default=0) for a in inputs.values() if a.dtype.kind == "i")
        long = max(tokens, default=0) > _LONG_INPUT
        options = self._shrinking_options if long else self._run_options
        try:
            arrays = self._session.run(self._outputs, inputs, options)
        except UnicodeDecodeError:
            raise Unsupported("An output string is not UTF-8") from None
        return dict(zip(self._outputs, map(_byte_strings, arrays), strict=True))


def _refuse(conflicts: Iterator[Conflict]) -> None:
    if errors := errors_among(conflicts):
        raise triton.TritonModelException("; ".join(error.problem for error in errors))


def _open_session(config: Fields) -> Any:
    # Triton starts a process just to complete the config, which seldom needs this slow import.
    import onnxruntime

    _refuse(onnx_options.option_conflicts(config))
    settings = onnx_options.session_settings(config)
    options = onnxruntime.SessionOptions()
    level = onnx_options.graph_optimisation(config)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = max(settings.get("intra_op_thread_count", 0), 0)
    options.inter_op_num_threads = max(settings.get("inter_op_thread_count", 0), 0)
    options.enable_cpu_mem_arena = _uses_arena(config)
    if options.enable_cpu_mem_arena:
        _register_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    # Planning memory ahead changes no answer, and doubles what a long input needs. The arena
    # reuses buffers all the same.
    options.enable_mem_pattern = settings.get("enable_mem_pattern", False)
    options.enable_mem_reuse = False
    if settings.get("execution_mode"):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    # Between requests, spinning threads would take the cores from the reference.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A stage's idle threads may spin only briefly, since the other stages need those cores.
    if re.search(r"\.v\d+\.stage\d+$", config["name"]):
        options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    for library in onnx_options.op_libraries(config):
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            # Such a library is built for the production server, and lies on that machine.
            problem = f"The operator library {library} does not load here ({error})"
            raise triton.TritonModelException(f"{problem}. {OUR_LIMIT}.") from None
    # Triton's idea of the model's folder already includes any folders in the file's name.
    path = Path(triton.get_model_dir(), config["default_model_filename"].rpartition("/")[2])
    file = path / "model.onnx" if path.is_dir() else path
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


def _uses_arena(config: Fields) -> bool:
    return bool(onnx_options.session_settings(config).get("enable_mem_arena", True))


@cache
def _register_arena() -> None:
    import onnxruntime

    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    settings = onnxruntime.OrtArenaCfg({"initial_growth_chunk_size_bytes": _ARENA_REGROWTH})
    onnxruntime.create_and_register_allocator(memory, settings)


def _run_options(shrunk_devices: str | None) -> Any:
    import onnxruntime

    options = onnxruntime.RunOptions()
    if shrunk_devices:
        options.add_run_config_entry(_ARENA_SHRINKAGE, shrunk_devices)
    return options


def _c_strings(array: Any) -> Any:
    """Pass strings as the native backend does: as bytes of any encoding, up to the first zero."""
    if array.dtype != object:
        return array
    # ONNX Runtime reads on to a zero, so even the longest string must be followed by one.
    return array.astype(f"S{max(map(len, array.flat), default=0) + 1}")


def _byte_strings(array: Any) -> Any:
    """Turn the text that ONNX Runtime gives into bytes, which is how Triton's strings come."""
    return np.vectorize(str.encode, otypes=[object])(array) if array.dtype == object else array
