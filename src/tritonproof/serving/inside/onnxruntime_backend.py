"""A Python-based Triton backend named `onnxruntime`, for the server that lacks the native one.

It follows the native backend's rules, so a repository needs nothing of ours in it.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import graph_contract
import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

_DEFAULT_MAX_BATCH_SIZE = 4


def _open_session(config: dict[str, Any], level: str) -> Any:
    path = Path(triton.get_model_dir(), config.get("default_model_filename") or "model.onnx")
    settings = {key: item["string_value"] for key, item in config.get("parameters", {}).items()}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = int(settings.get("intra_op_thread_count", 0))
    options.inter_op_num_threads = int(settings.get("inter_op_thread_count", 0))
    options.enable_cpu_mem_arena = settings.get("enable_mem_arena", "1") != "0"
    options.enable_mem_pattern = settings.get("enable_mem_pattern", "1") != "0"
    # A stage's idle threads would spin on the cores that the other stages need.
    if re.search(r"\.v\d+\.stage\d+$", config["name"]):
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.get("execution_mode") == "1":
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    file = path / "model.onnx" if path.is_dir() else path
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


def _described(arguments: list[Any]) -> list[Any]:
    return [graph_contract.session_tensor(argument) for argument in arguments]


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        config = model_config.as_dict()
        if config.get("input") and config.get("output"):
            return model_config
        session = _open_session(config, "ORT_DISABLE_ALL")
        inputs, outputs = _described(session.get_inputs()), _described(session.get_outputs())
        undeclared = not (config.get("input") or config.get("output") or config["max_batch_size"])
        if undeclared and graph_contract.can_batch([*inputs, *outputs]):
            model_config.set_max_batch_size(_DEFAULT_MAX_BATCH_SIZE)
        batched = model_config.as_dict()["max_batch_size"] > 0
        if batched and "sequence_batching" not in config and "dynamic_batching" not in config:
            model_config.set_dynamic_batching()
        for side, tensors in (("input", inputs), ("output", outputs)):
            for tensor in [] if config.get(side) else tensors:
                dims = list((tensor.shape or (-1,))[batched:]) or [1]
                entry = {"name": tensor.name, "data_type": f"TYPE_{tensor.data_type}", "dims": dims}
                getattr(model_config, f"add_{side}")(entry)
        return model_config

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        self._session = _open_session(config, graph_contract.optimisation_level(level))
        inputs = _described(self._session.get_inputs())
        problems = [
            conflict.problem
            for conflict in graph_contract.conflicts(
                config,
                inputs,
                _described(self._session.get_outputs()),
                _described(self._session.get_overridable_initializers()),
            )
        ]
        listed = {entry["name"] for entry in config["input"]}
        problems += [
            f"the config lacks the input '{t.name}'" for t in inputs if t.name not in listed
        ]
        if problems:
            raise triton.TritonModelException("; ".join(problems))
        self._outputs = [entry["name"] for entry in config["output"]]
        self._batched = config["max_batch_size"] > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{t.name(): _readable(t.as_numpy()) for t in r.inputs()} for r in requests]
        alike = defaultdict(list)
        for index, feed in enumerate(feeds):
            shapes = frozenset((name, array.shape[1:]) for name, array in feed.items())
            alike[shapes if self._batched else index].append(index)
        responses: dict[int, Any] = {}
        for indices in alike.values():
            responses.update(zip(indices, self._answer([feeds[i] for i in indices]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _answer(self, feeds: list[dict[str, Any]]) -> list[Any]:
        try:
            results = self._run(feeds)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            return [triton.InferenceResponse(error=triton.TritonError(str(error))) for _ in feeds]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, self._outputs, arrays)))
            for arrays in results
        ]

    def _run(self, feeds: list[dict[str, Any]]) -> list[Any]:
        """One run for all the requests, and each one's rows of every output."""
        if not self._batched:
            return [self._session.run(self._outputs, feeds[0])]
        merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])
        outputs = self._session.run(self._outputs, merged)
        for name, array in zip(self._outputs, outputs, strict=True):
            if array.shape[:1] != (ends[-1],):
                raise ValueError(f"'{name}' has shape {list(array.shape)} for {ends[-1]} rows")
        return list(zip(*(np.split(array, ends[:-1]) for array in outputs), strict=True))


def _readable(array: Any) -> Any:
    """ONNX Runtime would turn b'x' into the four characters of its repr."""
    return np.vectorize(bytes.decode, otypes=[object])(array) if array.dtype == object else array
