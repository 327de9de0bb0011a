"""All that a validation is given, besides the deployment. Nothing in it changes during the run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tritonproof.core.artifact import ModelFiles
from tritonproof.core.binding import Binding
from tritonproof.core.constants import Constant
from tritonproof.core.deployment import WithCodec
from tritonproof.core.reference import ModelReference, RecordedAnswer
from tritonproof.core.reference_cache import CachedReference
from tritonproof.core.standard import Standard
from tritonproof.tasks.base import Example, Task


@dataclass(frozen=True)
class Run:
    """A model's name on the server, with what it is judged by."""

    name: str
    task: Task
    examples: Sequence[Example]
    standard: Standard
    reference: CachedReference
    # Gives the outputs that were recorded with the examples, if they came with any.
    recorded_answers: Callable[[Binding], Iterable[RecordedAnswer]] | None
    # The names of the parameters in recorded requests.
    recorded_parameters: frozenset[str]
    # None for a server whose repository is not at hand.
    files: ModelFiles | None
    # Between the task's names for tensors and the deployment's.
    name_map: Mapping[str, str]
    # Whether the reference is left unused, so that only a golden file judges the answers.
    golden_only: bool = False
    # Whether the reference does its work before the server starts.
    reference_first: bool = False
    # Whether an ensemble's steps may be called too, to see the scores behind its labels.
    looks_inside: bool = True
    # How many sequences may be open at once, if the user has said.
    most_sequences: int | None = None
    # Whether the requests are made up from the signature, for want of data.
    has_made_up_examples: bool = False
    # Puts the user's codec around a connection.
    with_codec: WithCodec | None = None
    # The one of the task's ways to send an input that a golden file was recorded with.
    input_form: str | None = None
    # What the verdict's own line must add.
    caveat: str | None = None

    @cached_property
    def constants(self) -> list[Constant]:
        """The numbers and strings in the deployment's files and in the reference's source."""
        return [*(self.files.constants() if self.files else ()), *self.reference.source.constants()]

    @property
    def model_reference(self) -> ModelReference | None:
        """The reference, if it is the task's own model."""
        source = self.reference.source
        return source if isinstance(source, ModelReference) else None
