"""Compare the tensors inside a deployment with what the reference computes on the way."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tritonproof.core.reference import BaseReference
from tritonproof.core.runner import FunctionRunner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.finishing.readings import log_softmax, sigmoid, softmax
from tritonproof.tensors import Array, Arrays, bytes_of, is_text
from tritonproof.validation.diagnosis.steps import Verdicts


@dataclass(frozen=True)
class ModelRun:
    """What the task's own model takes and gives for one request, with no finishing."""

    inputs: Arrays
    outputs: Arrays

    @classmethod
    def of(cls, codec: Codec, reference: BaseReference, request: Arrays) -> "ModelRun":
        """Run the reference through the codec, and keep what passes between the two."""
        runs = []

        def run(inputs: Arrays) -> Arrays:
            runs.append(cls(inputs, reference.run(inputs)))
            return runs[-1].outputs

        codec.adapt(FunctionRunner(run)).run(request)
        return runs[0]


@dataclass(frozen=True)
class ModelValues:
    """Judges a step's inputs by the reference's ids, pixels, hidden states and logits."""

    codec: Codec
    reference: BaseReference
    request: Arrays
    run: ModelRun
    # A tensor is wrong if it is further off than this share of its magnitude.
    threshold: float

    def __call__(self, tensors: Arrays) -> Verdicts:
        found = self.codec.compare_prepared(self.request, tensors)
        for name, array in tensors.items():
            errors = list(self._errors(array)) if array.dtype.kind == "f" else []
            if errors and name not in found:
                found[name] = None if min(errors) <= self.threshold else ""
        return found

    def _errors(self, array: Array) -> Iterator[float]:
        """Yield the distance to each of the reference's tensors that has a like shape."""
        mask = self.run.inputs.get("attention_mask")
        for own in self._known:
            has_tokens = mask is not None and own.shape[:2] == mask.shape and own.ndim == array.ndim
            if has_tokens and (len(own), own.shape[2:]) == (len(array), array.shape[2:]):
                real = np.asarray(mask, bool)
                is_cut = array.shape[1] < own.shape[1]
                yield np.inf if is_cut else _error(array[:, : own.shape[1]][real], own[real])
            elif own.shape == array.shape:
                # A later step may still normalise a pooled vector.
                unit = array / np.linalg.norm(array, axis=-1, keepdims=True).clip(1e-30)
                yield min(_error(array, own), _error(unit, own))

    @cached_property
    def _known(self) -> Sequence[Array]:
        outputs = [a for a in map(np.asarray, self.run.outputs.values()) if a.dtype.kind == "f"]
        known = [form(a) for a in outputs for form in (np.asarray, softmax, log_softmax, sigmoid)]
        if modules := self.reference.inspect_modules():
            with suppress(RequestFailed):
                known += modules.outputs(self.run.inputs, "fp32").values()
                known += modules.inputs(self.run.inputs)
        return known


@dataclass(frozen=True)
class OtherEnsembleValues:
    """Judges a step's inputs by the tensors of the same names in another ensemble."""

    theirs: Arrays
    threshold: float

    def __call__(self, tensors: Arrays) -> Verdicts:
        shared = (name for name in tensors if name in self.theirs)
        return {n: None if self._is_same(tensors[n], self.theirs[n]) else "" for n in shared}

    def _is_same(self, got: Array, want: Array) -> bool:
        if got.shape != want.shape or is_text(got) != is_text(want):
            return False
        if is_text(got):
            return bytes_of(got) == bytes_of(want)
        return _error(got, want) <= (self.threshold if want.dtype.kind == "f" else 0)


def _error(got: Array, want: Array) -> float:
    with np.errstate(invalid="ignore"):
        gaps = np.where(got == want, 0, np.abs(got.astype(float) - want))
    scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
    return float(np.nan_to_num(gaps, nan=np.inf).max(initial=0) / max(scale, 1e-30))
