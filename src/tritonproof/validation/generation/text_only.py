"""Judges a generation for which the engine gave text, and no token ids."""

import math
from dataclasses import dataclass, replace

from tritonproof.core.generation import comparable, cut_at_stop
from tritonproof.decoding.settings import Settings
from tritonproof.reports.wording import brief
from tritonproof.tensors import Arrays
from tritonproof.validation.comparison import Difference, contrast
from tritonproof.validation.generation.reference import TEXT, GenerationReference


@dataclass(frozen=True)
class TextFollower:
    """Finds tokens that spell a served text, and that the reference could have chosen."""

    reference: GenerationReference
    ids: list[int]
    settings: Settings
    # Tokens whose logprobs are this close are a near-tie, of which either side is right.
    tie: float
    # Whether the engine may have trimmed the space around its text.
    is_trimmed: bool = False

    def follow(self, text: str) -> tuple[Difference, list[int]]:
        """Follow the reference's own text, taking the other side of a near-tie where `text` does.

        Return how the text compares, and its tokens if it passes.
        """
        taken: list[int] = []
        found = Difference(TEXT)
        while found.passed:
            tokens = self._finished(taken)
            own = self._spelt(tokens)
            cut = cut_at_stop(own, self.settings.stop)
            if comparable(own if cut is None else cut) == self._aligned(text, tokens):
                if "\ufffd" in text and "\ufffd" not in own:
                    return Difference.fault(TEXT, f"its text {contrast(text, own)}"), []
                return found, tokens
            found, taken = self._other_side(tokens, len(taken), self._aligned(text, tokens))
            if self.settings.num_beams > 1:
                return replace(found, error=math.inf), []
        return found, []

    def certain(self, tokens: list[int], text: str) -> list[int]:
        """Return the tokens up to the first near-tie whose other side would spell `text` too."""
        scores = self._scores(tokens)
        text = self._aligned(text, tokens)
        for at in range(len(tokens)):
            if self._rivals(tokens, at, scores, text, self.tie):
                return tokens[:at]
        return tokens

    def _finished(self, taken: list[int]) -> list[int]:
        [whole] = self.reference.continuations(self.ids, self.settings, begun=taken)
        return whole.tokens or []

    def _spelt(self, tokens: list[int]) -> str:
        return self.reference.task.text_of(self.ids, tokens)

    def _aligned(self, text: str, tokens: list[int]) -> str:
        """An engine that decodes the continuation alone loses its leading space."""
        if self.is_trimmed:
            own = comparable(self._spelt(tokens))
            before = own[: len(own) - len(own.lstrip())]
            return before + comparable(text).strip() + own.lstrip()[len(own.strip()) :]
        alone = self.reference.task.text_of([], tokens)
        lost = self._spelt(tokens)[:1] == " " != alone[:1] and text[:1] != " "
        return comparable(f" {text}" if lost else text)

    def _scores(self, tokens: list[int]) -> Arrays:
        wanted = self.reference.own_tokens(self.ids, tokens)
        return self.reference.score(self.ids, tokens, wanted, self.settings, penalised=True)

    def _fits(self, path: list[int], text: str) -> bool:
        spelt = comparable(self._spelt(path))
        if (cut := cut_at_stop(spelt, self.settings.stop)) is not None:
            return cut == text
        if path[-1] in self.reference.task.facts.end_ids:
            return spelt == text
        # What follows the text may be the start of the stop string at which it was cut.
        return any((text + stop).startswith(spelt) for stop in ("", *self.settings.stop))

    def _rivals(
        self, tokens: list[int], at: int, scores: Arrays, text: str, within: float = math.inf
    ) -> list[tuple[float, list[int]]]:
        """Return each other likely token at that step that fits the text, with how far it lags."""
        margins = (scores["wanted"][at, 0] - scores["top"][at]).tolist()
        return [
            (margin, [*tokens[:at], other])
            for other, margin in zip(scores["top_ids"][at].tolist(), margins, strict=True)
            if other != tokens[at] and margin <= within and self._fits([*tokens[:at], other], text)
        ]

    def _other_side(self, tokens: list[int], fixed: int, text: str) -> tuple[Difference, list[int]]:
        """Find where the text leaves `tokens`, and the likeliest tokens that spell it to there."""
        misfits = (n for n in range(len(tokens)) if not self._fits(tokens[: n + 1], text))
        at = next(misfits, len(tokens) - 1)
        scores = self._scores(tokens)
        # The served token may be a longer one that starts like the reference's last good one, or
        # it may differ from one before that in no more than half a character.
        start = at - 1
        while start > 0 and not comparable(self.reference.task.text_of([], [tokens[start]])):
            start -= 1
        steps = range(max(start, fixed), at + 1)
        options = [rival for n in steps for rival in self._rivals(tokens, n, scores, text)]
        margin, path = min(options, default=(math.inf, tokens))
        rest = text[len(comparable(self._spelt(tokens[:at]))) :]
        by = f"by {brief(margin)}" if options else "over all its next best"
        verdict = "a fault" if abs(margin) > self.tie else "a near-tie"
        message = (
            f"at token {at + 1} it goes on {rest!r:.30}, and the reference prefers "
            f"{self.reference.spelt(tokens[at])} {by}: {verdict}, "
            f"since rounding explains {brief(self.tie)}"
        )
        return Difference(TEXT, message, abs(margin), self.tie, near_tie=True), path
