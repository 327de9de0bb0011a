"""Name the recorded request that a reference refuses, since that is a mistake in the data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tritonproof.errors import RequestFailed
from tritonproof.tasks.base import Example
from tritonproof.tasks.recorded import is_recorded
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.tasks.signature.task import refusal
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.data import batches_of


@contextmanager
def naming_refused(examples: Sequence[Example], comparator: TensorComparator) -> Iterator[None]:
    """Turn the block's ReferenceFailed into an InputError, if one of the requests is the cause."""
    try:
        yield
    except ReferenceFailed:
        are_requests = is_recorded(examples) or isinstance(examples[0], MadeUpRequest)
        for example in examples if are_requests else ():
            try:
                for batch in batches_of(comparator.codec, [example]):
                    comparator.baseline.run(batch.inputs)
            except RequestFailed as error:
                raise refusal(example, error) from error
        raise
