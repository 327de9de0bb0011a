"""What a served model must equal. A new kind of reference is one module and one line here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tritonproof import registry
from tritonproof.errors import InputError, did_you_mean
from tritonproof.files import cache_folder, scratch_folder
from tritonproof.references.base import Reference
from tritonproof.references.black_box import BlackBoxReference
from tritonproof.references.cache import DEFAULT_MAX_BYTES, CachedReference, OutputStore
from tritonproof.spec import Spec
from tritonproof.tasks.base import Task

# By the spec's `reference_runtime`.
REFERENCES = {
    "torch": "tritonproof.references.torch_model:TorchReference",
    "poptorch": "tritonproof.references.poptorch:PoptorchReference",
}
ENTRY_POINT_GROUP = "tritonproof.references"
CACHE_SIZE_VARIABLE = "TRITONPROOF_CACHE_MB"


def reference_class(task: Task, spec: Spec) -> type[Reference]:
    """Return the kind of reference that runs the task's model, or its black box."""
    if task.black_box:
        return BlackBoxReference
    known = registry.registered(ENTRY_POINT_GROUP, REFERENCES)
    if spec.reference_runtime not in known:
        hint = did_you_mean(spec.reference_runtime, known)
        raise spec.mistake(
            "reference_runtime", f"'{spec.reference_runtime}' is not a kind of reference. {hint}"
        )
    return registry.load(known[spec.reference_runtime])


@contextmanager
def open_reference(
    task: Task, spec: Spec, files: Path | None = None, asked_again: bool = False
) -> Iterator[CachedReference]:
    """Open the spec's reference behind its caches, and release it afterwards.

    `files` is the folder of the version under test, if that is at hand. If the reference will be
    `asked_again`, as for several replicas, all of its outputs are kept until the end.
    """
    reference = reference_class(task, spec)(task, spec, files)
    with ExitStack() as stack:
        stores = []
        if spec.cache and not spec.golden_only and reference.cache_key:
            stores.append(OutputStore(cache_folder("reference") / "v1.sqlite", _cache_bytes()))
        if spec.runs_reference_first or asked_again:
            # Unbounded, since an output that was dropped would bring the reference back.
            stores.append(OutputStore(stack.enter_context(scratch_folder()) / "spool", None))
        for store in stores:
            stack.enter_context(closing(store))
        stack.callback(reference.release)
        yield CachedReference(reference, stores)


def _cache_bytes() -> int:
    megabytes = os.environ.get(CACHE_SIZE_VARIABLE)
    if megabytes and not (megabytes.isdecimal() and int(megabytes)):
        raise InputError(f"{CACHE_SIZE_VARIABLE} must be a whole number of MiB, such as 2048.")
    return int(megabytes) << 20 if megabytes else DEFAULT_MAX_BYTES
