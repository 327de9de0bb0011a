"""Turn the reference's logits into a deployment's finished outputs, and those into predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import LENGTH, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.codec import CodecWrapper, EncodedRow, Prediction
from tritonproof.tasks.finishing.entities import GROUPINGS, tags_in
from tritonproof.tasks.finishing.json_answers import parse_items, score_of
from tritonproof.tasks.finishing.readings import READINGS, Finished, Logits
from tritonproof.tensors import Array, Arrays, alternatives_of, as_text

LOGITS = "logits"
# A prediction comes from the first of these that the deployment gives, as a client's would.
_TELLING = ("labels", "class-ids", "flags", *GROUPINGS, "ranked-json", LOGITS, "log-probabilities")


@dataclass
class FinishedCodec(CodecWrapper):
    """Speaks to a classifier that gives probabilities, labels or entities."""

    outputs: Sequence[Port]
    # The settings of the logits, with no values.
    like: Logits

    def adapt(self, runner: Runner) -> Runner:
        inner = self.inner.adapt(runner)

        def run(inputs: Arrays) -> Arrays:
            given = inner.run(inputs)
            texts = [as_text(array) for array in inputs.values() if array.dtype.kind == "U"]
            logits = replace(self.like, values=given[LOGITS], texts=texts)
            finished = {}
            for port in self.outputs:
                values, others = self._finish(port, given, logits)
                shape = (*values.shape, 1)[: len(port.axes)]
                finished[port.name] = values.reshape(shape)
                if others is not None:
                    finished[alternatives_of(port.name)] = others.reshape(shape)
            return finished

        return FunctionRunner(run)

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        order = [*_TELLING, *READINGS]
        port = min(self.outputs, key=lambda each: order.index(each.reading or LOGITS))
        pairs = zip(rows, outputs, strict=True)
        logits = [
            {LOGITS: self._logits_behind(port, np.asarray(o[port.name]), r)} for r, o in pairs
        ]
        return self.inner.predict(example, rows, logits)

    def _finish(self, port: Port, given: Arrays, logits: Logits) -> Finished:
        # Only the codec of raw text knows where the words are.
        if port.reading in GROUPINGS:
            return given[port.name], given[alternatives_of(port.name)]
        width = port.axes[-1] if isinstance(port.axes[-1], int) else 1
        values, others = READINGS[port.reading or LOGITS].make(logits, width)
        return (
            values.astype(float) if port.kind == "float" and values.dtype.kind != "f" else values
        ), others

    def _logits_behind(self, port: Port, values: Array, row: EncodedRow) -> Array:
        """Return logits that would lead to the same prediction as one row of this output."""
        names = list(self.like.names)
        if port.reading in GROUPINGS:
            tags = tags_in(as_text(values).item(), row.detail.whole)
            # The model's own tags may have no prefix, or only one.
            known = [next((t for t in (g, f"I{g[1:]}", g[2:]) if t in names), "O") for g in tags]
            return self._ranking(np.array(known)[:, None])
        if port.reading == "ranked-json":
            return self._logits_in(as_text(values).item())
        values = values.reshape(len(values), -1) if LENGTH in port.axes else values.reshape(-1)
        if port.reading == "labels":
            return self._ranking(as_text(values))
        if port.reading == "class-ids":
            return self._ranking(np.array([*names, ""])[values.clip(-1, len(names)).astype(int)])
        if port.reading == "flags":
            return values.astype(float) - 0.5
        if port.reading == "second-probability":
            values = np.concatenate([1 - values, values], axis=-1)
        if port.reading in ("probabilities", "second-probability") and self.like.kind != "values":
            shares = values.astype(float).clip(1e-30, 1 - 1e-12)
            is_independent = self.like.kind == "independent"
            return np.log(shares) - np.log1p(-shares) if is_independent else np.log(shares)
        return (
            values if values.shape[-1] == len(names) else np.zeros((*values.shape[:-1], len(names)))
        )

    def _logits_in(self, answer: str) -> Array:
        """Return logits that rank the labels in some JSON as its scores, or else its order, do."""
        names = list(self.like.names)
        listed = {}
        for item in sorted(parse_items(answer, names) or (), key=score_of, reverse=True):
            for label in [each.value for each in item if each.value in names][:1]:
                listed[label] = float(score_of(item, 1))
        logits = self._ranking(np.array(list(listed) or [""]))
        if self.like.kind != "exclusive":
            offset = self.like.threshold if self.like.kind == "independent" else 0
            logits[list(map(names.index, listed))] = np.subtract(list(listed.values()), offset)
        return logits

    def _ranking(self, labels: Array) -> Array:
        """Only the first of the labels gets a logit above 0."""
        matches = labels[..., None] == np.array(self.like.names)
        steps = 0.5 - np.arange(labels.shape[-1])[:, None]
        return np.where(matches, steps, -1e4).max(axis=-2)
