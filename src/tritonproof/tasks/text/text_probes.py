"""Probes for a deployment that takes raw text: its vocabulary, odd characters and every length."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.tasks.codec import InputSpace, Probe, Random, excluded_inputs, one_of
from tritonproof.tasks.sample_text import random_text
from tritonproof.tasks.text.text_kinds import ODDITIES
from tritonproof.tasks.text.text_requests import TextRequests, Texts
from tritonproof.tasks.text.token_probes import MAX_SWEPT_IDS
from tritonproof.tasks.text.tokens import IDS, MASK
from tritonproof.tensors import Arrays

_SWEEP_LENGTH = 48
_SWEEP_ROWS = 16
_FEWEST_TOKENS = 4


class TextSpace(InputSpace):
    """Texts are spelt from one shuffled deck of the tokenizer's ids, so that they cover it."""

    coverage_check = CheckName.VOCABULARY

    def __init__(self, codec: TextRequests, random: Random, rows: Sequence[Texts] = ()) -> None:
        """With `rows` of the user's, each probe is one of those with more words after it."""
        self._given = rows
        self._codec = codec
        self._random = random
        self._excluded = set(codec.limits.exclude)
        tokenizer = codec.tokenizer
        ids = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
        self._deck = random.permutation(ids)[:MAX_SWEPT_IDS]
        self._dealt = 0

    @property
    def max_length(self) -> int:
        return self._codec.length

    @property
    def longest_accepted(self) -> int | None:
        # Longer text is cut, so nothing new lies past the limit.
        return self.max_length if self._goes_past else None

    @property
    def gaps(self) -> Sequence[str]:
        return excluded_inputs(self._codec.limits.exclude)

    def batch(self, rows: int, length: int) -> Arrays:
        return self._request([self._texts(length) for _ in range(self._rows(rows))])

    def varied_batch(self, rows: int, length: int) -> Arrays:
        sizes = self._random.integers(length // 2, length + 1, self._rows(rows)).tolist()
        return self._request([self._texts(size) for size in sizes])

    def telling_batch(self) -> Arrays:
        return self._request([self._texts(3 * self.max_length, cut=False)])

    def rows_within(self, length: int, tokens: int) -> int:
        return min(super().rows_within(length, tokens), self._codec.layout.affordable_rows(length))

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        longest = self.max_length
        switches = (size + step for size in self._codec.layout.thresholds for step in (0, 2))
        sizes = {0, longest - 1, longest, *(2**power + 3 for power in range(3, 20)), *switches}
        lengths = [self.batch(1, size) for size in sorted(sizes) if size <= longest]
        lengths += self._past_the_limit()
        unlike = [self._texts(size) for size in (12, min(longest, 200), 0, 40)]
        together = [
            self._request(unlike[: self._rows(4)]),
            self._request(unlike[::-1][: self._rows(4)]),
        ]
        return {
            CheckName.LENGTHS: [
                Probe(f"length {self._codec.traits(each).length}", each) for each in lengths
            ],
            CheckName.PADDING: [Probe("rows of unlike length", each) for each in together],
            CheckName.LOOK_ALIKES: self._look_alikes(),
            CheckName.PREPROCESSING: self._oddities(),
        }

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes: list[Probe] = []
        while not probes or self._dealt < len(self._deck):
            probes.append(Probe("vocabulary sweep", self.batch(_SWEEP_ROWS, _SWEEP_LENGTH)))
        return probes, f"text that is spelt from {len(self._deck):,} of the tokenizer's ids"

    def id_coverage(self, requests: Sequence[Arrays]) -> dict[str, tuple[int, int]]:
        prepared = map(self._codec.prepare, requests)
        seen = np.unique(np.concatenate([each[IDS][each[MASK] == 1] for each in prepared]))
        return {"token ids": (len(seen), max(len(self._codec.tokenizer) - 1, len(seen)))}

    @property
    def _goes_past(self) -> bool:
        return self._codec.cuts_long_text and "too-long" not in self._excluded

    def _rows(self, rows: int) -> int:
        return self._codec.capacity.rows_for(rows)

    def _past_the_limit(self) -> list[Arrays]:
        longest = self.max_length
        if not self._goes_past:
            return []
        rows = [self._texts(size, cut=False) for size in (longest + 2, 3 * longest)]
        if self._codec.cuts_both and "long-pairs" not in self._excluded:
            rows.append((self._spelt(longest), self._spelt(longest)))
        return [self._request([row]) for row in rows]

    def _oddities(self) -> list[Probe]:
        def words() -> str:
            return f"{random_text(4, self._random)} {self._spelt(4)}"

        def changed(change: Callable[[str], str]) -> Texts:
            if self._given:
                text, pair = self._texts(0)
                return self._fitted((change(text), pair and change(pair)))
            return self._fitted((change(words()), change(words()) if self._codec.pairs else None))

        # A tokenizer takes an empty second text for none in some calls and not in others.
        second = words() if self._codec.pairs else None
        rows = {label: [changed(change), changed(change)] for label, change in ODDITIES.items()}
        rows |= {"the empty string": [("", second)], "only white space": [(" \n", second)]}
        rows["an empty string among others"] = [changed(str), ("", second)]
        probes = [
            Probe(label, self._request(each[: self._rows(2)])) for label, each in rows.items()
        ]
        if self._codec.pairs and not self._codec.cuts_both:
            # A reader may refuse a passage with nothing in it, but may not find an answer there.
            probes.append(Probe("a blank passage", self._request([(words(), " ")]), optional=True))
        return probes

    def _look_alikes(self) -> list[Probe]:
        """Each differs from the one before in one way, which a careless cache would overlook."""
        first, second = self._texts(min(24, self.max_length - 4))
        changes: dict[str, Texts] = {
            "a plain text": (first, second),
            "another last word": (f"{first} {self._spelt(1)}", second),
            "the same words in another order": (" ".join(first.split()[::-1]), second),
            "another first letter": (_other_letter(first[0]) + first[1:], second),
            "another last letter": (first[:-1] + _other_letter(first[-1]), second),
            "another case": (first.swapcase(), second),
        }
        if second:
            changes["another second text"] = (first, self._spelt(4))
        return [Probe(label, self._request([self._fitted(row)])) for label, row in changes.items()]

    def _request(self, rows: Sequence[Texts]) -> Arrays:
        return self._codec.request([self._codec.within_limits(row) for row in rows])

    def _texts(self, length: int, cut: bool = True) -> Texts:
        """Return one row of about `length` tokens. The first text of a pair is the short one."""
        length = max(min(length, self.max_length) if cut else length, _FEWEST_TOKENS)
        if self._given:
            return self._extended(length, cut)
        # Where the second text is optional, most clients send one.
        pairs = self._codec.pairs and not (
            self._codec.pair_is_optional and self._random.integers(3)
        )
        own = length - self._codec.tokenizer.num_special_tokens_to_add(pairs)
        if not pairs:
            row: Texts = (self._spelt(own), None)
        else:
            first = min(max(own // 4, 1), 12)
            row = (self._spelt(first, sample=True), self._spelt(own - first))
        return self._fitted(row, length) if cut else row

    def _extended(self, length: int, cut: bool) -> Texts:
        text, pair = one_of(self._given, self._random)
        more = self._spelt(length - self._codec.count_tokens((text, pair)))
        row = (text, f"{pair} {more}") if pair else (f"{text} {more}", pair)
        return self._fitted(row) if cut else row

    def _fitted(self, row: Texts, length: int | None = None) -> Texts:
        return self._codec.cut(row, max(length or self.max_length, self._codec.limits.min_length))

    def _spelt(self, count: int, sample: bool = False) -> str:
        count = max(count, 1)
        fresh = self._deck[:0] if sample else self._deck[self._dealt : self._dealt + count]
        self._dealt += len(fresh)
        ids = np.concatenate([fresh, self._random.choice(self._deck, count - len(fresh))])
        text = self._codec.tokenizer.decode(ids.tolist())
        return (
            " ".join("".join(c for c in text if c.isprintable() and c != "\ufffd").split()) or "a"
        )


def _other_letter(letter: str) -> str:
    return "k" if letter.lower() != "k" else "m"
