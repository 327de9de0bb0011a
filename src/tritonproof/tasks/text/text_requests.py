"""The requests of a deployment that takes raw text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import Binding
from tritonproof.spec import Limits
from tritonproof.tasks.codec import BatchTraits, Codec, EncodedRow, Prediction
from tritonproof.tasks.text import tokens
from tritonproof.tasks.text.text_kinds import kinds_of, without
from tritonproof.tensors import Arrays, as_text, strings

# A text, and the second of its pair if it has one.
Texts = tuple[str, str | None]

TEXT = "text"
TEXT_PAIR = "text_pair"


@dataclass
class TextRequests(Codec):
    """Puts texts into requests, reads them back, and counts their tokens."""

    binding: Binding
    limits: Limits
    tokenizer: Any
    # What the model takes.
    layout: tokens.TokenLayout
    # The most tokens in a probe that is not meant to be too long.
    length: int
    # From an example to its rows, from a row to the model's rows, and from outputs to a prediction.
    texts_of: Callable[[Any], list[Texts]]
    tokenise: Callable[[Texts], list[tuple[Arrays, Any]]]
    predict_one: Callable[[Any, Sequence[EncodedRow], Sequence[Arrays]], Prediction]
    # Whether outputs have a value for each token. The server then chooses their padding.
    server_pads: bool = False
    # Whether the examples are ours, and so are kept within the limits as probes are.
    narrows_examples: bool = False
    # Whether ours are cut to `length` too, since the protocol lets a server refuse longer text.
    cuts_examples: bool = False

    can_pad = True
    pads_rows = True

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
        rows = [arrays for row in self.rows_in(inputs) for arrays, _ in self.tokenise(row)]
        return self.layout.collate(rows)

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
