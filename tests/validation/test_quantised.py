"""An int8 model is held to its reference at the noise of quantisation, and not only to itself."""

import numpy as np
import onnx
import pytest
import torch

import tritonproof
from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.modules import failed, graph_of, normal, statuses, validate
from tritonproof import InputError
from tritonproof.formats.onnx.artifact import onnx_artifacts
from tritonproof.model_repository.layout import ModelFolder

CLASSIFIER = """
def infer(self, feed):
    return {"logits": self.session.run(None, feed)[0]}
"""
REVERSED = """
def answer_all(self, feeds):
    answers = [self.answer(feed) for feed in feeds]
    alike = [n for n, answer in enumerate(answers) if len(answer["logits"]) == 1]
    return [answers[dict(zip(alike, alike[::-1])).get(n, n)] for n in range(len(answers))]
"""


@pytest.fixture
def graph(workshop):
    return onnx.load(workshop.export_of("sentiment", precision="int8") / "m/1/model.onnx")


@pytest.fixture
def judge(workshop):
    options = {"reference": workshop.tiny("sentiment"), "precision": "int8", "margin": 0.5}
    return lambda command=tritonproof.validate, **more: command("m", **options | more)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_positions_frozen_past_the_data_fail_and_the_honest_file_passes(root, graph, judge):
    def frozen(table):
        table[40:] = table[39]
        return table

    deploy.onnx_model(root, graph, "m")
    report = judge()
    assert (report.verdict, statuses(report)["dequantised"]) == ("pass", "pass"), str(report)
    deploy.onnx_model(root, surgery.change_tensor(graph, "position_embeddings.weight", frozen), "m")
    report = judge(limit=2)
    assert (failed(report), report.diagnosis["stage"]) == ({"dequantised"}, "export")
    assert report.diagnosis["trigger"].startswith("Only past 39 tokens")


@pytest.mark.slow
def test_wrong_weights_with_no_file_at_hand_fail_at_the_noise_and_replay(
    workshop, root, graph, judge
):
    deploy.onnx_model(root, graph, "m")
    with tritonproof.serve() as server:
        url = f"grpc://{server.grpc_address}"
        assert judge(url=url).verdict == "pass"
        report = judge(url=url, reference=workshop.tiny("sentiment", seed=1))
        assert ("lengths" in failed(report), "noise of a quantised" in str(report)) == (True, True)
        assert tritonproof.replay("tritonproof-reports/m/case-1.npz", url=url).verdict == "fail"


@pytest.mark.slow
def test_swapped_responses_of_a_classifier_fail(root, graph, judge):
    output = deploy.entries(["logits"], "FP32", [2])
    deploy.python_model(root, graph, CLASSIFIER, REVERSED, name="m", output=output)
    assert "concurrency" in failed(judge())


@pytest.mark.slow
def test_bench_holds_int8_to_the_reference_and_not_only_to_its_own_file(
    workshop, root, graph, judge
):
    deploy.onnx_model(root, graph, "m")
    load = {"clients": 1, "request_types": "sync", "window": 0.05, "max_windows": 3}
    assert judge(tritonproof.bench, benchmark=load).verdict == "pass"
    other = workshop.tiny("sentiment", seed=1)
    assert "under-load" in failed(judge(tritonproof.bench, benchmark=load, reference=other))


def test_file_that_is_not_quantised_is_refused_whatever_its_name(workshop, root):
    deploy.onnx_model(
        root, onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx"), "openvino-or-tensorrt"
    )
    with (root / "openvino-or-tensorrt/config.pbtxt").open("a") as config:
        config.write('\nname: "openvino-or-tensorrt"')
    with pytest.raises(InputError, match="is not quantised"):
        tritonproof.validate(
            "openvino-or-tensorrt", reference=workshop.tiny("sentiment"), precision="int8"
        )


def test_plain_file_may_be_int8_under_an_accelerator_that_quantises(workshop, root):
    accelerators = {"cpu_execution_accelerator": [{"name": "openvino"}]}
    optimization = {"execution_accelerators": accelerators}
    deploy.onnx_model(
        root,
        onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx"),
        "m",
        optimization=optimization,
    )
    [artifact] = onnx_artifacts(ModelFolder(root, "m"), 1)
    scheme = artifact.quantisation()
    assert scheme.is_quantised
    assert scheme.may_clip


@pytest.mark.slow
def test_loss_that_comes_from_batching_is_named(root, tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 16)]
    module = torch.nn.Sequential(*layers)
    rows = normal(200, 16) * np.where(np.arange(200) % 8, 1, 50)[:, None]
    graph = graph_of(module, rows, tmp_path / "own", precision="int8")
    deploy.onnx_model(root, graph, "m")
    report = validate(module, rows, precision="int8", margin=0.97)
    assert ("quality" in failed(report), "comes from batching" in str(report)) == (True, True)
    deploy.onnx_model(root, graph, "m", max_batch_size=1, dynamic_batching=None)
    report = validate(module, rows, precision="int8", margin=0.95)
    assert report.verdict == "pass", str(report)


@pytest.mark.slow
def test_accepted_doubt_about_a_later_precision_leaves_the_verdict_a_pass(workshop):
    options = {"data": "generated", "limit": 4, "margin": 0.99, "accept_inconclusive": True}
    report = tritonproof.check(workshop.tiny("sentiment"), precisions=["fp32", "int8"], **options)
    assert (report.verdict, "Too few to tell" in " ".join(report.notes)) == ("pass", True), report
