"""Trace a torch module to an ONNX graph, and save graphs with their weights beside them."""

import contextlib
import copy
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritonproof.errors import EnvironmentProblem, ExportFailed, did_you_mean, first_line
from tritonproof.files import scratch_folder
from tritonproof.model_repository import releases
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, SCOPES_KEY
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tensors import Arrays

# Raise this when a change here should make stored exports out of date.
REVISION = 1
LIBRARIES = ("torch", "transformers", "onnx", "onnxscript", "onnxruntime")
# A tf32 export is the fp32 graph. Only its config differs.
PRECISIONS = ("fp32", "tf32", "fp16", "int8")
# Opset 20 brings Gelu; later ones add nothing that these graphs use.
_IR_VERSION_OF_OPSET = {18: 8, 19: 9, 20: 9}

Axes = Mapping[str, Sequence[str | int]]


class Tracer:
    """Makes ONNX graphs at the spec's precision, in an opset that its Triton release loads."""

    def __init__(self, spec: Spec) -> None:
        self.precision: str = standard_of(spec).precision().name
        if self.precision not in PRECISIONS:
            raise spec.mistake(
                "precision",
                f"ONNX is exported as {', '.join(PRECISIONS)}. "
                f"'{self.precision}' is for validating a model that was made elsewhere.",
            )
        release = releases.release(spec.triton_release or releases.DEFAULT_RELEASE)
        self._opset = min(release.max_opset, max(_IR_VERSION_OF_OPSET))
        self._by_torchscript = False
        self._label = spec.model or "the module"
        self.settings: dict[str, Any] = {
            "revision": REVISION,
            "precision": self.precision,
            "opset": self._opset,
        }
        self._spec = spec
        self._fp32_layers = spec.fp32_layers if self.precision == "fp16" else ()
        if self._fp32_layers:
            self.settings["fp32_layers"] = sorted(self._fp32_layers)
        if spec.export_method:
            self.settings["method"] = spec.export_method

    def with_torchscript(self) -> "Tracer":
        """Return a tracer that records one run of the model, as torch's older exporter does."""
        other = copy.copy(self)
        other._by_torchscript = True
        return other

    def trace(
        self,
        module: Any,
        call: Callable[[Any, dict[str, Any]], Sequence[Any]],
        example: Arrays,
        axes: Axes,
        outputs: Sequence[str],
    ) -> Any:
        """Trace `call`, which runs the module on named tensors, and return the ONNX model.

        `axes` gives a name to each axis of an input that may vary.
        """
        import torch

        from tritonproof.runners.torch_runner import as_tensors

        class ByName(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = module

            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                return tuple(call(self.model, dict(zip(example, tensors, strict=True))))

        half = self.precision == "fp16"
        shapes = [{i: a for i, a in enumerate(axes[n]) if isinstance(a, str)} for n in example]
        wrapped = ByName().eval().to(torch.float16 if half else torch.float32)
        self._keep_layers_in_fp32(module)
        tensors = tuple(as_tensors(example, "fp16" if half else "fp32").values())
        names = {"input_names": list(example), "output_names": list(outputs)}
        options: dict[str, Any] = {"opset_version": self._opset, "verbose": False, **names}
        try:
            with _quiet():
                if self._by_torchscript:
                    free = dict(zip(example, shapes, strict=True))
                    model = _recorded(wrapped, tensors, free, options)
                else:
                    model = torch.onnx.export(
                        wrapped, tensors, dynamo=True, dynamic_shapes=(tuple(shapes),), **options
                    ).model
        except Exception as error:  # The older exporter lets the model's own errors through.
            cause = first_line(error.__cause__ or error)
            raise ExportFailed(f"torch cannot export {self._label} to ONNX: {cause}.") from error
        _strip_metadata(model)
        model.ir_version = _IR_VERSION_OF_OPSET[self._opset]
        return model

    def _keep_layers_in_fp32(self, module: Any) -> None:
        from tritonproof.runners.fp32_layers import keep_in_fp32

        names = [name for name, _ in module.named_modules() if name]
        for name in self._fp32_layers:
            if name not in names:
                hint = did_you_mean(name, names)
                raise self._spec.mistake("fp32_layers", f"there is no module '{name}'. {hint}")
        keep_in_fp32(module, self._fp32_layers)

    def save(self, model: Any, path: Path) -> None:
        """Write the model with its weights in a file beside it, quantising it for int8."""
        import onnx_ir

        try:
            path.parent.mkdir(exist_ok=True)
            with _quiet():
                if self.precision == "int8":
                    _save_quantised(model, path)
                else:
                    onnx_ir.save(model, path, external_data=f"{path.name}.data")
        except OSError as error:
            raise EnvironmentProblem(
                f"Cannot write the export in {path.parent}: {error.strerror or error}. "
                "Free some space, or point TRITONPROOF_CACHE at a larger disk."
            ) from error


def _recorded(module: Any, tensors: Any, free: dict[str, Any], options: dict[str, Any]) -> Any:
    """Export through TorchScript, and return the model with its weights in memory."""
    import onnx_ir
    import torch

    with torch.no_grad(), scratch_folder() as folder:
        ranks = zip(options["output_names"], (each.ndim for each in module(*tensors)), strict=True)
        # It would keep the sizes that it saw, for any axis of an output that has no name.
        free = free | {
            n: {a: f"{n}_{a}" if a else "batch" for a in range(rank)} for n, rank in ranks
        }
        script = torch.jit.trace(module, tensors, check_trace=False)
        path = folder / DEFAULT_FILE
        torch.onnx.export(script, tensors, str(path), dynamo=False, dynamic_axes=free, **options)
        return onnx_ir.external_data.load_to_model(onnx_ir.load(path))


def _strip_metadata(model: Any) -> None:
    """Drop the stack traces, which hold this machine's paths. Module names stay, for diagnosis."""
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
        onnx_ir.save(model, plain, external_data=f"{DEFAULT_FILE}.data")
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
    """Silence the exporter, whose advice is about torch's internals and no use to a user."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    disabled = root.manager.disable
    logging.disable(logging.WARNING)
    # This one ignores that switch, and pytest shows its empty records after every failure.
    traces = logging.getLogger("torch.__trace")
    was_disabled = traces.disabled
    traces.disabled = was_disabled or "TORCH_TRACE" not in os.environ
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
        traces.disabled = was_disabled
        # The quantiser logs through the root logger, which gives it a handler for good.
        root.handlers[:] = handlers
