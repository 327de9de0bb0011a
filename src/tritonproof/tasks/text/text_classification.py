"""Classify a text or a pair of texts, or give a pair one score as a reranker does."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.core.results import Unaccounted
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.skeleton import reads_last_token
from tritonproof.spec import Spec
from tritonproof.tasks.classifying import ClassOptions, class_outputs, is_regression
from tritonproof.tasks.labels import Labels, Ranking
from tritonproof.tasks.recorded import Outputs, closeness
from tritonproof.tasks.text.text_task import LABEL, Text, TextOptions, TextTask
from tritonproof.tasks.text.tokens import TYPES
from tritonproof.tensors import Arrays

LOGITS = "logits"
# Each score's place is checked against about this many others.
_RIVALS = 200
# A model with one of these classes compares two texts.
_OF_PAIRS = ("equivalent", "duplicate", "paraphrase")
_RELEVANCE = ["not relevant, false, no, negative", "relevant, true, yes, positive"]


class TextClassOptions(TextOptions, ClassOptions):
    """The `task_options` of a classifier of texts."""


class TextClassification(TextTask):
    """This is the task of a sequence classifier. A model with one label counts as a reranker."""

    name = "text-classification"
    auto_class = "AutoModelForSequenceClassification"
    architecture_suffixes = ("ForSequenceClassification",)
    _options_class = TextClassOptions
    _settings: TextClassOptions

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        config = checkpoint.config
        self._reranker = config.num_labels == 1 and not is_regression(checkpoint)
        self._several = config.problem_type == "multi_label_classification" and not self._reranker
        self.labels = Labels(_RELEVANCE) if self._reranker else Labels.of(config)
        self.outputs = (Port(LOGITS, "float", axes=(BATCH, config.num_labels)),)
        names = ["score"] if self._reranker else self.labels.names
        pipeline = "TextClassificationPipeline"
        self.classes = class_outputs(pipeline, names, checkpoint, spec, self._settings)
        self.purpose = "ranking" if self._reranker else "other"
        self.takes_pairs = self._reranker or self.labels.knows("entailment")

    def sample_examples(self) -> Sequence[Text]:
        if self.takes_pairs or any(map(self.labels.knows, _OF_PAIRS)):
            return self._sample("pairs", labelled=self._reranker)
        sentiment = self.labels.knows("positive") and self.labels.knows("negative")
        return self._sample("sentences", labelled=sentiment)

    def unaccounted(
        self, binding: Binding, examples: Sequence[Any], answered_ways: Sequence[str]
    ) -> Sequence[Unaccounted]:
        has_pairs = any(getattr(example, "pair", None) for example in examples)
        if TYPES not in binding.capacity.absent or has_pairs:
            return ()
        why = "the deployment lacks this input, which pairs need, and the data has no pair"
        return [Unaccounted(TYPES, why)]

    def require_exportable(self) -> None:
        if reads_last_token(self.skeleton()) and self.checkpoint.config.pad_token_id is None:
            raise InputError(
                f"{self.checkpoint.label} has no 'pad_token_id', so it cannot find a text's last "
                "token in a batch. Give one under 'config_overrides' in a spec."
            )

    def predict(self, outputs: Arrays) -> Ranking | Outputs:
        if is_regression(self.checkpoint):
            return Outputs.of(outputs)
        if not self._reranker:
            return self.labels.ranking(outputs[LOGITS], self._several)
        score = float(outputs[LOGITS][0])
        ranking = self.labels.ranking(np.array([0, score]))
        return replace(ranking, text=ranking.text.partition(",")[0], top_score=score)

    def measure(self, label: frozenset[int], prediction: Ranking) -> dict[str, float]:
        return {"accuracy": float(label == prediction.chosen)}

    def agreement(
        self, examples: Sequence[Text], ours: Sequence[Any], theirs: Sequence[Any]
    ) -> dict[str, list[float]]:
        if is_regression(self.checkpoint):
            return closeness(ours, theirs)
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
        if value is None or is_regression(self.checkpoint):
            return None
        if self._several and isinstance(value, str) and not self.labels.knows(value):
            value = re.split(r"[,;|]", value)
        values = value if isinstance(value, list) else [value]
        if self._several and len(values) == len(self.labels.names) > 2:
            flags = all(item in (0, 1) for item in values)
            values = np.flatnonzero(values).tolist() if flags else values
        numbers = {self.labels.number(item, record, record.find(*LABEL) or "") for item in values}
        return None if None in numbers else frozenset(numbers)
