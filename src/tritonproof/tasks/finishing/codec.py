"""Turn the reference's logits into a deployment's finished outputs, and those into predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import LENGTH, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.codec import CodecWrapper, EncodedRow, Prediction
from tritonproof.tasks.finishing.entities import GROUPINGS, finish_entities, tags_in
from tritonproof.tasks.finishing.items import parse_items
from tritonproof.tasks.finishing.readings import READINGS, Finished, Logits
from tritonproof.tensors import Array, Arrays, alternatives_of, as_text

LOGITS = "logits"
# A prediction comes from the first of these that the deployment gives, as a client's would.
_TELLING = ("labels", "class-ids", *GROUPINGS, "ranked-json", LOGITS, "log-probabilities")


@dataclass
class FinishedCodec(CodecWrapper):
    """Speaks to a classifier that gives probabilities, labels or entities."""

    outputs: Sequence[Port]
    # The settings of the logits, with no values.
    like: Logits

    def adapt(self, runner: Runner) -> Runner:
        inner = self.inner.adapt(runner)

        def run(inputs: Arrays) -> Arrays:
            logits = replace(self.like, values=inner.run(inputs)[LOGITS])
            finished = {}
            for port in self.outputs:
                values, others = self._finish(port, inputs, logits)
                shape = values.shape[: len(port.axes)]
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

    def _finish(self, port: Port, inputs: Arrays, logits: Logits) -> Finished:
        if port.reading in GROUPINGS:
            texts = self.inner.tokenised(inputs)  # type: ignore[attr-defined]
            return finish_entities(GROUPINGS[port.reading], texts, logits)
        width = port.axes[-1] if isinstance(port.axes[-1], int) else 1
        return READINGS[port.reading or LOGITS].make(logits, width)

    def _logits_behind(self, port: Port, values: Array, row: EncodedRow) -> Array:
        """Return logits that would lead to the same prediction as one row of this output."""
        names = list(self.like.names)
        if port.reading in GROUPINGS:
            tags = tags_in(as_text(values).item(), row.detail)
            # The model's own tags may have no prefix, or only one.
            known = [next((t for t in (g, f"I{g[1:]}", g[2:]) if t in names), "O") for g in tags]
            return self._ranking(np.array(known)[:, None])
        if port.reading == "ranked-json":
            items = parse_items(as_text(values).item()) or ()
            given = [str(v) for item in items for _, v in item if v in names]
            return self._ranking(np.array(given or [""]))
        values = values.reshape(len(values), -1) if LENGTH in port.axes else values.reshape(-1)
        if port.reading == "labels":
            return self._ranking(as_text(values))
        if port.reading == "class-ids":
            return self._ranking(np.array([*names, ""])[values.clip(-1, len(names)).astype(int)])
        if port.reading == "second-probability":
            values = np.concatenate([1 - values, values], axis=-1)
        if port.reading in ("probabilities", "second-probability"):
            shares = values.astype(float).clip(1e-30, 1 - 1e-12)
            return np.log(shares) - np.log1p(-shares) if self.like.independent else np.log(shares)
        return (
            values if values.shape[-1] == len(names) else np.zeros((*values.shape[:-1], len(names)))
        )

    def _ranking(self, labels: Array) -> Array:
        """Only the first of the labels gets a logit above 0."""
        matches = labels[..., None] == np.array(self.like.names)
        steps = 0.5 - np.arange(labels.shape[-1])[:, None]
        return np.where(matches, steps, -1e4).max(axis=-2)
