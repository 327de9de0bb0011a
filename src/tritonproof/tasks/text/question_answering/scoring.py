"""Score answers by exact match and F1, under the rules of SQuAD's official scorers."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def score_answer(prediction: str, answers: Sequence[str], version_2: bool) -> dict[str, float]:
    """Return the exact match and F1 of a prediction against the best of the right answers.

    The two official scorers differ on answers with no words left: only v2 lets them earn F1.
    """
    predicted = _words(prediction)
    truths = [_words(answer) for answer in answers]
    if version_2:
        truths = [truth for truth in truths if truth] or [[]]
    exact = float(predicted in truths)
    if version_2 and not predicted:
        return {"exact_match": exact, "f1": exact}
    return {"exact_match": exact, "f1": max(_f1(predicted, truth) for truth in truths)}


def _f1(predicted: list[str], truth: list[str]) -> float:
    shared = (Counter(predicted) & Counter(truth)).total()
    return 2 * shared / (len(predicted) + len(truth)) if shared else 0.0
