"""Stateful models, whether Triton or a script keeps the state."""

import pytest

import tritonproof
from tests.support.ensembles.trials import shared_triton
from tests.support.sequences import CORRECT_STATEFUL, OPTIONS, STATE, STATE_FAULTS
from tritonproof.model_repository import config as configs

pytestmark = pytest.mark.slow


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
    report = triton.validate(name, **OPTIONS)
    assert report.exit_code == 1, str(report)


def test_check_exports_a_module_with_implicit_state(root):
    tritonproof.check(OPTIONS["reference"], name="m", state=STATE).assert_passed()
    states = configs.parse((root / "m/config.pbtxt").read_text())["sequence_batching"]["state"]
    assert {state["input_name"]: state["output_name"] for state in states} == STATE
