"""Judge a generation for which the engine gave only text, and no token ids."""

import math
from dataclasses import replace

from tritonproof.decoding.settings import Settings
from tritonproof.reports.wording import brief
from tritonproof.validation.comparison import Difference
from tritonproof.validation.generation.reference import TEXT, GenerationReference


def follow_text(
    reference: GenerationReference, ids: list[int], settings: Settings, text: str, tie: float
) -> Difference:
    """Follow the reference's own text, taking the other side of each near-tie within `tie`."""
    task = reference.task
    taken: list[int] = []
    found = Difference(TEXT)
    while found.passed:
        left = replace(
            settings,
            max_new_tokens=settings.max_new_tokens - len(taken),
            min_new_tokens=max(settings.min_new_tokens - len(taken), 0),
        )
        over = not left.max_new_tokens or set(taken) & set(task.facts.end_ids)
        rest = [] if over else reference.generate((*ids, *taken), left)[0].tokens or []
        tokens = [*taken, *rest]
        own = reference.text(ids, tokens, settings)
        if own[:1] == " " != task.text_of([], tokens)[:1] and text[:1] != " ":
            # An engine that decodes the continuation alone loses this space.
            text = f" {text}"
        if own.rstrip("\ufffd") == text.rstrip("\ufffd"):
            break
        found, taken = _other_side(reference, ids, tokens, len(taken), settings, text, tie)
        if task.facts.has_encoder:
            return replace(found, error=math.inf)
    return found


def _other_side(
    reference: GenerationReference,
    ids: list[int],
    tokens: list[int],
    fixed: int,
    settings: Settings,
    text: str,
    tie: float,
) -> tuple[Difference, list[int]]:
    """Find where the text leaves `tokens`, and the likeliest tokens that spell it up to there."""
    task = reference.task

    def fits(path: list[int]) -> bool:
        spelt = task.text_of(ids, path).rstrip("\ufffd")
        return spelt == text if path[-1] in task.facts.end_ids else text.startswith(spelt)

    at = next((n for n in range(len(tokens)) if not fits(tokens[: n + 1])), len(tokens) - 1)
    scores = reference.score(ids, tokens, reference.own_tokens(ids, tokens), settings)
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
        f"{reference.spelt(tokens[at])} {by}: {verdict}, since rounding explains {brief(tie)}"
    )
    return Difference(TEXT, message, abs(margin), tie, near_tie=True), path
