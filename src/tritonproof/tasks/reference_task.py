"""Open the task by which a deployment is judged, whatever kind of reference the spec names."""

from pathlib import Path
from typing import Any

from tritonproof.data.arrays import read_arrays
from tritonproof.models.black_boxes.base import BlackBox, NoReference
from tritonproof.models.black_boxes.callables import (
    CallableBox,
    EstimatorBox,
    StatefulBox,
    TorchBox,
)
from tritonproof.models.black_boxes.files import OnnxBox
from tritonproof.models.module_source import ModuleSource, is_program
from tritonproof.models.preprocessor_files import PreprocessorFiles
from tritonproof.models.torch_files import is_torch_file
from tritonproof.spec import Spec
from tritonproof.tasks import open_task, task_class
from tritonproof.tasks.base import Task
from tritonproof.tasks.signature.task import SignatureTask
from tritonproof.tensors import FLOAT_TYPES


def is_model_file(reference: str | None) -> bool:
    """Say whether a reference is an ONNX file or a file of a torch module, by its name."""
    return (reference or "").lower().endswith(".onnx") or is_torch_file(reference)


def open_reference_task(spec: Spec, given: Any = None) -> Task:
    """Return the task of the spec's reference.

    `given` takes the reference's place: a transformers model, a ModuleSource or a BlackBox.
    """
    given = _loaded(spec) if given is None else given
    box = _as_black_box(given, spec)
    if box is None:
        if spec.state:
            raise spec.mistake("state", "a transformers model has no state. Name a factory.")
        return open_task(spec, given)
    if spec.state and not (box.takes_sequences or isinstance(box, NoReference)):
        box = StatefulBox(box, spec.state)
    if spec.task in (None, "module", SignatureTask.name):
        return SignatureTask(box, spec)
    kind = task_class(spec, spec.task)
    if kind.kind != "tensors":
        raise spec.mistake(
            "task",
            f"generated text is scored by a torch model, and {box.label} is none. Leave out "
            "--task, and give recorded requests as --data.",
        )
    if not spec.tokenizer:
        raise spec.mistake(
            "task",
            f"{box.label} cannot encode examples for '{spec.task}'. Name the model's tokenizer or "
            "image processor with --tokenizer, or leave out --task.",
        )
    task = kind(PreprocessorFiles(spec, _class_count(box)), spec)
    task.black_box = box
    return task


def _loaded(spec: Spec) -> Any:
    """Load any reference but a transformers model, whose weights are read only when needed."""
    if spec.model is None:
        return NoReference()
    if is_program(spec.model):
        return ModuleSource.load(spec)
    if spec.model.lower().endswith(".onnx"):
        return OnnxBox(Path(spec.model), _example_inputs(spec, None))
    return None


def _as_black_box(given: Any, spec: Spec) -> BlackBox | None:
    """Return None for a torch model that can be looked into, and run at other precisions."""
    if not isinstance(given, ModuleSource):
        return given if isinstance(given, BlackBox) else None
    model = given.module
    is_torch = hasattr(model, "named_modules")
    if is_torch and not (spec.state or hasattr(model, "graph_for") or hasattr(model, "_c")):
        return None
    examples = _example_inputs(spec, given.example_inputs)
    if is_torch:
        box = TorchBox(model, given.label, examples, given.code)
        box.name_examples()
        return box
    if callable(model):
        return CallableBox(model, given.label, examples, given.code)
    if hasattr(model, "predict") or hasattr(model, "transform"):
        return EstimatorBox(model, given.label, examples, given.code)
    raise spec.mistake(
        "reference",
        f"{given.label} returned a {type(model).__name__}. Return a torch module, a scikit-learn "
        "estimator or any callable.",
    )


def _example_inputs(spec: Spec, own: Any) -> Any:
    return read_arrays(spec.example_inputs) if spec.example_inputs else own


def _class_count(box: BlackBox) -> int | None:
    outputs = box.signature.outputs if box.signature else ()
    widths = (info.shape[-1] for info in outputs if info.datatype in FLOAT_TYPES and info.shape)
    return next((width for width in widths if width > 0), None)
