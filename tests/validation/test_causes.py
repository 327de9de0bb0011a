"""A failure names the causes that the run can see."""

import pytest
import torch

from tests.support import deployments as deploy
from tests.support.faults import FAULTS
from tests.support.modules import normal, script, validate
from tritonproof import replay
from tritonproof import validate as validate_model

BY_INSTANCE = """
def initialize(self, arguments):
    self.bias = np.float32(arguments["model_instance_name"][-1])

def answer(self, feed):
    return {"output": feed["x"] + self.bias}
"""


def test_instances_that_differ_are_named(root):
    ports = {"input": deploy.entries(["x"], "FP32", [4])}
    ports["output"] = deploy.entries(["output"], "FP32", [4])
    deploy.python_model(root, None, BY_INSTANCE, name="m", instance_group=[{"count": 3}], **ports)
    report = validate(lambda x: x + 0, normal(4, 4))
    assert (report.diagnosis["stage"], "3 instances differ" in str(report)) == ("serving", True)
    assert replay("tritonproof-reports/m/case-1.npz").verdict == "fail"


@pytest.mark.usefixtures("in_process")
def test_embedding_that_is_only_scaled_is_named(root):
    script(root, "x", [8])
    report = validate(lambda x: torch.nn.functional.normalize(x, dim=1), normal(4, 8))
    assert "is only scaled" in str(report)
    assert "Only the reference's has a length of 1" in str(report)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_failure_that_only_left_padding_triggers_suggests_the_limit(workshop, root):
    FAULTS["attention_assumes_right_padding"].plant(workshop, root)
    assert "limits: {padding: [right]}" in str(validate_model("qa", reference=workshop.model()))


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_reference_that_refuses_a_shrunk_input_does_not_hide_the_failure(workshop, root):
    from transformers import AutoModelForQuestionAnswering

    def refuse_short(_module, _arguments, given):
        assert given["input_ids"].shape[1] > 3

    reference = AutoModelForQuestionAnswering.from_pretrained(workshop.model())
    reference.register_forward_pre_hook(refuse_short, with_kwargs=True)
    FAULTS["one_weight_in_layer_3"].plant(workshop, root)
    report = validate_model("qa", reference=reference)
    assert (report.diagnosis["stage"], "differs by" in report.summary) == ("export", True)
