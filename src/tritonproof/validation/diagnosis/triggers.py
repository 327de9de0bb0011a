"""Find the simplest condition that tells failing requests from passing ones."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

from tritonproof.core.constants import Constant, bound_near
from tritonproof.tasks.codec import BatchTraits
from tritonproof.validation.request_log import Observation

# Of the requests that meet a condition, this share must fail. Small errors can slip under.
_PRECISION = 0.8
# Nobody would cut their inputs shorter than this to get a pass.
_USEFUL_LENGTH = 32
_PADDINGS = {"left": "left padding", "holes": "holes in the mask", "right": "right padding"}
_SUBJECTS = ("length", "batch size", "padding")


@dataclass(frozen=True)
class _Condition:
    text: str
    subjects: tuple[str, ...]
    holds: Callable[[BatchTraits], bool]
    # Where its bound is written.
    constant: Constant | None = None


def describe_trigger(
    observations: Sequence[Observation], culprit: str | None, constants: Sequence[Constant] = ()
) -> str:
    """Say in a sentence which requests fail.

    `culprit` is the one value that is left in the shrunk input, if only one is.
    """
    failing = [seen.traits for seen in observations if not seen.passed]
    share = len(failing) / len(observations)
    right_at = {seen.traits.length for seen in observations if seen.passed}
    wrong_at = {traits.length for traits in failing}
    if (
        len(right_at) == 1
        and len(wrong_at) > 2
        and min(wrong_at) < min(right_at)
        and not right_at & wrong_at
    ):
        return f"It is right only at a length of {min(right_at)}, as if that were frozen in it."
    if share >= 0.9:
        return f"On {'every' if share == 1 else 'nearly every'} input."

    def precision(conditions: Sequence[_Condition]) -> float:
        matching = sum(all(c.holds(seen.traits) for c in conditions) for seen in observations)
        return len(failing) / matching if matching < len(observations) else 0

    necessary = [c for c in _conditions(failing, right_at, constants) if all(map(c.holds, failing))]
    for size in (1, 2):
        best = max(combinations(necessary, size), key=precision, default=())
        if best and precision(best) >= max(_PRECISION, (1 + share) / 2):
            trigger = f"Only {' and '.join(c.text for c in best)}."
            origins = (c.constant.origin for c in best if c.constant)
            return " ".join([trigger, *_what_makes_no_difference(best), *origins])
    if kinds := _failing_kinds(observations):
        *others, last = (f"'{kind}'" for kind in kinds)
        listed = f"{', '.join(others)} or {last}" if others else last
        return f"Only with inputs of the kind {listed}."
    if culprit and share < 0.5:
        return f"Only with certain values, such as {culprit}."
    return f"On {share:.0%} of the inputs, with no pattern in length, batch size or padding."


def _what_makes_no_difference(conditions: Sequence[_Condition]) -> Iterator[str]:
    named = {subject for condition in conditions for subject in condition.subjects}
    rest = [subject for subject in _SUBJECTS if subject not in named]
    if named and rest:
        verb = "makes" if len(rest) == 1 else "make"
        yield f"{' and '.join(rest).capitalize()} {verb} no difference."


def limit_hints(observations: Sequence[Observation]) -> Iterator[str]:
    """Suggest the `limits` that would rule out every failure, if the clients keep to them."""
    failing = [seen.traits for seen in observations if not seen.passed]
    passing = [seen.traits for seen in observations if seen.passed]
    shortest = min(traits.length for traits in failing)
    if passing and (kinds := ", ".join(_failing_kinds(observations))):
        yield f"If no client sends that, put in a spec: 'limits: {{exclude: [{kinds}]}}'."
    elif all(traits.padding - {"right"} for traits in failing):
        yield "If your clients pad only on the right, put in a spec: 'limits: {padding: [right]}'."
    elif passing and max(traits.length for traits in passing) < shortest > _USEFUL_LENGTH:
        longest = max(traits.length for traits in passing)
        yield f"If no input is longer, say so in a spec: 'limits: {{max_length: {longest}}}'."


def _failing_kinds(observations: Sequence[Observation]) -> list[str]:
    """Return a few kinds of raw input that never pass, if every failure is of one of them."""
    passing = frozenset().union(*(seen.traits.kinds for seen in observations if seen.passed))
    left = [seen.traits.kinds - passing for seen in observations if not seen.passed]
    if not all(left):
        return []
    kinds = []
    while left:
        [(kind, _)] = Counter(kind for each in left for kind in sorted(each)).most_common(1)
        kinds.append(kind)
        left = [each for each in left if kind not in each]
    return sorted(kinds)


def _conditions(
    failing: Sequence[BatchTraits], right_at: Collection[int], constants: Sequence[Constant]
) -> Iterator[_Condition]:
    shortest, longest = min(t.length for t in failing), max(t.length for t in failing)
    fewest, most = min(t.rows for t in failing), max(t.rows for t in failing)
    kinds = frozenset(
        kind
        for kind in _PADDINGS
        if any(min(t.padding, key=_rank, default="") == kind for t in failing)
    )
    named = " or ".join(text for kind, text in _PADDINGS.items() if kind in kinds)
    named = "rows of unlike length" if failing[0].is_text else named
    smallest = min(t.rows * t.length for t in failing)
    unit = failing[0].unit
    length, rows, padding = ((subject,) for subject in _SUBJECTS)
    yield _Condition(
        f"with {'padding' if len(kinds) == len(_PADDINGS) else named}",
        padding,
        lambda t: bool(t.padding & kinds),
    )
    for kind in sorted(frozenset.intersection(*(t.kinds for t in failing))):
        yield _Condition(f"with inputs of the kind '{kind}'", (), partial(_is_of_kind, kind))
    yield _Condition("with no padding", padding, lambda t: not t.padding)
    # Nothing is said of the lengths between the two that were tried.
    right = max((each for each in right_at if each < shortest), default=shortest - 1)
    constant = bound_near(right, constants)
    right = int(constant.value) if constant else right
    bound = f"past {right:,} {unit}"
    if right < shortest - 1:
        bound += f" (the shortest to fail has {shortest:,})"
    yield _Condition(bound, length, lambda t: t.length >= shortest, constant)
    yield _Condition(f"at a length of {longest} or less", length, lambda t: t.length <= longest)
    yield _Condition(f"in batches of {fewest} or more", rows, lambda t: t.rows >= fewest)
    yield _Condition(
        f"in batches of {most} or fewer" if most > 1 else "in batches of 1",
        rows,
        lambda t: t.rows <= most,
    )
    yield _Condition(
        f"in batches of {smallest:,} {unit} or more",
        length + rows,
        lambda t: t.rows * t.length >= smallest,
    )


def _is_of_kind(kind: str, traits: BatchTraits) -> bool:
    return kind in traits.kinds


def _rank(kind: str) -> int:
    """A fixed length adds right padding to everything, so the rarer kinds speak first."""
    return list(_PADDINGS).index(kind)
