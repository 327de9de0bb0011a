"""Run a model that takes one step and its state, over whole sequences."""

from collections.abc import Mapping
from dataclasses import dataclass

from tritonproof.runners import Runner
from tritonproof.tensors import Arrays
from tritonproof.triton.sequence_arrays import split_sequences, stack_sequences


@dataclass(frozen=True)
class Unrolled:
    """Feeds each step's state outputs to the next step. Each sequence runs alone."""

    step: Runner
    # For each input that is state, the output that it gets next.
    state: Mapping[str, str]
    # The state at the start of a sequence, as a batch of one.
    initial: Arrays

    def run(self, inputs: Arrays) -> Arrays:
        return stack_sequences([self._played(steps) for steps in split_sequences(inputs)])

    def _played(self, steps: list[Arrays]) -> list[Arrays]:
        state = self.initial
        answers = []
        for step in steps:
            outputs = self.step.run({name: array[None] for name, array in step.items()} | state)
            state = {name: outputs[output] for name, output in self.state.items()}
            answers.append({name: array[0, ...] for name, array in outputs.items()})
        return answers
