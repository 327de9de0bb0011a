"""Figures in a report say only what can be true."""

from pathlib import Path

import pytest

from tritonproof import Report
from tritonproof.reports import folder
from tritonproof.validation.quality.scores import ScorePairs, parity_check


def judged(reference, served):
    scores = ScorePairs("cosine", reference, served, range(len(served)))
    return parity_check("quality", "reference", scores, 0.99)


def test_interval_of_an_agreement_ends_at_one():
    result = judged([1.0] * 12, [0.999] * 12)
    assert (result.status, result.figures["interval"][1]) == ("inconclusive", 1)
    assert " to 1.000;" in result.detail


def test_interval_over_a_score_near_zero_has_no_upper_end():
    result = judged([0.05] + [0.0] * 11, [0.05] + [0.0] * 11)
    assert (result.status, result.figures["interval"][1]) == ("inconclusive", None)
    assert "with no useful upper end" in result.detail


def test_served_model_may_still_beat_an_imperfect_reference():
    result = judged([1, 1, 1, 0] * 100, [1] * 400)
    low, high = result.figures["interval"]
    assert (result.status, 1 < low < result.figures["ratio"] <= high) == ("pass", True)


@pytest.mark.parametrize(
    ("error", "allowed", "words"),
    [
        (2.0, 6.2e-5, "32,258x the tolerance"),
        (1.01, 1.0, "over the tolerance"),
        (1.0, 0.0, "over the tolerance"),
        (1e-6, 2e-5, "margin 20x"),
    ],
)
def test_only_an_error_within_its_tolerance_has_a_margin(error, allowed, words):
    tolerance = {"error": error, "allowed": allowed, "margin": allowed / error, "reason": "why"}
    report = Report("m", "fail", "it differs", tolerances={"logits": tolerance})
    folder.write(report, Path("out").absolute())
    page = Path("out/report.html").read_text().partition("</style>")[2]
    for text in (str(report), page):
        assert (words in text, "margin" in text.lower()) == (True, error < allowed)
