import math

import numpy as np
import pytest

from tritonproof.core.precisions import PRECISIONS
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs, stray_row
from tritonproof.validation.tolerances import Rounding, Tolerances

FP32 = PRECISIONS["fp32"]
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
    comparison = compare_outputs(EXPECTED, served)
    assert problem in comparison.problem
    assert comparison.ratio(Tolerances(FP32, {"y": 1e30})) == math.inf


def test_only_real_tokens_count():
    assert (
        compare_outputs(EXPECTED, {"y": np.array([[1, 2.5, -np.inf]])}).ratio(
            Tolerances(FP32, {"y": 0.25})
        )
        == 2
    )


def test_text_may_be_any_near_tie_and_nothing_else():
    outputs = {"answer": np.array(["a"]), "answer (near ties)": np.array(['["a", "b"]'])}
    expected = Expectation(outputs, np.ones((1, 1), bool))
    assert compare_outputs(expected, {"answer": np.array([[" b"]])}).problem is None
    assert (
        compare_outputs(expected, {"answer": np.array(["c"])}).problem == "answer is 'c', not 'a'"
    )


def test_lossy_row_must_be_nearest_to_its_own():
    row = np.zeros((1, 16))
    own, other = (Expectation({"y": row + shift}, row == 0) for shift in (0, 5))
    assert stray_row({"y": row + 2}, own, [own, other], {}) is None
    assert stray_row({"y": row + 4}, own, [own, other], {})


def test_tolerance_has_a_floor_and_a_ceiling():
    def judged(error):
        tolerances = Tolerances(FP32, {}, {"y": Rounding(error, scale=10)})
        return tolerances.allowed("y"), tolerances.reason("y", tolerances.allowed("y"))

    assert judged(1e-5)[0] == pytest.approx(FP32.multiple * 1e-5)
    assert judged(0) == (10 * FP32.floor, "the fp32 floor")
    assert judged(1) == (10 * FP32.ceiling, "the fp32 ceiling")
