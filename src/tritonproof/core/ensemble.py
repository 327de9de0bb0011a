"""The steps of an ensemble, which can be called one by one to see what passes between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import numpy as np

from tritonproof.core.runner import DeclaredRunner
from tritonproof.errors import RequestFailed
from tritonproof.tensors import Arrays, TensorInfo, parameters_in


@dataclass(frozen=True)
class Step:
    """A model that does some of an ensemble's work. Nested ensembles are taken apart into these."""

    name: str
    model: DeclaredRunner
    is_script: bool
    # From the model's own names to those of the outermost ensemble's tensors.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Trace:
    """The tensors that the steps made of one request."""

    tensors: Arrays
    # The step that answered with an error, if one did. No later step was called.
    failed: Step | None = None
    error: RequestFailed | None = None


class Ensemble:
    """The steps of an ensemble, in an order in which they can run."""

    def __init__(self, steps: Sequence[Step], is_batched: bool) -> None:
        self._is_batched = is_batched
        self.makers = {name: step for step in steps for name in step.outputs.values()}
        needs = {
            number: [steps.index(self.makers[n]) for n in step.inputs.values() if n in self.makers]
            for number, step in enumerate(steps)
        }
        self.steps = [steps[number] for number in TopologicalSorter(needs).static_order()]

    def declaration_of(self, tensor: str) -> TensorInfo:
        """Return one of the ensemble's tensors as the step that makes it declares it."""
        step = self.makers[tensor]
        declared = step.model.signature.outputs
        return next(replace(i, name=tensor) for i in declared if step.outputs.get(i.name) == tensor)

    def trace(self, inputs: Arrays, until: Collection[str] = ()) -> Trace:
        """Run the steps on a request, or only until they have made the tensors in `until`."""
        tensors = dict(inputs)
        for step in self.steps:
            if until and tensors.keys() >= set(until):
                break
            try:
                tensors |= self._call(step, tensors)
            except RequestFailed as error:
                return Trace(tensors, step, error)
        return Trace(tensors)

    def _call(self, step: Step, tensors: Arrays) -> Arrays:
        signature = step.model.signature
        feed = {own: tensors[name] for own, name in step.inputs.items() if name in tensors}
        ranks = {info.name: len(info.shape) for info in signature.inputs}
        # In an ensemble that is not batched, Triton gives a batched step a batch of one.
        lifted = bool(signature.max_batch_size) and not self._is_batched
        lifted = lifted and all(array.ndim < ranks[own] for own, array in feed.items())
        feed = {own: a[np.newaxis] if lifted else a for own, a in feed.items()}
        given = step.model.run(feed | parameters_in(tensors))
        return {
            name: given[own][0] if lifted else given[own]
            for own, name in step.outputs.items()
            if own in given
        }
