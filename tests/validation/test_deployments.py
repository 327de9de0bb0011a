"""Models made elsewhere, declared limits, lossy models, and references that are not plain."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.deployments import entries
from tests.support.faults import FAULTS
from tritonproof import InputError
from tritonproof.formats.onnx import artifact
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.serving.managed import ManagedServer


@pytest.fixture
def validate(workshop):
    return lambda **options: tritonproof.validate("qa", **{"reference": workshop.model()} | options)


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_positional_names_need_a_map_and_a_wrong_map_is_blamed(workshop, root, validate):
    names = {name: f"input_{n}" for n, name in enumerate(deploy.TOKENS)}
    names |= {name: f"output_{n}" for n, name in enumerate(deploy.LOGITS)}
    deploy.onnx_model(root, surgery.rename(workshop.graph(), **names))
    with pytest.raises(InputError, match="Cannot tell which input"):
        validate()
    assert validate(name_map=names).verdict == "pass"
    report = validate(name_map=names | {"start_logits": "output_1", "end_logits": "output_0"})
    assert (report.diagnosis["stage"], "Check the name map" in str(report)) == ("config", True)


@pytest.mark.usefixtures("in_process")
def test_declared_limits_are_respected_and_shown(workshop, root, validate):
    FAULTS["attention_assumes_right_padding"].plant(workshop, root)
    report = validate(limits={"padding": "right", "max_length": 128})
    assert report.verdict == "pass"
    assert "declared limits: padding right; max_length 128" in str(report)
    assert max(seen["length"] for seen in report.observations) == 128


@pytest.mark.usefixtures("in_process")
def test_model_that_takes_no_padding_gets_none(workshop, root, validate):
    FAULTS["no_padding_branch_frozen"].plant(workshop, root)
    report = validate(limits={"padding": []})
    assert (report.verdict, statuses(report)["padding"]) == ("pass", "skipped")


def test_probes_reach_both_ends_and_merging_is_confirmed(exported, validate):
    report = validate()
    probes = [seen for seen in report.observations if seen["check"] != "data"]
    assert {1, 512} <= {seen["length"] for seen in probes}
    assert {seen["rows"] for seen in probes} == set(range(1, 17))
    assert {"rows": 16, "length": 512}.items() <= max(
        probes, key=lambda s: s["rows"] * s["length"]
    ).items()
    assert next(check["merged"] for check in report.checks if check["name"] == "concurrency") > 0


@pytest.mark.slow
def test_report_says_when_nothing_was_merged_and_shed_requests_are_sent_again(
    workshop, root, validate
):
    queue = {"default_queue_policy": {"max_queue_size": 1}}
    deploy.onnx_model(root, workshop.graph(), max_batch_size=1, dynamic_batching=queue)
    report = validate()
    assert (report.verdict, "no requests were merged" in str(report)) == ("pass", True)


@pytest.mark.usefixtures("in_process")
def test_declared_precision_and_overrides_set_the_tolerance(workshop, root, validate):
    FAULTS["tf32_products"].plant(workshop, root)
    report = validate(precision="tf32", tolerances={"end_logits": 0.5})
    assert report.verdict == "pass"
    assert "tf32" in report.tolerances["start_logits"]["reason"]
    assert report.tolerances["end_logits"]["reason"] == "set in the spec"
    with pytest.raises(InputError, match="Did you mean 'end_logits'"):
        validate(tolerances={"end_logit": 1})


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_bf16_allows_its_own_rounding_and_not_another_model(workshop, root, validate):
    FAULTS["weights_rounded_to_bf16"].plant(workshop, root)
    assert validate(precision="bf16").verdict == "pass"
    assert validate(precision="bf16", reference=workshop.model(seed=1)).verdict == "fail"


ANSWERING = """
encode = answer
def answer(self, feed):
    tokens = self.encode(feed)
    logits, answers = self.infer(tokens), []
    for row, context in enumerate(feed["context"].ravel()):
        words, first = context.decode().split(), int(tokens["token_type_ids"][row].argmax())
        spans = [(a, b) for a in range(len(words)) for b in range(a, min(a + %d, len(words)))]
        start, end = (logits[name][row, first:] for name in ("start_logits", "end_logits"))
        a, b = max(spans, key=lambda span: start[span[0]] + end[span[1]])
        answers.append([" ".join(words[a : b + 1]).encode()])
    return {"answer": np.array(answers, dtype=object)}
