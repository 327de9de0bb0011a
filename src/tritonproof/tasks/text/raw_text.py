"""A deployment that takes raw text, where the reference is the tokenizer and then the model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.codec import EncodedRow, InputSpace, Prediction, Random
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.edits.texts import TextEditor, Tokens, spelling
from tritonproof.tasks.sample_text import shuffled_words
from tritonproof.tasks.text import token_mistakes, tokens
from tritonproof.tasks.text.text_probes import TextSpace
from tritonproof.tasks.text.text_requests import TextRequests, Texts
from tritonproof.tensors import Array, Arrays, Signature, TensorInfo

_SECOND_WORDS = ("pair", "hypothesis", "passage", "context", "doc", "second", "answer", "paragraph")
_MOST_WINDOWS = 32
_FIRST_WORDS = ("quer", "question", "premise", "first")


def text_ports(
    offered: Signature, name_map: Mapping[str, str], names: tuple[str, str], wants_pair: bool
) -> list[Port]:
    """Return the ports of a deployment that takes text, under those two names. Else none.

    An optional second text is used if the task `wants_pair`, or if the name map asks for it.
    """
    texts = [info for info in offered.inputs if info.datatype == "BYTES"]
    required = [info for info in offered.inputs if not info.optional]
    if not texts or (required and not set(texts) & set(required)):
        return []
    texts.sort(key=lambda info: info.optional)
    if len(texts) == 1 and texts[0].shape[-1] == 2:
        return [Port(names[0], "text", axes=(BATCH, 2), served=texts[0].name)]
    mapped = {*name_map, *name_map.values()}
    wanted = 2 if wants_pair or names[1] in mapped else 1
    used = [info for number, info in enumerate(texts) if not info.optional or number < wanted]
    order = [None, None] if set(names) & mapped else _in_order(used)
    pairs = zip(names[: len(used)], order, strict=False)
    return [Port(name, "text", axes=(BATCH,), served=served) for name, served in pairs]


def _in_order(texts: Sequence[TensorInfo]) -> list[str | None]:
    """Tell the first text of a pair from the second by their names, where those say."""
    names = [info.name for info in texts]

    def place(name: str) -> int:
        words = (_FIRST_WORDS, _SECOND_WORDS)
        first, second = (any(word in name.lower() for word in each) for each in words)
        return second - first

    if len(names) == 1:
        return [*names]
    if len(names) == 2 and len(set(map(place, names))) == 2:
        return [*sorted(names, key=place)]
    numbered = len({re.sub(r"(\d+|_[ab])$", "", name.lower()) for name in names}) == 1
    return [*sorted(names)] if numbered and len(names) == 2 else [None, None]


@dataclass
class TextCodec(TextRequests):
    """Sends each example's text, or its pair of texts."""

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rows = []
        for index, example in enumerate(examples):
            for part, whole in enumerate(self.texts_of(example)):
                texts = self.within_limits(whole) if self.narrows_examples else whole
                texts = self.cut(texts, self.length) if self.cuts_examples else texts
                own, detail = self.tokenise(texts)[0]
                arrays = {name: array[0, ...] for name, array in self.request([texts]).items()}
                rows.append(EncodedRow(index, len(own[tokens.IDS]), arrays, detail, part))
        return rows

    def significant(self, inputs: Arrays) -> Array:
        if not self.server_pads:
            return super().significant(inputs)
        sizes = np.array(
            [len(self.tokenise(row)[0][0][tokens.IDS]) for row in self.rows_in(inputs)]
        )
        return np.arange(sizes.max()) < sizes[:, None]

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(example, rows, outputs)

    def adapt(self, runner: Runner) -> Runner:
        return FunctionRunner(lambda inputs: runner.run(self.prepare(inputs)))

    def space(self, random: Random) -> InputSpace:
        return TextSpace(self, random)

    def space_like(self, requests: Sequence[Arrays], random: Random) -> InputSpace:
        return TextSpace(self, random, [self.rows_in(each)[0] for each in requests])

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        places = (" in the first text", " in the second text") if self.pairs else ("",)
        return [
            TextEditor(
                partial(self._text_at, side),
                partial(self._with_text, side),
                shuffled_words(random),
                place,
                Tokens(partial(self._tokens_with, side), partial(spelling, self.tokenizer)),
            )
            for side, place in enumerate(places)
        ]

    def _text_at(self, side: int, request: Arrays) -> str:
        return self.rows_in(request)[0][side] or ""

    def _row_with(self, side: int, request: Arrays, text: str) -> Texts:
        first, second = self.rows_in(request)[0]
        return (first, text) if side else (text, second)

    def _tokens_with(self, side: int, request: Arrays, text: str) -> int:
        return self.count_tokens(self._row_with(side, request, text))

    def _with_text(self, side: int, request: Arrays, text: str) -> Arrays | None:
        # Whether a text may spell a special token is a matter of taste.
        marks = set(self.tokenizer.all_special_tokens) - {self.tokenizer.mask_token}
        if not text.strip() or any(mark in text for mark in marks):
            return None
        row = self.within_limits(self._row_with(side, request, text))
        changed = self.request([row])
        traits = self.traits(changed)
        ruled_out = set(self.limits.exclude)
        ruled_out |= set() if self.cuts_long_text else {"too-long"}
        ruled_out |= set() if self.cuts_both else {"long-pairs"}
        if text not in (row[side] or "") or traits.kinds & ruled_out:
            return None
        is_affordable = len(self.tokenise(row)) <= _MOST_WINDOWS
        return changed if is_affordable and self.limits.allow(traits.length) else None

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        rows = self.rows_in(inputs)
        sides = (1, 0) if self.pairs else (0,)
        for side in sides:
            for from_end in (True, False):
                cut = max(len(row[side] or "") for row in rows) // 2
                while cut:
                    shorter = [_shortened(row, side, cut, from_end) for row in rows]
                    if shorter != rows and fails(self.request(shorter)):
                        rows = shorter
                    else:
                        cut //= 2
        return self.request(rows)

    def culprit(self, inputs: Arrays) -> str | None:
        [(text, pair), *others] = self.rows_in(inputs)
        return repr(text) if len(text) < 24 and not (pair or others) else None

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
        return token_mistakes.compare_tokens(self, inputs, tensors)


def _shortened(row: Texts, side: int, cut: int, from_end: bool) -> Texts:
    """Take characters off one text of a row, unless that would leave none."""
    text = row[side] or ""
    kept = (text[:-cut] if from_end else text[cut:]) if len(text) > cut else text
    return (row[0], kept) if side else (kept, row[1])
