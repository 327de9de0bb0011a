"""The checks of raw inputs and of state each fail by name."""

import pytest

import tritonproof
from tests.support import sequences
from tests.support.ensembles.trials import shared_triton
from tests.support.modules import failed

pytestmark = pytest.mark.slow

SHORT = {"limits": {"max_length": 8}}


def test_empty_text_fails_preprocessing(workshop, root):
    with shared_triton(workshop, root) as triton:
        assert "preprocessing" in failed(triton.validate_fault("refuses_empty_text")[0])


@pytest.mark.parametrize(
    ("fault", "check"),
    [("config_crosses_states", "states"), ("leaks_from_an_unfinished_sequence", "unfinished")],
)
def test_fault_in_state_fails_its_check_and_replays(workshop, root, fault, check):
    sequences.STATE_FAULTS[fault](workshop, root, "m")
    report = tritonproof.validate("m", **sequences.OPTIONS, **SHORT)
    assert check in failed(report)
    assert tritonproof.replay("tritonproof-reports/m/case-1.npz").verdict == "fail"
