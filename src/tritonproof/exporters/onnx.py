"""One ONNX graph with dynamic axes, and its weights in a file beside it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritonproof.errors import EnvironmentProblem, ExportFailed, first_line
from tritonproof.model_repository import releases
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, SCOPES_KEY, read_facts
from tritonproof.runners.graph_contract import GraphTensor
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task
from tritonproof.tensors import Signature, TensorInfo

# Raise this when a change here should make stored exports out of date.
REVISION = 1
DATA_FILE = f"{DEFAULT_FILE}.data"
PRECISIONS = ("fp32", "fp16", "int8")
# Opset 20 brings Gelu; later ones add nothing that these graphs use.
_IR_VERSION_OF_OPSET = {18: 8, 19: 9, 20: 9}


class OnnxExporter:
    libraries: tuple[str, ...] = ("torch", "transformers", "onnx", "onnxscript", "onnxruntime")

    def __init__(self, spec: Spec) -> None:
        self._precision = spec.precision or "fp32"
        if self._precision not in PRECISIONS:
            raise spec.mistake(
                "precision",
                f"ONNX is exported as {', '.join(PRECISIONS)}. "
                f"'{self._precision}' is for validating a model that was made elsewhere.",
            )
        release = releases.release(spec.triton_release or releases.DEFAULT_RELEASE)
        self._opset = min(release.max_opset, max(_IR_VERSION_OF_OPSET))
        self.settings = {"revision": REVISION, "precision": self._precision, "opset": self._opset}

    def write(self, task: Task, version: Path) -> None:
        import onnx_ir

        path = version / DEFAULT_FILE
        try:
            with _quiet():
                model = self._trace(task)
                _strip_metadata(model)
                model.ir_version = _IR_VERSION_OF_OPSET[self._opset]
                if self._precision == "int8":
                    _save_quantised(model, path)
                else:
                    onnx_ir.save(model, path, external_data=DATA_FILE)
        except OSError as error:
            raise EnvironmentProblem(
                f"Cannot write the export in {version}: {error.strerror or error}. "
                "Free some space, or point TRITONPROOF_CACHE at a larger disk."
            ) from error

    def describe(self, version: Path) -> tuple[Config, Signature]:
        def described(tensors: list[GraphTensor]) -> tuple[TensorInfo, ...]:
            return tuple(TensorInfo(t.name, t.data_type, t.shape or ()) for t in tensors)

        graph = read_facts(version / DEFAULT_FILE)
        signature = Signature(described(graph.inputs), described(graph.outputs))
        return {"backend": "onnxruntime"}, signature

    def _trace(self, task: Task) -> Any:
        import torch

        example = task.export_example()
        outputs = [port.name for port in task.outputs]

        class ByName(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                # The eager graph is plain matrix products, which ONNX Runtime runs fastest.
                self.model = task.checkpoint.load(task.auto_class, attention="eager")

            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                result = self.model(**dict(zip(example, tensors, strict=True)), return_dict=True)
                return tuple(result[name] for name in outputs)

        module = ByName().eval()
        try:
            program = torch.onnx.export(
                module.half() if self._precision == "fp16" else module,
                tuple(torch.tensor(array) for array in example.values()),
                dynamo=True,
                dynamic_shapes=(tuple(dict(enumerate(task.axes)) for _ in example),),
                input_names=list(example),
                output_names=outputs,
                opset_version=self._opset,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ExportFailed(
                f"torch cannot export {task.checkpoint.label} to ONNX: "
                f"{first_line(error.__cause__ or error)}. Try 'attention: sdpa' in a spec."
            ) from error
        return program.model


def _strip_metadata(model: Any) -> None:
    """Stack traces hold this machine's paths. Module names stay, for diagnosis."""
    for graph in (model.graph, *model.graph.subgraphs(), *model.functions.values()):
        graph.metadata_props.clear()
        for node in graph:
            scopes = node.metadata_props.get(SCOPES_KEY)
            node.metadata_props.clear()
            node.doc_string = None
            if scopes:
                node.metadata_props[SCOPES_KEY] = scopes


def _save_quantised(model: Any, path: Path) -> None:
    import tempfile

    import onnx_ir
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
        plain = Path(folder, DEFAULT_FILE)
        # The quantiser infers shapes anew, and trips over those that the exporter left.
        for node in model.graph:
            for value in node.outputs:
                value.shape = value.shape if value.is_graph_output() else None
        onnx_ir.save(model, plain, external_data=DATA_FILE)
        quantize_dynamic(
            plain,
            path,
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            # Full-range weights saturate on x86 CPUs without VNNI, so answers would vary by CPU.
            reduce_range=True,
            use_external_data_format=True,
        )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's advice is about torch's internals, which a user cannot act on."""
    root = logging.getLogger()
    handlers, disabled = list(root.handlers), root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
        # The quantiser logs through the root logger, which gives it a handler for good.
        root.handlers[:] = handlers
