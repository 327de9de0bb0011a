"""Stateful models, whether Triton or a script keeps the state."""

import pytest

from tests.support.ensembles.trials import shared_triton
from tests.support.sequences import CORRECT_STATEFUL, OPTIONS, STATE_FAULTS

pytestmark = pytest.mark.slow

# What the report must say.
SIGNS = {
    "config_crosses_states": "look at the `state` entries",
    "script_crosses_states": "first step is right, so its state goes wrong",
    "not_reset_for_a_reused_id": "reset when a sequence starts",
    "leaks_from_an_unfinished_sequence": "The same input passes alone",
    "lost_after_50_steps": "Only past",
    "one_state_for_all_sequences": "different outputs from one time to the next",
}


@pytest.fixture(scope="module")
def triton(workshop, tmp_path_factory):
    with shared_triton(workshop, tmp_path_factory.mktemp("sequences")) as shared:
        yield shared


@pytest.mark.parametrize("name", CORRECT_STATEFUL)
def test_correct_stateful_model_passes(workshop, triton, name):
    CORRECT_STATEFUL[name](workshop, triton.root, name)
    triton.validate(name, **OPTIONS).assert_passed()


@pytest.mark.parametrize("name", STATE_FAULTS)
def test_fault_in_keeping_state_is_caught(workshop, triton, name):
    STATE_FAULTS[name](workshop, triton.root, name)
    # Each step is a request, so shorter sequences save most of the time.
    limits = {} if name == "lost_after_50_steps" else {"max_length": 16}
    report = triton.validate(name, limits=limits, **OPTIONS)
    assert report.exit_code == 1, str(report)
    assert SIGNS[name] in str(report)
