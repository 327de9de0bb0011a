"""Ways to run a model, each from named arrays to named arrays."""

from typing import Protocol

from tritonproof.tensors import Arrays


class Runner(Protocol):
    def run(self, inputs: Arrays) -> Arrays:
        """Raises RequestFailed when the model cannot answer."""
