"""Open the task and the reference that a spec names. A new kind of reference is listed here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof import registry
from tritonproof.core.reference import BaseReference, NoReference, OpaqueReference
from tritonproof.core.reference_cache import DEFAULT_MAX_BYTES, CachedReference, OutputStore
from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, did_you_mean
from tritonproof.files import cache_folder, scratch_folder
from tritonproof.models.module_source import ModuleSource, is_program
from tritonproof.models.preprocessor_files import PreprocessorFiles
from tritonproof.models.torch_files import is_torch_file
from tritonproof.references.base import Reference
from tritonproof.references.callables import (
    CallableReference,
    CalledModule,
    StatefulReference,
)
from tritonproof.references.estimators import EstimatorReference
from tritonproof.references.onnx_file import OnnxReference
from tritonproof.spec import Spec
from tritonproof.tasks import open_task, task_class
from tritonproof.tasks.base import Task
from tritonproof.tasks.detection.black_box import BlackBoxDetection
from tritonproof.tasks.model_task import ModelTask
from tritonproof.tasks.signature.task import SignatureTask
from tritonproof.tensors import FLOAT_TYPES

# What runs a task's own model, by the spec's `reference_runtime`.
REFERENCES = {
    "torch": "tritonproof.references.torch_model:TorchReference",
    "poptorch": "tritonproof.references.poptorch:PoptorchReference",
}
ENTRY_POINT_GROUP = "tritonproof.references"
CACHE_SIZE_VARIABLE = "TRITONPROOF_CACHE_MB"
_RUN_CACHE_BYTES = 64 << 20


@dataclass(frozen=True)
class Judge:
    """A task, and the reference that answers it."""

    task: Task
    # None where the reference is the task's own model, which is loaded only when it runs.
    opaque: OpaqueReference | None = None

    def needs_server_devices(self, spec: Spec) -> bool:
        """Say whether the reference cannot run beside the server."""
        return self.opaque is None and _reference_class(spec).needs_server_devices

    @contextmanager
    def reference(
        self, spec: Spec, files: Path | None = None, keep_all: bool = False
    ) -> Iterator[CachedReference]:
        """Open the reference behind its caches, and release it afterwards.

        `files` is the folder of the version under test, if that is at hand. With `keep_all`, no
        output is computed twice before the end.
        """
        reference: BaseReference | None = self.opaque
        if reference is None:
            assert isinstance(self.task, ModelTask)
            reference = _reference_class(spec)(self.task, spec, files)
        with ExitStack() as stack:
            stores = []
            if spec.cache and not spec.golden_only and reference.cache_key:
                stores.append(OutputStore(cache_folder("reference") / "v1.sqlite", _cache_bytes()))
            if keep_all:
                stores.append(OutputStore(stack.enter_context(scratch_folder()) / "spool", None))
            elif not stores and self.opaque is None:
                # Checks share rows, and each should be computed once even with no cache.
                path = stack.enter_context(scratch_folder()) / "spool"
                stores.append(OutputStore(path, _RUN_CACHE_BYTES))
            for store in stores:
                stack.enter_context(closing(store))
            stack.callback(reference.release, None)
            yield CachedReference(reference, stores)


def is_model_file(reference: str | None) -> bool:
    """Say whether a reference is an ONNX file or a file of a torch module, by its name."""
    return (reference or "").lower().endswith(".onnx") or is_torch_file(reference)


def open_judge(spec: Spec, given: Any = None) -> Judge:
    """Return the spec's reference, with its task.

    `given` takes its place: a transformers model, a ModuleSource or an OpaqueReference.
    """
    given = _loaded(spec) if given is None else given
    opaque = _as_opaque(given, spec)
    if opaque is None:
        if spec.state:
            raise spec.mistake("state", "a transformers model has no state. Name a factory.")
        return Judge(open_task(spec, given))
    if spec.state and not (opaque.takes_sequences or isinstance(opaque, NoReference)):
        opaque = StatefulReference(opaque, spec.state)
    if spec.task in (None, "module", SignatureTask.name):
        return Judge(SignatureTask(opaque, spec), opaque)
    if spec.task == BlackBoxDetection.name and not spec.tokenizer:
        return Judge(BlackBoxDetection(opaque, spec), opaque)
    kind = task_class(spec, spec.task)
    if kind.modality != "tensors":
        raise spec.mistake(
            "task",
            f"generated text is scored by a torch model, and {opaque.label} is none. Leave out "
            "--task, and give recorded requests as --data.",
        )
    if not spec.tokenizer:
        raise spec.mistake(
            "task",
            f"{opaque.label} cannot encode examples for '{spec.task}'. Name the model's tokenizer "
            "or image processor with --tokenizer, or leave out --task.",
        )
    return Judge(kind(PreprocessorFiles(spec, _class_count(opaque)), spec), opaque)


def _reference_class(spec: Spec) -> type[Reference]:
    known = registry.registered(ENTRY_POINT_GROUP, REFERENCES)
    if spec.reference_runtime not in known:
        hint = did_you_mean(spec.reference_runtime, known)
        raise spec.mistake(
            "reference_runtime", f"'{spec.reference_runtime}' is not a kind of reference. {hint}"
        )
    return registry.load(known[spec.reference_runtime])


def _cache_bytes() -> int:
    megabytes = os.environ.get(CACHE_SIZE_VARIABLE)
    if megabytes and not (megabytes.isdecimal() and int(megabytes)):
        raise InputError(f"{CACHE_SIZE_VARIABLE} must be a whole number of MiB, such as 2048.")
    return int(megabytes) << 20 if megabytes else DEFAULT_MAX_BYTES


def _loaded(spec: Spec) -> Any:
    """Load any reference but a transformers model, whose weights are read only when needed."""
    if spec.model is None:
        return NoReference()
    if is_program(spec.model):
        return ModuleSource.load(spec)
    if spec.model.lower().endswith(".onnx"):
        return OnnxReference(Path(spec.model), _example_inputs(spec, None))
    return None


def _as_opaque(given: Any, spec: Spec) -> OpaqueReference | None:
    """Return None for a torch model that can be looked into, and run at other precisions."""
    if not isinstance(given, ModuleSource):
        return given if isinstance(given, OpaqueReference) else None
    model = given.module
    is_torch = hasattr(model, "named_modules")
    if is_torch and not (spec.state or hasattr(model, "graph_for") or hasattr(model, "_c")):
        return None
    examples = _example_inputs(spec, given.example_inputs)
    if is_torch:
        opaque = CalledModule(model, given.label, examples, given.code)
        opaque.name_examples()
        return opaque
    if callable(model):
        return CallableReference(model, given.label, examples, given.code)
    if hasattr(model, "predict") or hasattr(model, "transform"):
        return EstimatorReference(model, given.label, examples, given.code)
    raise spec.mistake(
        "reference",
        f"{given.label} returned a {type(model).__name__}. Return a torch module, a scikit-learn "
        "estimator or any callable.",
    )


def _example_inputs(spec: Spec, own: Any) -> Any:
    return read_arrays(spec.example_inputs) if spec.example_inputs else own


def _class_count(opaque: OpaqueReference) -> int | None:
    outputs = opaque.signature.outputs if opaque.signature else ()
    widths = (info.shape[-1] for info in outputs if info.datatype in FLOAT_TYPES and info.shape)
    return next((width for width in widths if width > 0), None)
