"""What transformers' pipelines make of a model's outputs, for one example at a time.

The reference runs the model itself, so that it can cache it and change its precision. So only the
step after the model is taken from a pipeline, which needs no weights.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tritonproof.tensors import Array


def _pipeline(kind: str, config: Any = None, tokenizer: Any = None) -> Any:
    import transformers

    pipeline = object.__new__(getattr(transformers, kind))
    pipeline.model = SimpleNamespace(config=config)
    pipeline.tokenizer = tokenizer
    return pipeline


def class_scores(kind: str, config: Any, logits: Array) -> Array:
    """Return the score that a classifying pipeline gives each class, for each row of logits."""
    import torch
    from transformers.modeling_outputs import SequenceClassifierOutput

    count = logits.shape[-1]
    # Classes go by their numbers, since two may have one name.
    numbered = SimpleNamespace(
        problem_type=config.problem_type, num_labels=count, id2label=range(count)
    )
    pipeline = _pipeline(kind, numbered)
    options = {"top_k": count} | ({"_legacy": False} if kind.startswith("Text") else {})
    scores = np.empty(logits.shape, np.float32)
    for row, values in zip(scores, logits, strict=True):
        output = SequenceClassifierOutput(logits=torch.tensor(values).float()[None])
        with np.errstate(over="ignore", invalid="ignore"):
            for item in pipeline.postprocess(output, **options):
                row[item["label"]] = item["score"]
    return scores


def filled_mask(tokenizer: Any, ids: Array, logits: Array) -> dict[str, Any]:
    """Return the pipeline's best answer for a text's first mask."""
    import torch

    outputs = {"input_ids": torch.tensor(ids)[None], "logits": torch.tensor(logits)[None]}
    [first, *_] = _pipeline("FillMaskPipeline", None, tokenizer).postprocess(outputs, top_k=1)
    return dict(first[0] if isinstance(first, list) else first)


@dataclass(frozen=True)
class Tagger:
    """The pipeline for tagging, with one of its ways to aggregate tokens."""

    config: Any
    tokenizer: Any
    strategy: str

    def entities(self, text: str, windows: Sequence[tuple[Any, Array]]) -> list[dict[str, Any]]:
        """Return a text's entities, from the encoding and the logits of each of its windows."""
        import torch

        outputs = [
            {
                "sentence": text,
                "logits": torch.tensor(logits)[None],
                "input_ids": [encoding.ids],
                "offset_mapping": [encoding.offsets],
                "special_tokens_mask": torch.tensor([encoding.special_tokens_mask]),
            }
            for encoding, logits in windows
        ]
        # It warns of every tokenizer that does not mark the pieces of words.
        with warnings.catch_warnings(action="ignore"):
            return list(self._pipeline().postprocess(outputs, self._strategy()))

    def words(self, text: str, encoding: Any) -> list[list[int]]:
        """Return the tokens of each thing that gets a tag of its own."""
        with warnings.catch_warnings(action="ignore"):
            tokens = self._pipeline().gather_pre_entities(
                text,
                encoding.ids,
                encoding.ids,
                encoding.offsets,
                encoding.special_tokens_mask,
                self._strategy(),
            )
        words: list[list[int]] = []
        for token in tokens:
            if words and token["is_subword"] and self.strategy not in ("simple", "none"):
                words[-1].append(token["index"])
            else:
                words.append([token["index"]])
        return words

    def _pipeline(self) -> Any:
        return _pipeline("TokenClassificationPipeline", self.config, self.tokenizer)

    def _strategy(self) -> Any:
        from transformers.pipelines.token_classification import AggregationStrategy

        return AggregationStrategy(self.strategy)
