"""Random token batches of every shape that the deployment allows."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Bounds
from tritonproof.tasks.codec import InputSpace, Probe, Random
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES, TokenLayout
from tritonproof.tensors import Array, Arrays, row_count, take_rows

# A larger vocabulary is sampled, with both of its ends, to bound the cost.
MAX_SWEPT_IDS = 65_536
_END_IDS = 1024
# Where the audit has vouched for the table, probes need only show that ids reach their rows.
_AUDITED_SAMPLE = 8192
# No shift by a power of two maps a cycle of three rows onto itself.
_DISTINCT_FULL_ROWS = 3
_SWEEP_LENGTH = 48
_SWEEP_ROWS = 16
# This bounds the outputs of the sweep, for a model that scores every token.
_SWEPT_VALUES = 1 << 27
# Longer rows cost too much to pad in every way.
_LONGEST_PADDED = 1024
_LONGEST_WITH_ONE_HIDDEN = 128
_PADDING_LABELS = {"right": "right padding", "left": "left padding", "holes": "holes in the mask"}


class TokenSpace(InputSpace):
    """Ids are dealt from one shuffled deck, so that every probe helps to cover the vocabulary."""

    coverage_check = CheckName.VOCABULARY

    def __init__(self, layout: TokenLayout, random: Random) -> None:
        self._layout = layout
        self._random = random
        self._dealt = 0
        self._is_audited = False
        # The padding id is never a real token: a server may derive its mask from it.
        self._reserved = {n for n in (layout.pad_id, layout.end_id) if n is not None}
        ids = np.delete(np.arange(layout.vocabulary), list(self._reserved))
        most = max(min(MAX_SWEPT_IDS, _SWEPT_VALUES // layout.values_per_token), 3 * _END_IDS)
        if len(ids) > most:
            middle = random.choice(ids[_END_IDS:-_END_IDS], most - 2 * _END_IDS, False)
            ids = np.concatenate([ids[:_END_IDS], middle, ids[-_END_IDS:]])
        self._deck = random.permutation(ids)

    @property
    def max_length(self) -> int:
        return self._layout.capacity.fixed_length or self._layout.max_length

    @property
    def longest_accepted(self) -> int | None:
        return self._layout.uncut_length or self.max_length

    @property
    def bounds(self) -> Bounds:
        return {}

    def rows_within(self, length: int, tokens: int) -> int:
        return min(super().rows_within(length, tokens), self._layout.affordable_rows(length))

    def batch(self, rows: int, length: int) -> Arrays:
        return self._masked(np.ones((self._rows(rows), self._length(length)), bool))

    def full_batch(self, rows: int) -> Arrays:
        if not self._is_audited:
            return super().full_batch(rows)
        # Further rows would only cover more ids, and the reference runs a repeated row once.
        few = super().full_batch(min(rows, _DISTINCT_FULL_ROWS))
        return take_rows(few, [row % row_count(few) for row in range(self._rows(rows))])

    def rely_on_audit(self, table_sizes: Collection[int]) -> None:
        vocabulary = self._layout.vocabulary
        if vocabulary in table_sizes and len(self._deck) > _AUDITED_SAMPLE:
            self._is_audited = True
            is_inner = (self._deck >= _END_IDS) & (self._deck < vocabulary - _END_IDS)
            ends, inner = self._deck[~is_inner], self._deck[is_inner]
            count = _AUDITED_SAMPLE - len(ends)
            sample = self._random.permutation(np.concatenate([ends, inner[:count]]))
            self._deck = np.concatenate([sample, inner[count:]])

    def varied_batch(self, rows: int, length: int) -> Arrays:
        real = np.ones((self._rows(rows), self._length(length)), bool)
        if "right" in self._layout.padding:
            for row in real:
                row[len(row) - self._random.integers(len(row) // 4 + 1) :] = False
        return self._masked(real)

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        layout = self._layout
        edges = [edge + step for edge in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]
        past_edges = [384, 385, *(2**power + 1 for power in range(9, 20))]
        ends = [*range(layout.min_length, layout.min_length + 5), layout.max_length - 1]
        anywhere = self._random.integers(
            1, min(layout.max_length, 4 * _LONGEST_PADDED) + 1, 3
        ).tolist()
        switches = [size + step for size in layout.thresholds for step in (0, 1, 2, size // 2)]
        sizes = (*edges, *past_edges, *ends, *anywhere, *switches)
        lengths = sorted({self._length(size) for size in sizes})
        widths = sorted({self._length(size) for size in (12, 100, _LONGEST_PADDED)} - {1, 2})
        return {
            CheckName.LENGTHS: [Probe(f"length {size}", self.batch(1, size)) for size in lengths],
            CheckName.PADDING: [
                Probe(f"{_PADDING_LABELS[kind]}, {width} tokens", inputs)
                for kind in layout.padding
                for width in widths
                for inputs in self._padded(kind, width)
            ],
            CheckName.LOOK_ALIKES: self._look_alikes(),
        }

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes: list[Probe] = []
        length = self._layout.capacity.fixed_length or _SWEEP_LENGTH
        # A row of one token that must be the end token can take no id from the deck.
        has_room = self._layout.max_length > 1 or self._layout.end_id is None
        wanted = _AUDITED_SAMPLE if self._is_audited else len(self._deck)
        while not probes or (has_room and self._dealt < wanted):
            rows = min(max(math.ceil((wanted - self._dealt) / length), 2), _SWEEP_ROWS)
            probes.append(Probe("vocabulary sweep", self.batch(rows, length)))
        total = self._layout.vocabulary
        if self._dealt + len(self._reserved) < total and has_room:
            others = "; the audit covers the others' rows" if self._is_audited else ""
            return probes, f"{self._dealt:,} of {total:,} token ids, both ends included{others}"
        return probes, f"all {total:,} token ids but padding"

    def table_probes(self, size: int, rows: Sequence[int]) -> list[Probe]:
        layout = self._layout
        ids = (
            [row for row in rows if row not in self._reserved] if size == layout.vocabulary else []
        )
        probes = []
        while ids:
            # A row that holds nothing else shows its id the most.
            batch = self.batch(min(len(ids), _SWEEP_ROWS), 4)
            own = np.resize(ids, len(batch[IDS]))[:, None]
            batch[IDS] = np.where(np.isin(batch[IDS], list(self._reserved)), batch[IDS], own)
            probes.append(Probe("changed rows of the table", batch))
            ids = ids[len(own) :]
        return probes

    def id_coverage(self, requests: Sequence[Arrays]) -> dict[str, tuple[int, int]]:
        seen = np.unique(np.concatenate([each[IDS][each[MASK] == 1] for each in requests]))
        # The padding id is never a real token.
        return {
            "token ids": (int((seen != self._layout.pad_id).sum()), self._layout.vocabulary - 1)
        }

    def _look_alikes(self) -> list[Probe]:
        """Each differs from the one before in one way, which a careless cache would overlook."""
        layout = self._layout
        absent = layout.capacity.absent
        first = self.batch(1, 24)
        row = {name: array[0, first[MASK][0] == 1] for name, array in first.items()}
        probes = [Probe("a plain row", layout.collate([row]))]

        def change(label: str, name: str, values: Array) -> None:
            row[name] = values
            probes.append(Probe(label, layout.collate([row])))

        body, end = np.split(row[IDS], [len(row[IDS]) if layout.end_id is None else -1])
        body = np.append(body[:-1], self._deal(1))[: len(body)]
        change("another last token", IDS, np.append(body, end))
        change("the same ids in another order", IDS, np.append(np.roll(body, 1), end))
        if layout.type_count and TYPES not in absent:
            change("other token types", TYPES, (row[TYPES] + 1) % layout.type_count)
        if "right" in layout.padding and MASK not in absent and len(row[MASK]) > 1:
            change("the last token masked", MASK, np.append(row[MASK][:-1], 0))
        return probes

    def _rows(self, rows: int) -> int:
        return self._layout.capacity.rows_for(rows)

    def _length(self, length: int) -> int:
        layout = self._layout
        return min(max(length, layout.min_length, layout.least_tokens), layout.max_length)

    def _padded(self, kind: str, width: int) -> Iterator[Arrays]:
        # Hidden tokens cover no vocabulary, so only short rows are mostly padding.
        cases = [width // 2, 1, width - 1, 0] if width < 32 else [min(width // 2, 70), 1]
        # A single hidden token among hundreds shows nothing that the shorter rows do not.
        cases = cases[:1] if width > _LONGEST_WITH_ONE_HIDDEN else cases
        rows = self._rows(min(len(cases), self.rows_within(width, len(cases) * width)))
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
        layout = self._layout
        absent = layout.capacity.absent
        if layout.least_tokens > 1:
            real = real | (real.sum(axis=1, keepdims=True) < layout.least_tokens)
        ids = np.full(real.shape, layout.pad_id, np.int64)
        if decoys and MASK not in absent:
            ids[:] = self._random.choice(self._deck, real.shape)
        dealt = real.copy()
        if layout.end_id is not None:
            ends = (np.arange(len(real)), real.shape[1] - 1 - real[:, ::-1].argmax(axis=1))
            ids[ends] = layout.end_id
            dealt[ends] = False
        ids[dealt] = self._deal(int(dealt.sum()))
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
