"""Stateful models, whether Triton or a script keeps the state."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.ensembles.trials import shared_triton
from tests.support.modules import statuses
from tests.support.sequences import CORRECT_STATEFUL, OPTIONS, STATE_FAULTS, build, in_triton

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


@pytest.mark.parametrize(("keeps_state", "status"), [(True, "pass"), (False, "fail")])
def test_flat_perf_analyzer_file_is_one_sequence(workshop, triton, keeps_state, status):
    module, _ = build()
    level = trend = torch.zeros(1, 4)
    file = {"data": [], "validation_data": []}
    for reading in torch.arange(44.0).sin().reshape(11, 1, 4):
        step = module(reading, level, trend)
        if keeps_state:
            level, trend = step["next_level"], step["next_trend"]
        file["data"].append({"reading": reading[0].tolist()})
        file["validation_data"].append({"forecast": step["forecast"][0].tolist()})
    Path("flat.json").write_text(json.dumps(file))
    in_triton()(workshop, triton.root, f"flat_{status}")
    report = triton.validate(
        f"flat_{status}", data="flat.json", limits={"max_length": 16}, **OPTIONS
    )
    assert statuses(report)["validation-data"] == status, str(report)
