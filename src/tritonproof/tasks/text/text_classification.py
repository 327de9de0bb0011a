"""Classify a text or a pair of texts, or give a pair one score as a reranker does."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.labels import Labels, Ranking
from tritonproof.tasks.text.text_task import LABEL, Text, TextTask
from tritonproof.tensors import Arrays

LOGITS = "logits"
# Each score's place is checked against about this many others.
_RIVALS = 200
_RELEVANCE = ["not relevant, false, no, negative", "relevant, true, yes, positive"]


class TextClassification(TextTask):
    """This is the task of a sequence classifier. A model with one label counts as a reranker."""

    name = "text-classification"
    auto_class = "AutoModelForSequenceClassification"
    architecture_suffixes = ("ForSequenceClassification",)

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        config = checkpoint.config
        self._reranker = config.num_labels == 1
        self._several = config.problem_type == "multi_label_classification" and not self._reranker
        self._labels = Labels(_RELEVANCE) if self._reranker else Labels.of(config)
        self.outputs = (Port(LOGITS, "float", axes=(BATCH, config.num_labels)),)
        names = ["score"] if self._reranker else self._labels.names
        self.classes = ClassOutputs(
            names, spec.readings, spec.mistake, independent=self._reranker or self._several
        )
        self._takes_pairs = self._reranker or self._labels.knows("entailment")

    def sample_examples(self) -> Sequence[Text]:
        if self._takes_pairs:
            return self._sample("pairs", labelled=self._reranker)
        sentiment = self._labels.knows("positive") and self._labels.knows("negative")
        return self._sample("sentences", labelled=sentiment)

    def predict(self, outputs: Arrays) -> Ranking:
        if not self._reranker:
            return self._labels.ranking(outputs[LOGITS], self._several)
        score = float(outputs[LOGITS][0])
        ranking = self._labels.ranking(np.array([0, score]))
        return replace(ranking, text=ranking.text.partition(",")[0], top_score=score)

    def measure(self, label: frozenset[int], prediction: Ranking) -> dict[str, float]:
        return {"accuracy": float(label == prediction.chosen)}

    def agreement(
        self, examples: Sequence[Text], ours: Sequence[Ranking], theirs: Sequence[Ranking]
    ) -> dict[str, list[float]]:
        measures = super().agreement(examples, ours, theirs)
        if not self._reranker:
            return measures
        by_query = defaultdict(list)
        for index, example in enumerate(examples):
            by_query[example.cluster].append(index)
        same_best = [
            float(
                len({max(group, key=lambda i: side[i].top_score) for side in (ours, theirs)}) == 1
            )
            for group in by_query.values()
            if len(group) > 1
        ]
        ranked = {"best_passage_agreement": same_best} if same_best else {}
        one, other = (np.array([each.top_score for each in side]) for side in (ours, theirs))
        some = slice(None, None, len(one) // _RIVALS + 1)
        order = [
            same * float(np.mean(np.sign(a - one[some]) == np.sign(b - other[some])))
            for same, a, b in zip(measures["agreement"], one, other, strict=True)
        ]
        return {"order_agreement": order} | measures | ranked

    def _label(self, record: Record) -> Any:
        value = record.value(*LABEL)
        if value is None:
            return None
        if self._several and isinstance(value, str) and not self._labels.knows(value):
            value = re.split(r"[,;|]", value)
        values = value if isinstance(value, list) else [value]
        if self._several and len(values) == len(self._labels.names) > 2:
            flags = all(item in (0, 1) for item in values)
            values = np.flatnonzero(values).tolist() if flags else values
        numbers = {self._labels.number(item, record, record.find(*LABEL) or "") for item in values}
        return None if None in numbers else frozenset(numbers)
