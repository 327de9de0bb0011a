import math

import numpy as np
import pytest

from tritonproof.validation.comparison import Expectation, compare, stray_row
from tritonproof.validation.tolerances import RULES

WANT = np.array([[1.0, 2.0, 3.0]], np.float32)
EXPECTED = Expectation({"y": WANT}, np.array([[True, True, False]]))


@pytest.mark.parametrize(
    ("served", "problem"),
    [
        ({}, "missing"),
        ({"y": WANT[:, :2]}, "has shape [1, 2], not [1, 3]"),
        ({"y": WANT[0]}, "has shape [3]"),
        ({"y": WANT.astype(np.int64)}, "has the type int64"),
        ({"y": np.array([[1, np.nan, 3]])}, "holds NaN"),
        ({"y": np.array([[1, 2, np.nan]])}, "holds NaN"),
        ({"y": np.array([[np.inf, 2, 3]])}, "holds an infinity"),
    ],
)
def test_no_tolerance_excuses_these(served, problem):
    comparison = compare(EXPECTED, served)
    assert problem in comparison.problem
    assert comparison.ratio({"y": 1e30}) == math.inf


def test_only_real_tokens_count():
    assert compare(EXPECTED, {"y": np.array([[1, 2.5, -np.inf]])}).ratio({"y": 0.25}) == 2


def test_text_may_be_any_near_tie_and_nothing_else():
    outputs = {"answer": np.array(["a"]), "answer (near ties)": np.array(['["a", "b"]'])}
    expected = Expectation(outputs, np.ones((1, 1), bool))
    assert compare(expected, {"answer": np.array([[" b"]])}).problem is None
    assert compare(expected, {"answer": np.array(["c"])}).problem == "answer is 'c', not 'a'"


def test_lossy_row_must_be_nearest_to_its_own():
    row = np.zeros((1, 16))
    own, other = (Expectation({"y": row + shift}, row == 0) for shift in (0, 5))
    assert stray_row({"y": row + 2}, own, [own, other]) is None
    assert stray_row({"y": row + 4}, own, [own, other])


def test_tolerance_has_a_floor_and_a_ceiling():
    rule = RULES["fp32"]
    assert rule.allowed(1e-5, scale=10) == pytest.approx(rule.multiple * 1e-5)
    assert (rule.allowed(0, 10), rule.reason(0, 10)) == (10 * rule.floor, "the fp32 floor")
    assert (rule.allowed(1, 10), rule.reason(1, 10)) == (10 * rule.ceiling, "the fp32 ceiling")
