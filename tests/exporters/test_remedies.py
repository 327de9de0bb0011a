"""A `check` whose first export is wrong finds the layers that need fp32, or another tracer."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
import transformers

import tritonproof
from tests.support import deployments as deploy
from tests.support.models import word_tokenizer
from tests.support.modules import statuses
from tritonproof.model_repository.layout import ModelFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]

LAYER = "bert.encoder.layer.1.output"


def saved(model):
    model.save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    return Path("model").absolute()


@pytest.fixture
def overflowing():
    """One product passes 65,504, and the layer norm after it brings it back."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(word_tokenizer()),
        num_hidden_layers=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        **sizes,
    )
    model = transformers.BertForSequenceClassification(config)
    model.get_submodule(LAYER).dense.weight.data *= 4e4
    return saved(model)


def in_true_fp16(path):
    """ONNX's reference evaluator rounds every value to its type, as a GPU does."""
    graph = onnx.load(path / "model.onnx")
    ids = np.arange(5, 21)[None]
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(graph).run(None, feed)[0]


def test_model_that_overflows_is_published_with_that_layer_in_fp32(overflowing, root):
    report = tritonproof.check(overflowing, name="m", precision="fp16")
    assert (report.verdict, report.published) == ("pass", True), str(report)
    folder = ModelFolder(root, "m")
    stored = folder.manifest(1).spec
    assert (stored["precision"], stored["fp32_layers"]) == ("fp16", [LAYER])
    assert np.isfinite(in_true_fp16(folder.version_path(1))).all()

    again = tritonproof.export(overflowing, name="m", precision="fp16")
    assert (again.version, again.reused, again.verdict) == (1, True, "pass")


def test_overflow_that_a_cpu_hides_fails_and_names_the_layer(overflowing, root):
    made = tritonproof.export(overflowing, name="m", precision="fp16")
    assert not np.isfinite(in_true_fp16(made.path)).any()
    report = tritonproof.validate("m")
    assert (report.verdict, statuses(report)["range"]) == ("fail", "fail"), str(report)
    assert [LAYER] in [finding["fp32_layers"] for finding in report.findings]


def test_overflow_that_cannot_be_seen_is_unaccounted(overflowing, root):
    made = tritonproof.export(overflowing, precision="fp16", fp32_layers=LAYER, repository="other")
    hidden = shutil.copytree(made.path, Path("hidden").absolute()) / "model.onnx"
    method = f"""
    def answer(self, feed):
        import onnxruntime
        if not self.state:
            self.state["own"] = onnxruntime.InferenceSession({str(hidden)!r})
        return {{"logits": self.state["own"].run(None, feed)[0]}}
    """
    deploy.python_model(root, None, method, name="m", output=deploy.entries(["logits"], "FP16"))
    report = tritonproof.validate("m", reference=overflowing)
    assert (report.verdict, report.coverage["unaccounted"]) == ("inconclusive", ["fp16-range"])
    assert LAYER in str(report)


def test_unknown_layer_is_refused_by_name(overflowing):
    with pytest.raises(tritonproof.InputError, match="there is no module"):
        tritonproof.export(overflowing, precision="fp16", fp32_layers=["bert.encoder.layer.7"])


def test_export_that_validation_shows_to_be_wrong_is_made_another_way(root):
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.MBartConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        max_position_embeddings=64,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.cls_token_id,
        eos_token_id=tokenizer.sep_token_id,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    model = saved(transformers.MBartForSequenceClassification(config))
    report = tritonproof.check(model, name="m")
    assert (report.verdict, "The first export failed" in str(report)) == ("pass", True), report
    assert ModelFolder(root, "m").manifest(1).spec["export_method"] == "torchscript"


def test_negative_overflow_on_rare_inputs_is_found_beside_a_common_one(root):
    class Scaled(torch.nn.Module):
        """Its product is far below zero, and the factor after it brings that back."""

        def __init__(self, weight, threshold):
            super().__init__()
            self.weight = weight
            self.threshold = threshold

        def forward(self, x):
            return ((x - self.threshold).relu() * self.weight) * 1e-5 + x

    model = torch.nn.Sequential(Scaled(-6e4, 0), torch.nn.Linear(4, 4), Scaled(-6e4, 4))
    model[1].weight.data = 2 * torch.eye(4)
    rows = np.random.default_rng(0).uniform(1.2, 3, (32, 4)).astype(np.float32)
    rows[-1] = 9
    report = tritonproof.check(model, name="m", example_inputs=rows, precision="fp16")
    assert report.verdict == "pass", str(report)
    assert ModelFolder(root, "m").manifest(1).spec["fp32_layers"] == ["module.0", "module.2"]


def test_case_still_runs_on_the_rejected_export_when_no_other_way_helps(workshop, cli):
    keys = {"name": "m", "reference": workshop.tiny("sentiment", 1)}
    report = tritonproof.check(workshop.tiny("sentiment"), **keys)
    assert report.verdict == "fail"
    assert cli(*report.diagnosis["replay"].split()[1:]).code == 1
