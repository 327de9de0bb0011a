"""A large value in an output must not hide an error in a small one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonproof
from tests.support.modules import normal, script, validate
from tritonproof.core.precisions import PRECISIONS
from tritonproof.validation import golden
from tritonproof.validation.tolerances import Rounding, Tolerances

SCALES = [6e4, 6e4, 6e4, 6e4, 1]
BOXES = f"(np.float32({SCALES}) / (1 + np.exp(-x)) + np.float32([0, 0, 0, 0, %s]))"
MASKED = "np.where(x > 0, np.float32(-1e9), 3 * x + np.float32(%s))"
OUTPUTS = {
    "boxes": (lambda x: torch.sigmoid(x) * x.new_tensor(SCALES), BOXES, 0.07),
    "masked logits": (lambda x: (3 * x).masked_fill(x > 0, -1e9), MASKED, 0.3),
}


@pytest.mark.parametrize("kind", ["boxes", pytest.param("masked logits", marks=pytest.mark.slow)])
@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_small_error_fails_beside_large_values_in_a_run_a_case_and_a_golden_file(root, kind):
    function, expression, error = OUTPUTS[kind]
    script(root, expression % 0, [5])
    report = validate(function, normal(8, 5), golden="g.json", update_golden=True)
    assert report.verdict == "pass", str(report)

    script(root, expression % error, [5])
    report = validate(function, normal(8, 5), golden="g.json")
    failed = {check["name"] for check in report.checks if check["status"] == "fail"}
    assert ({"values", "data", "golden"} <= failed, f"by {error}" in report.summary) == (True, True)
    assert tritonproof.replay("tritonproof-reports/m/case-1.npz").verdict == "fail"


@pytest.mark.usefixtures("in_process")
def test_kernel_that_flushes_a_saturated_sigmoid_is_honest(root):
    script(root, "np.float32(6e4) * ((1 + np.tanh(4 * x)) / 2)", [5])
    report = validate(lambda x: 6e4 * torch.sigmoid(8 * x), normal(8, 5))
    assert report.verdict == "pass", str(report)


@pytest.mark.usefixtures("in_process")
def test_randomness_in_the_small_values_of_a_reference_is_noticed(root):
    script(root, MASKED % 0, [5])
    report = validate(lambda x: (3 * x + torch.rand_like(x)).masked_fill(x > 0, -1e9), normal(8, 5))
    assert "changes from run to run" in report.summary


@given(st.sampled_from(["fp32", "fp16"]), st.integers(0, 1000), st.floats(1e-3, 1e3))
def test_values_of_one_scale_keep_one_tolerance_down_to_zero(name, seed, scale):
    random, precision = np.random.default_rng(seed), PRECISIONS[name]
    values, noise = scale * random.normal(size=(2, 4000))
    noise *= precision.floor / 10
    tolerances = Tolerances(precision, {}, {"y": Rounding.of(values[:400], abs(noise[:400]))})
    assert (abs(noise) <= tolerances.curves["y"].at(values)).mean() > 0.995
    assert tolerances.curves["y"].at(values).max() == tolerances.allowed("y")


def test_golden_file_with_other_output_names_fails():
    def answer(name):
        return golden.Answer(None, "2 dimensions", {name: np.array([1, 2])})

    entry = golden.Entry(id="1", input="", prediction="2 dimensions", values={"embedding": [1, 2]})
    recorded = golden.Golden.model_construct(format_version=3, examples=[entry], allowed={})
    assert golden.compare(recorded, [answer("embedding")]).status == "pass"
    assert "+ outputs hidden" in golden.compare(recorded, [answer("hidden")]).figures["diff"]
