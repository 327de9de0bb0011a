import pytest

from tests.support.simulation import WORLDS, verdict_share
from tritonproof.validation.quality.statistics import PairedScores


def perfect(count, per_cluster=1):
    return PairedScores([1] * count, [1] * count, [n // per_cluster for n in range(count)])


def test_with_no_disagreement_the_bound_is_clopper_pearson():
    parity = perfect(12).parity(0.99)
    assert (parity.ratio, parity.verdict) == (1, "inconclusive")
    assert parity.low == pytest.approx(0.025 ** (1 / 12), abs=0.02)


def test_estimate_of_examples_is_enough_and_not_lavish():
    needed = perfect(12).examples_needed(0.99)
    assert perfect(needed).parity(0.99).verdict == "pass"
    assert perfect(needed // 2).parity(0.99).verdict == "inconclusive"


def test_questions_on_one_passage_count_as_one():
    assert perfect(500).parity(0.99).verdict == "pass"
    assert perfect(500, per_cluster=10).parity(0.99).verdict == "inconclusive"


def test_clear_loss_fails_and_zero_against_zero_does_not_pass():
    assert PairedScores([1] * 12, [0] * 12, range(12)).parity(0.99).verdict == "fail"
    assert PairedScores([0] * 900, [0] * 900, range(900)).parity(0.5).verdict == "inconclusive"


@pytest.mark.parametrize("clusters", [12, 240])
@pytest.mark.parametrize("world", WORLDS)
def test_model_just_below_the_margin_seldom_passes(world, clusters):
    assert verdict_share(world, clusters, 0.949, 0.95, "pass", trials=200) <= 0.05


def test_good_model_passes_given_enough_data():
    assert verdict_share("both ways", 400, 1.0, 0.95, "pass", trials=40) > 0.9
