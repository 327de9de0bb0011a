"""Call the steps of an ensemble one by one, to see the tensors that pass between them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import numpy as np

from tritonproof.errors import InputError, RequestFailed
from tritonproof.tensors import Arrays, TensorInfo
from tritonproof.triton.model import TritonModel, ensemble_steps, step_model


@dataclass(frozen=True)
class Step:
    """A model that does some of an ensemble's work. Nested ensembles are taken apart into these."""

    model: TritonModel
    # From the model's own names to those of the outermost ensemble's tensors.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def described_outputs(self) -> Iterator[tuple[str, TensorInfo]]:
        """Yield the ensemble's name for each output, and how the model declares it."""
        infos = self.model.signature.outputs
        return ((self.outputs[info.name], info) for info in infos if info.name in self.outputs)


@dataclass(frozen=True)
class Trace:
    """The tensors that the steps made of one request."""

    tensors: Arrays
    # The step that answered with an error, if one did. No later step was called.
    failed: Step | None = None
    error: RequestFailed | None = None


class Ensemble:
    """The steps of an ensemble, in an order in which they can run."""

    def __init__(self, model: TritonModel) -> None:
        """Raises InputError if the server does not show the steps."""
        self._batched = bool(model.signature.max_batch_size)
        steps = list(_leaves(model, {}, ""))
        self.makers = {name: step for step in steps for name in step.outputs.values()}
        needs = {
            number: [steps.index(self.makers[n]) for n in step.inputs.values() if n in self.makers]
            for number, step in enumerate(steps)
        }
        self.steps = [steps[number] for number in TopologicalSorter(needs).static_order()]

    @classmethod
    def of(cls, model: TritonModel) -> "Ensemble | None":
        """Return the model's steps, if it has some that can be called one by one."""
        if isinstance(model, TappedModel):
            return model.ensemble
        if type(model) is not TritonModel or not ensemble_steps(model.config):
            return None
        try:
            return cls(model)
        except InputError:
            # A gateway may show the ensemble and hide its steps.
            return None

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
        lifted = bool(signature.max_batch_size) and not self._batched
        lifted = lifted and all(array.ndim < ranks[own] for own, array in feed.items())
        given = step.model.run({own: a[np.newaxis] if lifted else a for own, a in feed.items()})
        return {
            name: given[own][0] if lifted else given[own]
            for own, name in step.outputs.items()
            if own in given
        }


def _leaves(model: TritonModel, outer: Mapping[str, str], prefix: str) -> Iterator[Step]:
    """`outer` renames this ensemble's own inputs and outputs, and `prefix` its other tensors."""
    for number, entry in enumerate(ensemble_steps(model.config), 1):
        name, version = step_model(entry)
        member = TritonModel(model.client, name, int(version) if version else None)
        inputs, outputs = (
            {own: outer.get(tensor, prefix + tensor) for own, tensor in entry.get(side, {}).items()}
            for side in ("input_map", "output_map")
        )
        if ensemble_steps(member.config):
            yield from _leaves(member, inputs | outputs, f"{prefix}{name}.{number}/")
        else:
            yield Step(member, inputs, outputs)


class TappedModel(TritonModel):
    """An ensemble that also gives some tensors from between its steps, by calling those."""

    def __init__(self, model: TritonModel, ensemble: Ensemble, taps: Sequence[str]) -> None:
        vars(self).update(vars(model))
        self.ensemble = ensemble
        self.taps = tuple(taps)
        inner = (replace(dict(ensemble.makers[n].described_outputs())[n], name=n) for n in taps)
        outputs = (*model.signature.outputs, *inner)
        self.signature = replace(model.signature, outputs=outputs)

    def run(self, inputs: Arrays) -> Arrays:
        return self._with_tap(inputs, super().run(inputs))

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        result = super().submit(inputs)
        return lambda: self._with_tap(inputs, result())

    def _with_tap(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        trace = self.ensemble.trace(inputs, until=self.taps)
        if trace.error:
            raise trace.error
        return outputs | {name: array for name, array in trace.tensors.items() if name in self.taps}
