"""Random token batches of every shape that the deployment allows."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from tritonproof.tasks.base import Probe, Random
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES, TokenLayout
from tritonproof.tensors import Array, Arrays

# A larger vocabulary is sampled, with both of its ends, to bound the cost.
MAX_SWEPT_IDS = 65_536
_END_IDS = 1024
_SWEEP_LENGTH = 48
_SWEEP_ROWS = 16
_PADDING_LABELS = {"right": "right padding", "left": "left padding", "holes": "holes in the mask"}


class TokenSpace:
    """Ids are dealt from one shuffled deck, so that every probe helps to cover the vocabulary."""

    coverage_check: ClassVar[str] = "vocabulary"

    def __init__(self, layout: TokenLayout, random: Random) -> None:
        self._layout = layout
        self._random = random
        self._dealt = 0
        # The padding id is never a real token: a server may derive its mask from it.
        ids = np.delete(np.arange(layout.vocabulary), layout.pad_id)
        if len(ids) > MAX_SWEPT_IDS:
            middle = random.choice(ids[_END_IDS:-_END_IDS], MAX_SWEPT_IDS - 2 * _END_IDS, False)
            ids = np.concatenate([ids[:_END_IDS], middle, ids[-_END_IDS:]])
        self._deck = random.permutation(ids)

    @property
    def max_length(self) -> int:
        return self._layout.capacity.fixed_length or self._layout.max_length

    def batch(self, rows: int, length: int) -> Arrays:
        return self._masked(np.ones((self._rows(rows), self._length(length)), bool))

    def varied_batch(self, rows: int, length: int) -> Arrays:
        real = np.ones((self._rows(rows), self._length(length)), bool)
        if "right" in self._layout.padding:
            for row in real:
                row[len(row) - self._random.integers(len(row) // 4 + 1) :] = False
        return self._masked(real)

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        layout = self._layout
        edges = [edge + step for edge in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]
        past_edges = [384, 385, *(2**power + 1 for power in range(9, 20))]
        ends = [*range(layout.min_length, layout.min_length + 5), layout.max_length - 1]
        anywhere = self._random.integers(1, layout.max_length + 1, 3).tolist()
        lengths = sorted({self._length(size) for size in (*edges, *past_edges, *ends, *anywhere)})
        widths = sorted({self._length(size) for size in (12, 100, layout.max_length)} - {1, 2})
        return {
            "lengths": [Probe(f"length {size}", self.batch(1, size)) for size in lengths],
            "padding": [
                Probe(f"{_PADDING_LABELS[kind]}, {width} tokens", inputs)
                for kind in layout.padding
                for width in widths
                for inputs in self._padded(kind, width)
            ],
            "look-alikes": self._look_alikes(),
        }

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes: list[Probe] = []
        length = self._layout.capacity.fixed_length or _SWEEP_LENGTH
        while not probes or self._dealt < len(self._deck):
            probes.append(Probe("vocabulary sweep", self.batch(_SWEEP_ROWS, length)))
        total = self._layout.vocabulary
        if len(self._deck) + 1 < total:
            return probes, f"{len(self._deck):,} of {total:,} token ids, both ends included"
        return probes, f"all {total:,} token ids but padding"

    def _look_alikes(self) -> list[Probe]:
        """Each differs from the one before in one way, which a careless cache would overlook."""
        layout, absent = self._layout, self._layout.capacity.absent
        first = self.batch(1, 24)
        row = {name: array[0, first[MASK][0] == 1] for name, array in first.items()}
        probes = [Probe("a plain row", layout.collate([row]))]

        def change(label: str, name: str, values: Array) -> None:
            row[name] = values
            probes.append(Probe(label, layout.collate([row])))

        change("another last token", IDS, np.append(row[IDS][:-1], self._deal(1)))
        change("the same ids in another order", IDS, np.roll(row[IDS], 1))
        if layout.type_count and TYPES not in absent:
            change("other token types", TYPES, (row[TYPES] + 1) % layout.type_count)
        if "right" in layout.padding and MASK not in absent and len(row[MASK]) > 1:
            change("the last token masked", MASK, np.append(row[MASK][:-1], 0))
        return probes

    def _rows(self, rows: int) -> int:
        return self._layout.capacity.rows_for(rows)

    def _length(self, length: int) -> int:
        return min(max(length, self._layout.min_length), self._layout.max_length)

    def _padded(self, kind: str, width: int) -> Iterator[Arrays]:
        # Hidden tokens cover no vocabulary, so only short rows are mostly padding.
        cases = (width // 2, 1, width - 1, 0) if width < 32 else (min(width // 2, 70), 1)
        rows = self._rows(len(cases))
        for start in range(0, len(cases), rows):
            real = np.ones((rows, width), bool)
            for row, hidden in zip(real, cases[start:], strict=False):
                if kind == "holes":
                    inner = np.arange(1, width - 1)
                    row[self._random.choice(inner, min(hidden, len(inner)), replace=False)] = False
                else:
                    row[slice(hidden) if kind == "left" else slice(width - hidden, width)] = False
            yield self._masked(real, decoys=kind == "holes")

    def _masked(self, real: Array, decoys: bool = False) -> Arrays:
        """With `decoys`, masked positions hold real ids, which only the mask can hide."""
        layout, absent = self._layout, self._layout.capacity.absent
        ids = np.full(real.shape, layout.pad_id, np.int64)
        if decoys and MASK not in absent:
            ids[:] = self._random.choice(self._deck, real.shape)
        ids[real] = self._deal(int(real.sum()))
        arrays = {IDS: ids, MASK: real.astype(np.int64)}
        if layout.type_count:
            kinds = 1 if TYPES in absent else layout.type_count
            shares = self._random.dirichlet(np.ones(kinds), len(real))
            types = [self._random.choice(kinds, real.shape[1], p=share) for share in shares]
            arrays[TYPES] = np.sort(types, axis=1) * real
        return layout.collate([{n: a[i] for n, a in arrays.items()} for i in range(len(real))])

    def _deal(self, count: int) -> Array:
        fresh = self._deck[self._dealt : self._dealt + count]
        self._dealt += len(fresh)
        return np.concatenate([fresh, self._random.choice(self._deck, count - len(fresh))])
