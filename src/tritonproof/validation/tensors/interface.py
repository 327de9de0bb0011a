"""How a task speaks to a model with one signature."""

from dataclasses import dataclass, replace

from tritonproof.core.binding import Binding
from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Signature
from tritonproof.validation.run import Run


@dataclass(frozen=True)
class Interface:
    """The model's tensor for each of the task's, and the codec that suits them."""

    task: TensorTask
    binding: Binding
    codec: Codec

    @classmethod
    def of(cls, run: Run, signature: Signature) -> "Interface":
        """Match the run's task to a signature. Raises SignatureMismatch or InputError."""
        task = run.task
        assert isinstance(task, TensorTask)
        binding = task.bind(without_ignored(signature, run), run.name_map, run.examples)
        precision = run.standard.precision(binding.implied_precision)
        binding = replace(binding, precision=precision, ignored=run.standard.ignored)
        return cls(task, binding, task.whole_codec(binding, run.examples))


def without_ignored(signature: Signature, run: Run) -> Signature:
    """Return the signature without the outputs that need not be compared."""
    classes = getattr(run.task, "classes", None)
    # A classifier's readings must find every output that they name.
    ignored = run.standard.ignored - set(classes.pinned if classes else ())
    kept = tuple(
        info for info in signature.outputs if info.name.removesuffix(SHAPES_SUFFIX) not in ignored
    )
    if signature.outputs and not kept:
        raise run.standard.mistake("ignore", "it names every output, so nothing is left. Keep one.")
    return replace(signature, outputs=kept)
