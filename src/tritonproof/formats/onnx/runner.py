"""Run ONNX files in this process, with no server in between."""

from pathlib import Path
from typing import Any

import onnxruntime

from tritonproof.errors import LoadRefused, RequestFailed, first_line
from tritonproof.tensors import Arrays, Signature, TensorInfo, as_text
from tritonproof.triton.graph_contract import optimisation_level, session_tensor


class OnnxRunner:
    """This runs one ONNX file on the CPU. It raises LoadRefused if ONNX Runtime rejects it."""

    def __init__(self, path: Path, level: int = 0, *, graph: bytes | None = None) -> None:
        """`level` is Triton's optimisation level. `graph` replaces the file but for its weights."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.graph_optimization_level = getattr(
            onnxruntime.GraphOptimizationLevel, optimisation_level(level)
        )
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        try:
            self._session = onnxruntime.InferenceSession(
                graph or str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise LoadRefused(first_line(error)) from error
        self.signature = Signature(
            _described(self._session.get_inputs()), _described(self._session.get_outputs())
        )

    def run(self, inputs: Arrays) -> Arrays:
        try:
            values = self._session.run(None, {name: as_text(a) for name, a in inputs.items()})
        except Exception as error:
            raise RequestFailed(first_line(error)) from error
        return {
            info.name: value for info, value in zip(self.signature.outputs, values, strict=True)
        }


class OnnxChain:
    """This runs graphs in turn, each on the inputs and on what the earlier ones gave."""

    def __init__(self, stages: list[OnnxRunner]) -> None:
        self._stages = stages
        made = {info.name for stage in stages[:-1] for info in stage.signature.outputs}
        taken = {info.name: info for stage in stages for info in stage.signature.inputs}
        inputs = tuple(info for name, info in taken.items() if name not in made)
        self.signature = Signature(inputs, stages[-1].signature.outputs)

    def run(self, inputs: Arrays) -> Arrays:
        made: Arrays = {}
        for stage in self._stages:
            known = inputs | made
            made |= stage.run(
                {i.name: known[i.name] for i in stage.signature.inputs if i.name in known}
            )
        return made


def _described(arguments: list[Any]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(tensor.name, tensor.data_type.replace("STRING", "BYTES"), tensor.shape or ())
        for tensor in map(session_tensor, arguments)
    )
