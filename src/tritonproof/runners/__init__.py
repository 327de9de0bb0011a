"""Ways to run a model, each from named arrays to named arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tritonproof.tensors import Arrays


class Runner(Protocol):
    """Anything that can run a model on a batch."""

    def run(self, inputs: Arrays) -> Arrays:
        """Return the outputs by name, or raise RequestFailed if the model cannot answer."""


@dataclass(frozen=True)
class FunctionRunner:
    """A plain function in the place of a runner."""

    function: Callable[[Arrays], Arrays]

    def run(self, inputs: Arrays) -> Arrays:
        return self.function(inputs)
