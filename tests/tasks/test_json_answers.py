"""Answers in JSON: right ones in any usual shape pass, and no value in them is passed over."""

import json

import numpy as np
import pytest
from scipy.special import expit, softmax

from tritonproof.tasks.finishing.items import judge_items
from tritonproof.tasks.finishing.readings import READINGS, Logits

NAMES = ["no", "maybe", "yes"]
LOGITS = [0.5, -1.0, 2.0]
NO, MAYBE, YES = softmax(LOGITS).tolist()
ALONE = dict(zip(NAMES, expit(LOGITS).tolist(), strict=True))


def judged(answer, kind="exclusive", logits=LOGITS):
    scoring = expit if kind == "independent" else lambda values: softmax(values, axis=-1)
    given = Logits(np.array([logits]), NAMES, scoring, kind, 1e-3, texts=[np.array(["a film"])])
    _, right = READINGS["ranked-json"].make(given, 1)
    verdict = judge_items(json.dumps(answer), json.loads(right.item()))
    if verdict.problem:
        return "wrong"
    return sorted({each.path for each in verdict.unknown if not each.is_explained})


@pytest.mark.parametrize(
    "answer",
    [
        {"label": "yes", "score": YES},
        [[{"label": "yes", "score": YES}, {"label": "no", "score": NO}]],
        {"no": NO, "maybe": MAYBE, "yes": YES},
        [{"no": 0.5, "maybe": -1.0, "yes": 2.0}],
        [NO, MAYBE, YES],
        ["yes", round(YES, 2)],
        [["yes", YES], ["no", NO]],
        ["yes"],
        {"sentiment": "yes", "certainty": YES, "input": "a film", "class_number": 2},
        {"label": "yes", "probabilities": [NO, MAYBE, YES], "logits": LOGITS},
        {"label": "yes", "scores": {"no": NO, "maybe": MAYBE, "yes": YES}},
        {"labels": ["yes", "no", "maybe"], "scores": [YES, NO, MAYBE]},
        {"predictions": [{"label": "yes", "logit": 2.0}], "count": 1, "errors": []},
    ],
    ids=json.dumps,
)
def test_right_answer_passes_with_nothing_left_over(answer):
    assert judged(answer) == []


@pytest.mark.parametrize(
    "answer",
    [
        {"label": "no", "score": NO},
        {"label": "yes", "conf": 0.5},
        {"label": "yes", "probabilities": [YES, MAYBE, NO]},
        {"label": "yes", "scores": {"no": MAYBE, "maybe": NO, "yes": YES}},
        {"no": YES, "maybe": MAYBE, "yes": NO},
        {"labels": ["yes", "no"], "scores": [YES, MAYBE]},
        {"label": "no", "probabilities": [NO, MAYBE, YES]},
        {"sentiment": "no"},
        {"error": "out of luck"},
        [],
        {},
    ],
    ids=json.dumps,
)
def test_wrong_answer_fails(answer):
    assert judged(answer) == "wrong"


@pytest.mark.parametrize(
    ("answer", "path"),
    [
        ({"label": "yes", "certainty": 0.5}, ".certainty"),
        ({"label": "yes", "meta": {"took_ms": 3.5}}, ".meta.took_ms"),
        ({"results": [{"label": "yes"}], "took_ms": 3.5}, ".took_ms"),
        ({"label": "yes", "spread": [0.1, 0.2, 0.7]}, ".spread"),
        ({"label": "yes", "text": "another film"}, ".text"),
        (["yes", 0.5], ".1"),
    ],
    ids=str,
)
def test_value_that_is_nothing_of_the_references_is_named(answer, path):
    assert judged(answer) == [path]


@pytest.mark.parametrize(
    ("answer", "logits", "outcome"),
    [
        (["no", "yes"], LOGITS, []),
        (ALONE, LOGITS, []),
        ({"no": ALONE["no"], "yes": ALONE["yes"]}, LOGITS, []),
        ([], [-1, -2, -3], []),
        ({"labels": []}, [-1, -2, -3], []),
        ([{"label": "yes", "score": ALONE["yes"]}], LOGITS, "wrong"),
        (NAMES, LOGITS, "wrong"),
        ([], LOGITS, "wrong"),
        ({"labels": ["yes"], "all": ALONE}, LOGITS, "wrong"),
    ],
    ids=str,
)
def test_every_label_above_the_threshold_must_be_given(answer, logits, outcome):
    assert judged(answer, "independent", logits) == outcome
