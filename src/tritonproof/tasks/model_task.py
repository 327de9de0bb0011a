"""The tasks that have a torch model of their own, which can be loaded and exported."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from tritonproof.core.binding import Binding
from tritonproof.errors import InputError
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.spec.section import AnySection, Section, parse_section
from tritonproof.tasks.base import Example, Task, TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.finishing.unordered import UnorderedCodec
from tritonproof.tasks.recorded import RecordedCodec, is_recorded
from tritonproof.tensors import Arrays


class ModelTask(Task):
    """A task with a torch model."""

    # Whether `load` can choose among attention kernels.
    has_attention_kernels: ClassVar[bool] = False
    # A copy that nobody has used yet, with the arguments that it was loaded with.
    _spare: tuple[tuple[str, str], Any] | None = None

    @abstractmethod
    def __init__(self, checkpoint: Any, spec: Spec) -> None: ...

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Say whether the model's own files imply this task."""
        return False

    @classmethod
    def variant_for(cls, checkpoint: Checkpoint) -> type["ModelTask"]:
        """Return the class that does this task for that kind of model."""
        return cls

    @abstractmethod
    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        """Return a new copy of the torch module, which takes and gives its tensors by name."""

    def load_reference(self, attention: str | None = None) -> Any:
        """Return the same model as its own library runs it, with no code that we export."""
        return self.load(attention)

    def load_ahead(self, attention: str, precision: str) -> None:
        """Load a copy now, and keep it for `take`."""
        self._spare = ((attention, precision), self.load(attention, precision))

    def take(self, attention: str, precision: str) -> Any:
        """Return what `load` does, without loading again if such a copy was loaded ahead."""
        arguments, module = self._spare or (None, None)
        self.drop_spare()
        return module if arguments == (attention, precision) else self.load(attention, precision)

    def drop_spare(self) -> None:
        """Free the copy that was loaded ahead."""
        self._spare = None

    @abstractmethod
    def skeleton(self) -> Any:
        """Return that module's structure, for which no weights need be read."""

    def save(self, folder: Path) -> None:
        """Write the model in the format of transformers, for another Python to load."""
        raise InputError(f"{self.checkpoint.label} is no transformers model. Use torch instead.")


class ExportableTask(ModelTask, TensorTask):
    """A task whose torch model takes and gives tensors."""

    @abstractmethod
    def export_example(self) -> Arrays:
        """Return a small batch for the exporter to trace."""

    def require_exportable(self) -> None:
        """Refuse a model that can be a reference, and cannot be exported."""

    def whole_codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        recorded = is_recorded(examples)
        codec = self.codec(binding, () if recorded else examples)
        if self.classes:
            codec = self.classes.finishing(codec, binding)
        if self.unordered_outputs:
            codec = UnorderedCodec(codec, self.unordered_outputs)
        return RecordedCodec(codec, binding) if recorded else codec


class PretrainedTask(ModelTask):
    """A task whose model transformers loads."""

    has_attention_kernels = True
    # The class that loads it, and the endings of the architectures that imply it.
    auto_class: str
    architecture_suffixes: ClassVar[tuple[str, ...]] = ()

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return any(name.endswith(cls.architecture_suffixes) for name in checkpoint.architectures)

    @property
    def identity(self) -> str | None:
        own = self.checkpoint.identity
        if own is None or self.checkpoint.has_registered_class(self.auto_class):
            return None
        return fingerprint([own, self.auto_class])

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return self.checkpoint.load(self.auto_class, attention, precision)

    def skeleton(self) -> Any:
        return self.checkpoint.skeleton(self.auto_class)

    def save(self, folder: Path) -> None:
        self.checkpoint.save(self.auto_class, folder)

    def _require_no_options(self) -> None:
        self._options(Section)

    def _options(self, section: type[AnySection]) -> AnySection:
        return parse_section(section, self._spec.task_options, self._spec.origin, ("task_options",))
