"""Stopping the data check once its verdict is decided."""

import numpy as np
import pytest

import tritonproof
from tests.support.simulation import WORLDS, early_share, early_verdict
from tritonproof import InputError
from tritonproof.validation.quality.early_stop import RunningScores, drawn_order


@pytest.mark.parametrize("world", WORLDS)
def test_many_looks_do_not_pass_a_model_just_under_the_margin(world):
    assert early_share(world, 240, 0.949, 0.95, "pass", trials=100) <= 0.05


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(("ratio", "verdict"), [(0.995, "pass"), (0.8, "fail")])
def test_clear_case_is_decided_on_a_fifth_of_the_data(world, ratio, verdict):
    found, seen = early_verdict(np.random.default_rng(0), world, 2000, ratio, 0.95)
    assert (found, seen <= 400) == (verdict, True)


def test_large_clusters_that_are_right_do_not_hide_small_ones_that_are_wrong():
    sizes = np.array([8] * 400 + [1] * 400)
    served = np.where(sizes > 1, sizes, 0.55)
    assert served.sum() / sizes.sum() == pytest.approx(0.95)
    passes = 0
    for seed in range(40):
        order = drawn_order(sizes, np.random.default_rng([seed, 4]))
        looks = (order[:count] for count in range(20, 801, 20))
        scores = (RunningScores(sizes[n], served[n], sizes[n], sizes.sum()) for n in looks)
        passes += any(each.verdict(0.951) == "pass" for each in scores)
    assert passes <= 2


def test_interval_holds_the_share_that_was_seen():
    served = (np.arange(400) % 50 > 0).astype(float)
    parity = RunningScores(np.ones(400), served, np.ones(400), 10_000).parity(0.9)
    assert 0.9 <= parity.low < parity.ratio == 0.98 < parity.high < 1.05


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_quantised_model_passes_on_part_of_the_data_and_says_so(deploy):
    deploy("sentiment", precision="int8")
    report = tritonproof.validate("m", data="generated", limit=2000, margin=0.8, stop_early=True)
    assert (report.verdict, 0 < report.examples <= 400) == ("pass", True), report
    assert f"{2000 - report.examples:,} of 2,000 examples" in str(report)


@pytest.mark.usefixtures("in_process")
def test_model_that_must_match_every_answer_is_compared_on_all_of_them(deploy, workshop):
    deploy("sentiment")
    options = {"data": "generated", "limit": 150, "stop_early": True}
    assert tritonproof.validate("m", **options).examples == 150
    with pytest.raises(InputError, match="--teacher"):
        tritonproof.validate("m", teacher=workshop.tiny("sentiment"), **options)
