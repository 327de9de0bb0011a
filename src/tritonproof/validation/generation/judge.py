"""Hold one generation to the reference, which scores the served tokens in one pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.decoding.settings import Settings, cut_at_stop, shared_start
from tritonproof.reports.wording import brief
from tritonproof.runners.generation import Generation, Prompt, Steps
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import share
from tritonproof.validation.generation.oracle import DECODE, PREFILL, LogprobTolerances, Oracle
from tritonproof.validation.tolerances import Rounding

PROMPT_IDS, TEXT = "prompt-ids", "text"


@dataclass(frozen=True)
class Finding:
    part: str
    message: str = ""
    error: float = 0.0
    allowed: float = 0.0
    # Where the text leaves the reference's, at a near-tie.
    tie: bool = False

    @property
    def ratio(self) -> float:
        return share(self.error, self.allowed)

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


def fault(part: str, message: str) -> Finding:
    return Finding(part, message, math.inf)


@dataclass
class Judge:
    oracle: Oracle
    tolerances: LogprobTolerances
    # Whether numbers are compared at all. An int8 model's rightly differ.
    tight: bool = True
    _has_failed: bool = False

    def rule(self, prompt: Prompt, settings: Settings, served: Generation) -> list[Finding]:
        """A finding for each part that the engine returned."""
        ids = self.oracle.task.encode(prompt)
        findings = list(self._prompt_findings(ids, served))
        if not all(finding.passed for finding in findings):
            return findings
        if not served.tokens:
            return (
                [*findings, *self._without_tokens(ids, settings, served)]
                if self.tight
                else findings
            )
        tokens = self._with_end(ids, served.tokens, settings)
        problem = self._shape_problem(ids, tokens, settings, served)
        if problem or not self.tight:
            return [*findings, fault(TEXT, problem) if problem else Finding(TEXT)]
        return [*findings, *self._numbers(ids, tokens, settings, served)]

    def _without_tokens(
        self, ids: list[int], settings: Settings, served: Generation
    ) -> Iterator[Finding]:
        if served.prompt_logprobs:
            # Any token will do to have the prompt scored.
            yield from self._numbers(ids, [0], replace(settings, forced_token_ids=(0,)), served)
        if not settings.temperature:
            yield self._by_text(ids, settings, served.text)

    def _numbers(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> list[Finding]:
        scores, rows = self._scores(ids, tokens, settings, served)
        measured = list(self._measure(ids, tokens, settings, served, scores, rows, None))
        errors = [finding.error for finding in measured if not finding.passed]
        if errors and not self._has_failed and self.tolerances.could_excuse(DECODE, max(errors)):
            rounding = self.tolerances.second_look(ids, tokens)
            measured = list(self._measure(ids, tokens, settings, served, scores, rows, rounding))
        self._has_failed |= not all(finding.passed for finding in measured)
        return measured

    def sequence_score(
        self, ids: Sequence[int], tokens: Sequence[int], settings: Settings
    ) -> float:
        """What beam search ranks by."""
        own = self.oracle.score(ids, tokens, self.oracle.own_tokens(ids, tokens), settings)["own"]
        return float(own.sum() / len(tokens) ** settings.length_penalty)

    def _prompt_findings(self, ids: list[int], served: Generation) -> Iterator[Finding]:
        if served.prompt_ids not in (None, ids):
            given = served.prompt_ids or []
            at = shared_start(ids, given)
            near = slice(max(at - 1, 0), at + 3)
            yield fault(
                PROMPT_IDS,
                f"the prompt's token ids differ at position {at}: {given[near]}, not {ids[near]}",
            )
        elif served.prompt_count not in (None, len(ids)):
            yield fault(PROMPT_IDS, f"the prompt has {served.prompt_count} tokens, not {len(ids)}")
        elif served.prompt_ids or served.prompt_count:
            yield Finding(PROMPT_IDS)

    def _with_end(self, ids: list[int], tokens: list[int], settings: Settings) -> list[int]:
        """Some engines leave the end token out."""
        ends = self.oracle.task.facts.end_ids
        stopped = cut_at_stop(self.oracle.task.text_of(ids, tokens), settings.stop) is not None
        short = len(tokens) < settings.max_new_tokens and not (stopped or settings.forced_token_ids)
        return [*tokens, ends[0]] if short and ends and tokens[-1] not in ends else tokens

    def _shape_problem(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> str | None:
        task = self.oracle.task
        if not all(
            0 <= t < task.facts.vocabulary
            for t in (
                *tokens,
                *(
                    i
                    for steps in (served.logprobs, served.prompt_logprobs)
                    for step in steps or ()
                    for i in step
                ),
            )
        ):
            return "it gave token ids that the reference does not have"
        if settings.forced_token_ids:
            return (
                None if tokens == list(settings.forced_token_ids) else "it left the forced tokens"
            )
        stopped = cut_at_stop(task.text_of(ids, tokens[:-1]), settings.stop) is not None
        if (
            stopped
            or len(tokens) > settings.max_new_tokens
            or set(tokens[:-1]) & set(task.facts.end_ids)
        ):
            return "it went on past an end token, a stop string or the token limit"
        text = self.oracle.text(ids, tokens, settings)
        ended = tokens[-1] in task.facts.end_ids or text != task.text_of(ids, tokens)
        if not ended and len(tokens) < settings.max_new_tokens:
            return (
                f"it stopped after {len(tokens)} of {settings.max_new_tokens} tokens, for no reason"
            )
        # Engines differ in what they make of half a character.
        if served.text.replace("\ufffd", "") != text.replace("\ufffd", ""):
            return f"its text is {served.text!r:.80}, and its tokens spell {text!r:.80}"
        return None

    def _scores(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> tuple[Arrays, Steps]:
        wanted = self.oracle.own_tokens(ids, tokens, whole=bool(served.prompt_logprobs))
        wanted = np.hstack([wanted, wanted[:, :1]])
        given = (
            (served.prompt_logprobs, len(wanted) - len(tokens)),
            (served.logprobs, len(tokens)),
        )
        rows = [row for steps, count in given for row in [*(steps or []), *[{}] * count][:count]]
        for row, step in zip(wanted, rows, strict=True):
            row[: len(step)] = list(step)[: len(row)]
        return self.oracle.score(ids, tokens, wanted, settings), rows

    def _measure(
        self,
        ids: list[int],
        tokens: list[int],
        settings: Settings,
        served: Generation,
        scores: Arrays,
        rows: Steps,
        rounding: Rounding | None,
    ) -> Iterator[Finding]:
        gaps, start = (
            _gaps(scores, rows, settings.logprobs if served.whole_lists else 0),
            len(rows) - len(tokens),
        )
        parts = (
            (PREFILL, served.prompt_logprobs, 0, start),
            (DECODE, served.logprobs, start, len(served.tokens or ())),
        )
        for part, given, first, count in parts:
            if given and len(given) != count:
                yield fault(part, f"there are {len(given)} {part} logprobs for {count} positions")
            elif given:
                errors, allowed = (
                    gaps[first : first + count],
                    self.tolerances.allowed(part, rounding),
                )
                at = int(np.argmax(errors > allowed))
                where = f"prompt position {at}" if part == PREFILL else f"decoded token {at + 1}"
                message = (
                    f"{part} logprobs differ by {brief(errors.max())} (allowed {brief(allowed)}), "
                    f"first at {where}"
                )
                yield Finding(part, message, float(errors.max()), allowed)
        if not settings.forced_token_ids:
            yield self._choices(
                tokens, settings, scores, 2 * self.tolerances.allowed(DECODE, rounding)
            )

    def _choices(
        self, tokens: list[int], settings: Settings, scores: Arrays, tie: float
    ) -> Finding:
        least = (
            scores["least"] if settings.num_beams == 1 else np.nan_to_num(scores["own"], neginf=0)
        )
        margins = np.nan_to_num(least - scores["own"], nan=np.inf, posinf=np.inf).clip(0)
        if not margins.any():
            return Finding(TEXT, allowed=tie)
        at = int(np.argmax(margins > (tie if margins.max() > tie else 0)))
        ours, theirs = (self._spelt(token) for token in (int(scores["best_id"][at]), tokens[at]))
        if settings.temperature or settings.num_beams > 1:
            message = f"token {at + 1} is {theirs}, which the generation config rules out"
        else:
            verdict = "a fault" if margins[at] > tie else "a near-tie"
            message = (
                f"token {at + 1} is {theirs}, and the reference prefers {ours} by "
                f"{brief(margins[at])}: {verdict}, since rounding explains {brief(tie)}"
            )
        return Finding(TEXT, message, float(margins.max()), tie, tie=True)

    def _by_text(self, ids: list[int], settings: Settings, text: str) -> Finding:
        """With no token ids, follow the reference, and take the other side of each near-tie."""
        oracle, taken, found = self.oracle, list[int](), Finding(TEXT)
        while found.passed:
            left = replace(
                settings,
                max_new_tokens=settings.max_new_tokens - len(taken),
                min_new_tokens=max(settings.min_new_tokens - len(taken), 0),
            )
            over = not left.max_new_tokens or set(taken) & set(oracle.task.facts.end_ids)
            tokens = [
                *taken,
                *([] if over else oracle.generate((*ids, *taken), left)[0].tokens or []),
            ]
            own = oracle.text(ids, tokens, settings)
            if own[:1] == " " != oracle.task.text_of([], tokens)[:1] and text[:1] != " ":
                # An engine that decodes the continuation alone loses this space.
                text = f" {text}"
            if own.rstrip("\ufffd") == text.rstrip("\ufffd"):
                break
            found, taken = self._other_side(ids, tokens, len(taken), settings, text)
            if oracle.task.facts.has_encoder:
                return replace(found, error=math.inf)
        return found

    def _other_side(
        self, ids: list[int], tokens: list[int], fixed: int, settings: Settings, text: str
    ) -> tuple[Finding, list[int]]:
        task, tie = self.oracle.task, 2 * self.tolerances.allowed(DECODE)

        def fits(path: list[int]) -> bool:
            spelt = task.text_of(ids, path).rstrip("\ufffd")
            return spelt == text if path[-1] in task.facts.end_ids else text.startswith(spelt)

        at = next((n for n in range(len(tokens)) if not fits(tokens[: n + 1])), len(tokens) - 1)
        scores = self.oracle.score(ids, tokens, self.oracle.own_tokens(ids, tokens), settings)
        # The served token may be a longer one that starts like the reference's last good one.
        options = [
            (float(scores["wanted"][n, 0] - logprob), [*tokens[:n], other])
            for n in range(max(at - 1, fixed), at + 1)
            for other, logprob in zip(scores["top_ids"][n].tolist(), scores["top"][n], strict=True)
            if other != tokens[n] and fits([*tokens[:n], other])
        ]
        margin, path = min(options, default=(math.inf, tokens))
        rest = text[len(task.text_of(ids, tokens[:at])) :]
        by = f"by {brief(margin)}" if options else "over all its next best"
        verdict = "a fault" if abs(margin) > tie else "a near-tie"
        message = (
            f"at token {at + 1} it goes on {rest!r:.30}, and the reference prefers "
            f"{self._spelt(tokens[at])} {by}: {verdict}, since rounding explains {brief(tie)}"
        )
        return Finding(TEXT, message, abs(margin), tie, tie=True), path

    def _spelt(self, token: int) -> str:
        return f"{self.oracle.task.tokenizer.decode([token])!r} ({token})"


def _gaps(scores: Arrays, rows: Steps, listed: int) -> Array:
    """For each position, the largest error; a best token that the server left out counts too."""
    gaps = np.zeros(len(rows))
    for at, step in enumerate(rows):
        values = np.array(list(step.values()))[: scores["wanted"].shape[1]]
        errors = np.abs(values - scores["wanted"][at, : len(values)]).tolist()
        best = zip(scores["top_ids"][at, :listed].tolist(), scores["top"][at], strict=False)
        lowest = sorted(step.values())[-listed:][0] if step else -math.inf
        errors += [logprob - lowest for token, logprob in best if token not in step]
        gaps[at] = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)
    return gaps
