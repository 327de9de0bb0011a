"""Decide whether a mutant is wrong, by running its ensemble with NumPy and ONNX Runtime alone."""

import json
import sys
import warnings
from contextlib import suppress
from types import ModuleType

import numpy as np
import onnxruntime

from tests.support.ensembles.repository import SCRIPTS

# As a share of an output's largest value. It is far above any honest rounding.
_TOLERANCE = 2e-3
_TRIAL_REQUESTS = 40


class GroundTruth:
    """Holds what passes between an honest ensemble's steps, for each request of a sample."""

    def __init__(self, ensemble, repository, sample):
        sys.modules.setdefault("triton_python_backend_utils", ModuleType("unused"))
        sys.path.append(str(SCRIPTS))
        self._ensemble = ensemble
        self._repository = repository
        self._steps = [self._loaded(step) for step in ensemble.steps]
        names = [wire.name for wire in ensemble.inputs]
        self._traces = [
            self._run(dict(zip(names, request, strict=True)), 0, self._steps[0])
            for request in sample
        ]

    def wrong_requests(self, number, source):
        """Yield for each request whether it is answered wrongly, with that step's script changed.

        Nothing is yielded for a script that does not load or answers nothing, which anyone sees.
        """
        try:
            step = self._loaded(self._ensemble.steps[number], source)
        except Exception:
            return
        trials = (self._outcome(each, number, step) for each in self._traces[:_TRIAL_REQUESTS])
        if any(outcome != "error" for outcome in trials):
            step = self._loaded(self._ensemble.steps[number], source)
            yield from (self._outcome(each, number, step) != "right" for each in self._traces)

    def _outcome(self, trace, number, step):
        try:
            with warnings.catch_warnings(action="ignore"):
                tensors = self._run(dict(trace), number, step, trace)
        except Exception:
            return "error"
        names = [wire.name for wire in self._ensemble.outputs]
        return "right" if all(_agree(tensors[name], trace[name]) for name in names) else "wrong"

    def _run(self, tensors, start, first, honest=None):
        members = self._ensemble.steps[start:]
        for member, step in zip(members, [first, *self._steps[start + 1 :]], strict=True):
            given = step(**{wire.name: tensors[wire.exposed.name] for wire in member.inputs})
            made = {wire.exposed.name: np.array(given[wire.name]) for wire in member.outputs}
            tensors |= made
            is_same = honest and all(_is_same(made[name], honest[name]) for name in made)
            if is_same and step is first:
                break
        return tensors

    def _loaded(self, member, source=None):
        folder = self._repository / member.name
        if not member.script:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            options.log_severity_level = 4
            session = onnxruntime.InferenceSession(folder / "1/model.onnx", options)
            names = [each.name for each in session.get_outputs()]
            return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))
        namespace = {}
        exec(source or (folder / "1/model.py").read_text(), namespace)
        model = namespace["TritonPythonModel"]()
        arguments = {"model_repository": folder, "model_version": "1"}
        model.initialize(arguments | {"model_config": '{"output": []}'})
        return model.answer


def _is_same(one, other):
    return one.dtype == other.dtype and np.array_equal(one, other)


def _agree(got, want):
    if got.shape != want.shape:
        return False
    if want.dtype.kind == "f":
        return np.allclose(got, want, 0, _TOLERANCE * np.abs(want).max(initial=1))
    return all(a == b or _same_json(a, b) for a, b in zip(got.flat, want.flat, strict=True))


def _same_json(got, want):
    """Keys may be renamed and scores rounded, and the answer is still right."""
    with suppress(ValueError, TypeError, AttributeError):
        sides = ([v for item in json.loads(side) for v in item.values()] for side in (got, want))
        pairs = zip(*sides, strict=True)
        return all(abs(a - b) <= _TOLERANCE if isinstance(b, float) else a == b for a, b in pairs)
    return False
