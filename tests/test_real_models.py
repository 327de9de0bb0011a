"""Real models from the hub, on public data. Run with `scripts/test -m big`."""

import json
import shutil

import numpy as np
import onnx
import pytest

import tritonproof
from tests.support import surgery
from tritonproof.serving.server import attach
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.tasks.text.text_task import Text
from tritonproof.triton.model import TritonModel

pytestmark = pytest.mark.big

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"


def shown(report):
    print(report)
    return report


@pytest.fixture(scope="module")
def distilbert(tmp_path_factory):
    root = tmp_path_factory.mktemp("distilbert")
    tritonproof.export(DISTILBERT, name="qa", repository=root)
    return root


def edited(distilbert, root, edit):
    shutil.copytree(distilbert, root)
    path = root / "qa/1/model.onnx"
    onnx.save(edit(onnx.load(path)), path)


def test_distilbert_gives_its_known_scores_on_xquad(distilbert, public_data):
    data = public_data / "xquad.en.json"
    report = shown(tritonproof.check(DISTILBERT, name="qa", repository=distilbert, data=data))
    assert (report.verdict, report.examples) == ("pass", 1190)
    for side in report.metrics.values():
        assert side == pytest.approx({"exact_match": 70.0, "f1": 81.5}, abs=0.3)


def test_distilbert_passes_in_fp16():
    shown(tritonproof.check(DISTILBERT, precision="fp16")).assert_passed()


def test_int8_needs_more_than_the_sample(public_data):
    options = {"precision": "int8", "margin": 0.95}
    assert (
        shown(tritonproof.check(DISTILBERT, accept_inconclusive=True, **options)).verdict
        == "inconclusive"
    )
    shown(
        tritonproof.check(DISTILBERT, data=public_data / "xquad.en.json", **options)
    ).assert_passed()


def test_tanh_gelu_is_caught_without_the_manifest(distilbert, root):
    edited(distilbert, root, lambda g: surgery.set_attribute(g, "Gelu", "approximate", "tanh"))
    (root / "qa/1/manifest.json").unlink()
    report = shown(tritonproof.validate("qa", reference=DISTILBERT))
    assert report.diagnosis["module"] == "distilbert.transformer.layer.0.ffn.activation"


def test_one_changed_weight_is_traced_to_its_layer_and_replays(distilbert, root, cli):
    change = surgery.added((3, 5), 0.05)
    edited(distilbert, root, lambda g: surgery.change_linear(g, "layer.3.ffn.lin2", change))
    result = cli("validate", "qa")
    replayed = cli("replay", "tritonproof-reports/qa/case-1.npz")
    print(result.out, replayed.out)
    assert (result.code, replayed.code) == (1, 1)
    assert "First wrong module: distilbert.transformer.layer.3.ffn.lin2" in result.out


def test_roberta_passes_on_squad_2(public_data):
    data = public_data / "squad-dev-v2.0.json"
    report = shown(tritonproof.check("deepset/roberta-base-squad2", data=data, limit=200))
    assert (report.verdict, report.examples) == ("pass", 200)
    assert report.metrics["served"]["exact_match"] > 70


@pytest.mark.parametrize(
    "model",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "dslim/bert-base-NER",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
    ],
)
def test_model_passes_with_no_flag(model):
    report = shown(tritonproof.check(model))
    assert (report.verdict, round(min(report.agreement.values()))) == ("pass", 100)


def test_served_embeddings_are_those_of_sentence_transformers(root):
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Tides", "Café 東京", "long " * 400]
    task, result = open_task(load_spec(name, {})), tritonproof.export(name)
    codec = task.own_codec(())
    inputs = codec.collate(codec.encode([Text("", text) for text in texts]))
    with tritonproof.serve() as running, attach(running.grpc_address, ServerSpec()) as server:
        served = TritonModel(server.client, result.name).run(inputs)["sentence_embedding"]
    gap = np.abs(served - library.SentenceTransformer(name, device="cpu").encode(texts)).max()
    print(gap)
    assert gap < 1e-5


def test_weights_past_2_gb_are_exported_and_served(tmp_path, root):
    config = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
    config |= {"vocab_size": 9_000_000, "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shown(tritonproof.check(tmp_path / "config.json", name="qa")).assert_passed()
    assert (root / "qa/1/model.onnx.data").stat().st_size > 2**31
