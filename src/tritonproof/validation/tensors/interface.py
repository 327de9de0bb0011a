"""How a task speaks to a model with one signature."""

from dataclasses import dataclass, replace

from tritonproof.core.binding import Binding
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
        binding = task.bind(signature, run.name_map, run.examples)
        binding = replace(binding, precision=run.standard.precision(binding.implied_precision))
        return cls(task, binding, task.whole_codec(binding, run.examples))