"""


@pytest.mark.parametrize(
    ("longest_answer", "version_2", "verdict"),
    [(30, False, "pass"), (2, False, "fail"), (30, True, "fail")],
)
@pytest.mark.slow
def test_text_in_and_answer_out(workshop, root, validate, longest_answer, version_2, verdict):
    """The script never says "no answer", which only version 2 data calls for."""
    texts = entries(("question", "context"), "STRING", [1])
    methods = (deploy.TOKENISE, ANSWERING % longest_answer)
    deploy.python_model(
        root, workshop.graph(), *methods, input=texts, output=entries(["answer"], "STRING", [1])
    )
    Path("short.jsonl").write_text(
        json.dumps({"question": "When?", "context": "It opens at six.", "is_impossible": version_2})
    )
    assert (
        validate(
            data="short.jsonl", limits={"max_length": 256}, task_options={"null_threshold": -99}
        ).verdict
        == verdict
    )


@pytest.mark.slow
def test_int8_is_published_only_when_its_doubt_is_accepted(workshop, root, cli):
    shutil.copytree(workshop.repository(precision="int8"), root)
    command = [
        "check",
        workshop.model(),
        "--name",
        "qa",
        "--precision",
        "int8",
        "--data",
        "generated",
    ]
    manifest = root / "qa/1/manifest.json"
    result = cli(*command, "--limit", 8, "--margin", 0.9)
    assert (result.code, "Too few to tell with 8 examples" in result.out) == (4, True)
    assert json.loads(manifest.read_text())["verdict"] == "unvalidated"
    assert cli(*command, "--limit", 8, "--margin", 0.9, "--accept-inconclusive").code == 0
    assert json.loads(manifest.read_text())["accepted_inconclusive"] is True
    assert cli(*command, "--limit", 60, "--margin", 0.5).code == 0
    assert json.loads(manifest.read_text())["verdict"] == "pass"


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_int8_of_another_model_fails_on_quality(workshop, root, validate):
    deploy.onnx_model(root, workshop.graph(precision="int8"))
    report = validate(
        precision="int8", reference=workshop.model(seed=1), data="generated", limit=20
    )
    assert (statuses(report)["quality"], report.diagnosis["stage"]) == ("fail", "export")


@pytest.mark.slow
def test_int8_with_mixed_up_answers_fails_on_serving(workshop, root, validate):
    FAULTS["merged_answers_in_reverse"].plant(workshop, root)
    onnx.save(workshop.graph(precision="int8"), root / "qa/1/model.onnx")
    report = validate(precision="int8")
    assert (statuses(report)["concurrency"], report.diagnosis["stage"]) == ("fail", "serving")


@pytest.mark.slow
def test_int8_behind_a_script_is_held_to_its_file(workshop, root, validate):
    graph = workshop.graph(precision="int8")
    deploy.text_ensemble(root, graph)
    assert validate(precision="int8").verdict == "inconclusive"
    upside_down = (
        "def answer(self, feed):\n    return {n: a[::-1] for n, a in self.infer(feed).items()}"
    )
    deploy.python_model(root, graph, upside_down)
    assert statuses(validate(precision="int8"))["neighbours"] == "fail"


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_int8_with_a_wrong_shape_fails(workshop, root, validate):
    text = "start_logits = Concat<axis = 1>(start, start)\nend_logits = Identity(end)"
    deploy.onnx_model(root, surgery.after(workshop.graph(precision="int8"), text))
    assert "start_logits has shape" in validate(precision="int8").summary


def test_invariance_is_demanded_only_where_the_reference_has_it(workshop, root, validate):
    from transformers import AutoModelForQuestionAnswering

    reference = AutoModelForQuestionAnswering.from_pretrained(workshop.model())
    reference.qa_outputs.register_forward_hook(lambda _, __, out: out + 0.01 * out.mean(0))
    text = "\n".join(
        f"""{side}_mean = ReduceMean({side}, first_axis)
        {side}_share = Constant<value_float = 0.01>()
        {side}_part = Mul({side}_mean, {side}_share)
        {side}_logits = Add({side}, {side}_part)"""
        for side in ("start", "end")
    )
    deploy.onnx_model(root, surgery.after(workshop.graph(), text))
    report = validate(reference=reference)
    assert report.verdict == "pass", str(report)
    assert "its rows depend on their batch" in str(report.checks)


def test_reference_first_never_runs_it_beside_the_server(exported, validate, monkeypatch):
    events, run, load = [], TorchRunner.run, ManagedServer.load
    monkeypatch.setattr(
        TorchRunner, "run", lambda *a, **k: events.append("reference") or run(*a, **k)
    )
    monkeypatch.setattr(ManagedServer, "load", lambda *a: events.append("server") or load(*a))
    assert validate(reference_first=True, cache=False).verdict == "pass"
    assert (events[0], events[-1], events.count("server")) == ("reference", "server", 1)


@pytest.mark.usefixtures("in_process")
def test_input_that_magnifies_rounding_is_measured_before_it_is_failed(workshop, root, validate):
    """One token's embedding is nearly constant, so layer norm blows its rounding up."""
    import torch
    from transformers import AutoModelForQuestionAnswering

    reference = AutoModelForQuestionAnswering.from_pretrained(workshop.model())
    with torch.no_grad():
        reference.bert.embeddings.word_embeddings.weight[1789] += 300
    graph = surgery.change_tensor(
        workshop.graph(), "word_embeddings.weight", surgery.added(1789, 300)
    )
    deploy.onnx_model(root, graph)
    report = validate(reference=reference, seed=1, limits={"max_length": 64})
    assert report.verdict == "pass", str(report)
    assert (
        max(t["largest_error"] / t["reference_rounding"] for t in report.tolerances.values()) > 16
    )


@pytest.mark.usefixtures("in_process")
def test_extra_outputs_that_hide_the_fault_give_way_to_coarser_ones(
    workshop, root, validate, monkeypatch
):
    """Stands for a wrong fusion inside layer 2, which a tap inside that layer would prevent."""
    honest = workshop.graph()
    inner = surgery.nodes_in(honest, "layer.2.intermediate.intermediate_act_fn", "Gelu")[0].output[
        0
    ]
    deploy.onnx_model(
        root, surgery.change_linear(workshop.graph(), "layer.2.output.dense", np.negative)
    )
    real = artifact.OnnxRunner

    def fusing(path, level, graph):
        tapped = onnx.load_from_string(graph) if graph else onnx.load(path)
        if inner in [output.name for output in tapped.graph.output]:
            surgery.change_linear(tapped, "layer.2.output.dense", np.negative)
        return real(path, level, graph=tapped.SerializeToString())

    monkeypatch.setattr(artifact, "OnnxRunner", fusing)
    assert validate().diagnosis["module"] == "bert.encoder.layer.2"


@pytest.mark.usefixtures("in_process")
def test_weights_that_versions_share_by_a_link_are_still_audited(deploy, tmp_path):
    (tmp_path / "second-name").hardlink_to(deploy("sentiment") / "1/model.onnx.data")
    assert statuses(tritonproof.validate("m"))["weights"] == "pass"
