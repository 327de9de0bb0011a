"""Run a file in process, through the same code as the embedded server's backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tritonproof.backends import libraries
from tritonproof.backends.refusal import Refusal, Unsupported
from tritonproof.errors import EnvironmentProblem, LoadRefused, RequestFailed, first_line
from tritonproof.tensors import Arrays, Signature


@contextmanager
def loading_with(library: str) -> Iterator[None]:
    """Provide a runtime for the `with` block, and turn any failure to load into LoadRefused."""
    try:
        libraries.imported(library)
        yield
    except (Refusal, Unsupported, EnvironmentProblem) as error:
        raise LoadRefused(first_line(error)) from error


@dataclass(frozen=True)
class BackendRunner:
    """A backend's model, as a runner that declares its tensors."""

    answer: Callable[[Arrays], Arrays]
    signature: Signature

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self.answer(inputs)
        except ValueError as error:
            raise RequestFailed(str(error)) from error
