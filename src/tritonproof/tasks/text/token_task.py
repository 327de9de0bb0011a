"""What all tasks share whose deployments take token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.codec import BatchTraits, Codec, EncodedRow, InputSpace, Prediction, Random
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.edits.tokens import TokenEditor
from tritonproof.tasks.model_task import ExportableTask, PretrainedTask
from tritonproof.tasks.text import tokens
from tritonproof.tasks.text.plain_tokenizer import tokenizer_of
from tritonproof.tasks.text.token_probes import TokenSpace
from tritonproof.tensors import Array, Arrays, row_count


class TokenTask(PretrainedTask, ExportableTask):
    """The base of every task whose model reads token ids."""

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        skeleton = checkpoint.skeleton(self.auto_class)
        self.tokenizer = tokenizer_of(checkpoint)
        self.layout = tokens.TokenLayout.of(skeleton, self.tokenizer)
        self.inputs = self.layout.ports

    def export_example(self) -> Arrays:
        return self.layout.export_example()

    def _require_room(self, max_length: int | None) -> None:
        if (max_length or 0) > self.layout.max_length:
            raise self._spec.mistake(
                "task_options.max_length",
                f"the model takes at most {self.layout.max_length} tokens. Lower max_length.",
            )


@dataclass
class TokenCodec(Codec):
    """Speaks to a deployment in padded batches of token ids."""

    layout: tokens.TokenLayout
    # From an example to the arrays of each of its rows, and what `predict` needs of that row.
    encode_one: Callable[[Any], list[tuple[Arrays, object]]]
    predict_one: Callable[[Any, Sequence[EncodedRow], Sequence[Arrays]], Prediction]
    # Whether outputs have a value for each token, or are pooled over the row.
    per_token: bool

    def __post_init__(self) -> None:
        self.capacity = self.layout.capacity
        self.can_pad = self.layout.can_pad

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        return [
            EncodedRow(index, len(arrays[tokens.IDS]), arrays, detail, part)
            for index, example in enumerate(examples)
            for part, (arrays, detail) in enumerate(self.encode_one(example))
        ]

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        return self.layout.collate([row.arrays for row in rows])

    def significant(self, inputs: Arrays) -> Array:
        return tokens.significant(inputs) if self.per_token else np.ones(row_count(inputs), bool)

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(example, rows, outputs)

    def space(self, random: Random) -> InputSpace:
        return TokenSpace(self.layout, random)

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        return [TokenEditor(self.layout, TokenSpace(self.layout, random))]

    def traits(self, inputs: Arrays) -> BatchTraits:
        return tokens.traits(inputs)

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        return self.layout.shrink(inputs, fails)

    def culprit(self, inputs: Arrays) -> str | None:
        return tokens.lone_token(inputs)

    def completed(self, recorded: Arrays) -> Arrays:
        ids = recorded[tokens.IDS]
        arrays = {tokens.MASK: recorded.get(tokens.MASK, ids != self.layout.pad_id)}
        if self.layout.type_count:
            arrays[tokens.TYPES] = recorded.get(tokens.TYPES, np.zeros_like(ids))
        arrays[tokens.IDS] = ids
        return {name: array.astype(np.int64) for name, array in arrays.items()}
