"""A deployment that takes raw text, where the reference is the tokenizer and then the model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.runners import FunctionRunner, Runner
from tritonproof.runners.binding import BATCH, Binding, Port
from tritonproof.spec import Limits
from tritonproof.tasks.codec import BatchTraits, Codec, EncodedRow, InputSpace, Prediction, Random
from tritonproof.tasks.finishing.entities import TokenisedText
from tritonproof.tasks.text import token_mistakes, tokens
from tritonproof.tasks.text.text_kinds import kinds_of, without
from tritonproof.tasks.text.text_probes import TextSpace
from tritonproof.tensors import Array, Arrays, Signature, TensorInfo, as_text, strings

# A text, and the second of its pair if it has one.
Texts = tuple[str, str | None]

TEXT = "text"
TEXT_PAIR = "text_pair"
_SECOND_WORDS = ("pair", "hypothesis", "passage", "context", "doc", "second", "answer", "paragraph")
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
class TextCodec(Codec):
    """Sends each example's text, or its pair of texts."""

    binding: Binding
    limits: Limits
    tokenizer: Any
    # What the model takes.
    layout: tokens.TokenLayout
    # The most tokens that the model is given.
    length: int
    # From an example to its rows, from a row to the model's rows, and from outputs to a prediction.
    texts_of: Callable[[Any], list[Texts]]
    tokenise: Callable[[Texts], list[tuple[Arrays, Any]]]
    predict_one: Callable[[Any, Sequence[EncodedRow], Sequence[Arrays]], Prediction]
    # Whether outputs have a value for each token. The server then chooses their padding.
    server_pads: bool = False
    can_pad = True

    def __post_init__(self) -> None:
        self.capacity = self.binding.capacity.within(self.limits.max_batch_size)
        self.ports = self.binding.input_ports
        # The reference gets a tokenizer's rows, which are padded on the right.
        self.layout = replace(self.layout, padding=("right",), min_length=1)

    @property
    def pairs(self) -> bool:
        """Whether each row has two texts."""
        return len(self.ports) == 2 or len(self.ports[0].axes) == 2

    @property
    def pair_is_optional(self) -> bool:
        """Whether a request may leave the second text out. An empty one then stands for none."""
        second = self.binding.inputs.get(TEXT_PAIR)
        return second is not None and second.optional

    @property
    def cuts_long_text(self) -> bool:
        """Whether the deployment must take text past `length`."""
        return not self.limits.max_length

    @property
    def cuts_both(self) -> bool:
        """Whether it must also take a pair in which both texts are that long."""
        return self.pairs

    def request(self, rows: Sequence[Texts]) -> Arrays:
        """Return the request that carries these rows."""
        table = strings([text or "" for row in rows for text in row], (len(rows), 2))
        if len(self.ports[0].axes) == 2:
            return self.capacity.fill({self.ports[0].name: table})
        is_single = self.pair_is_optional and not any(pair for _, pair in rows)
        ports = self.ports[:1] if is_single else self.ports
        return self.capacity.fill({port.name: table[:, n] for n, port in enumerate(ports)})

    def rows_in(self, inputs: Arrays) -> list[Texts]:
        """Return the texts of each row of a request."""
        texts = (as_text(inputs[port.name]) for port in self.ports if port.name in inputs)
        columns = [each.reshape(len(each), -1) for each in texts]
        rows = [(row[0], row[1] if row[1:] else None) for row in np.hstack(columns).tolist()]
        return [(text, pair or None) for text, pair in rows] if self.pair_is_optional else rows

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        batches = ({name: array[None] for name, array in row.arrays.items()} for row in rows)
        return self.request([texts for batch in batches for texts in self.rows_in(batch)])

    def count_tokens(self, row: Texts) -> int:
        """Count a row's tokens before any cut."""
        return len(self.tokenizer(*row, verbose=False)[tokens.IDS])

    def cut(self, row: Texts, length: int) -> Texts:
        """Shorten the longer text until the row has at most `length` tokens."""
        texts = [text for text in row if text is not None]
        while (count := self.count_tokens(row)) > length and max(map(len, texts)) > 1:
            at = int(np.argmax(list(map(len, texts))))
            kept = max(min(len(texts[at]) * length // count, len(texts[at]) - 1), 1)
            texts[at] = texts[at][:kept].strip() or "a"
            row = (texts[0], texts[1] if texts[1:] else None)
        return row

    def within_limits(self, row: Texts) -> Texts:
        """Return the row without whatever the limits say that the deployment need not take."""
        excluded = self.limits.exclude
        row = (without(row[0], excluded), None if row[1] is None else without(row[1], excluded))
        is_bounded = self.limits.max_length or "too-long" in excluded
        return self.cut(row, self.length) if is_bounded else row

    def prepare(self, inputs: Arrays) -> Arrays:
        """Return the model's own inputs for a request."""
        rows = (arrays for row in self.rows_in(inputs) for arrays, _ in self.tokenise(row))
        return self.layout.collate(list(rows))

    def tokenised(self, inputs: Arrays) -> list[TokenisedText]:
        """Return each row's tokens, with their places in its text."""
        return [self.tokenise(row)[0][1] for row in self.rows_in(inputs)]

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rows = []
        for index, example in enumerate(examples):
            for part, texts in enumerate(map(self.within_limits, self.texts_of(example))):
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

    def traits(self, inputs: Arrays) -> BatchTraits:
        rows = self.rows_in(inputs)
        sizes = [self.count_tokens(row) for row in rows]
        kinds = set(kinds_of(text for row in rows for text in row if text is not None))
        if max(sizes) > self.length:
            kinds.add("too-long")
        if any(b and self.count_tokens((a, None)) > self.length // 2 for a, b in rows):
            kinds.add("long-pairs")
        is_ragged = len({min(size, self.length) for size in sizes}) > 1
        padding = frozenset(["right"] if is_ragged else [])
        return BatchTraits(len(rows), max(sizes), padding, kinds=frozenset(kinds), is_text=True)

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
