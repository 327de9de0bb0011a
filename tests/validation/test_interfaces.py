"""Interfaces that are recognised, those that a codec describes, and those that we cannot tell."""

import shlex
import shutil
import textwrap
from pathlib import Path

import onnx
import pytest
import transformers

import tritonproof
from tests.support import deployments as deploy

pytestmark = pytest.mark.usefixtures("in_process")

PICTURES = """
def answer(self, feed):
    import base64, io, transformers
    from PIL import Image

    if not self.state:
        load = transformers.AutoImageProcessor.from_pretrained
        self.state["own"] = load({folder!r}, backend={backend!r})
    own = self.state["own"]
    prepared = lambda pictures: own(pictures, return_tensors="np")["pixel_values"]
    opened = lambda file: transformers.image_utils.load_image(Image.open(io.BytesIO(file)))
    mean, deviation = (np.reshape(each, (3, 1, 1)) for each in (own.image_mean, own.image_std))
    given = feed["image"]
    pixels = np.asarray({pixels}, np.float32)
    return {{"logits": self.session.run(None, {{"pixel_values": pixels}})[0]}}
"""
LEVELS = "(given.transpose(0, 3, 1, 2) / 255 - mean) / deviation"
FILES = "prepared([opened(each) for each in given.flat])"


@pytest.fixture
def pictures(workshop, root):
    folder = shutil.copytree(workshop.tiny("vit"), Path("vit").absolute())
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    graph = onnx.load(workshop.export_of("vit") / "m/1/model.onnx")

    def validate(pixels, kind, dims, backend="pil", **keys):
        method = PICTURES.format(folder=str(folder), pixels=pixels, backend=backend)
        tensors = {
            "input": deploy.entries(["image"], kind, dims),
            "output": deploy.entries(["logits"], "FP32"),
        }
        deploy.python_model(root, graph, method, name="m", **tensors)
        return tritonproof.validate("m", repository=root, **{"reference": folder} | keys)

    return validate


@pytest.mark.parametrize(
    ("pixels", "kind", "dims", "note"),
    [
        (LEVELS, "FP32", [-1, -1, 3], "from 0 to 255, with their channels last"),
        (
            "(given - mean) / deviation",
            "FP32",
            [3, -1, -1],
            "from 0 to 1, with their channels first",
        ),
        (
            "prepared([Image.fromarray(each.astype('u1')) for each in given])",
            "FP32",
            [-1, -1, 3],
            "resizes them by itself",
        ),
        (
            "prepared([opened(base64.b64decode(each)) for each in given.flat])",
            "STRING",
            [1],
            "base64",
        ),
    ],
    ids=["levels", "shares", "any-size", "base64"],
)
def test_way_in_which_a_picture_is_taken_is_found_and_named(pictures, pixels, kind, dims, note):
    report = pictures(pixels, kind, dims)
    assert report.verdict == "pass", str(report)
    assert note in " ".join(report.notes)


def test_wrong_scaling_of_float_pixels_fits_no_way(pictures):
    assert pictures(LEVELS.replace("255", "256"), "FP32", [-1, -1, 3]).verdict == "fail"


def test_pixels_that_become_nan_fail_in_every_form(pictures):
    report = pictures(f"np.nan * {LEVELS}", "FP32", [-1, -1, 3])
    assert (report.verdict, "holds NaN" in report.summary) == ("fail", True)


def test_golden_file_remembers_the_form_of_the_pixels(pictures):
    model = ("(given / 255 - mean) / deviation", "FP32", [3, 32, 32])
    assert pictures(*model, golden="golden.json", update_golden=True).verdict == "pass"
    report = pictures(*model, golden="golden.json", reference=None)
    assert report.verdict == "pass", str(report)


@pytest.mark.torchvision
@pytest.mark.parametrize("backend", ["pil", "torchvision"])
def test_either_image_backend_passes_and_is_named(pictures, backend):
    pytest.importorskip("torchvision")
    report = pictures(FILES, "STRING", [1], backend)
    assert report.verdict == "pass", str(report)
    assert f"transformers' {backend} backend" in " ".join(report.notes)


def test_input_that_we_cannot_tell_how_to_send_is_no_fault(pictures):
    with pytest.raises(tritonproof.InputError, match=r"(?s)refuses its input.*def encode\(image\)"):
        pictures(
            "prepared([opened(bytes.fromhex(each.decode())) for each in given.flat])", "STRING", [1]
        )


ODD = """
def answer(self, feed):
    import transformers

    if not self.state:
        self.state["own"] = transformers.AutoTokenizer.from_pretrained({folder!r})
    texts = [json.loads(each)["review"] for each in feed["body"].flat]
    sizes = dict(padding=True, truncation=True, max_length={length})
    tokens = self.state["own"](texts, return_tensors="np", return_token_type_ids=True, **sizes)
    [logits] = self.session.run(None, dict(tokens))
    rows = [";".join(map(repr, row)).encode() for row in logits.tolist()]
    return {{"verdict": np.array(rows, object)[:, None], "took": np.ones((len(rows), 1), "f")}}
"""
ENCODE = 'import json\ndef encode(text):\n    return {"body": json.dumps({"review": text})}\n'
DECODE = (
    'def decode(verdict):\n    return {"logits": list(map(float, verdict.item().split(b";")))}\n'
)


@pytest.fixture
def odd(workshop, root):
    folder = workshop.tiny("sentiment")
    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    longest = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings

    def validate(codec, length=longest, took="FP32", **keys):
        tensors = {
            "input": deploy.entries(["body"], "STRING", [1]),
            "output": [
                *deploy.entries(["verdict"], "STRING", [1]),
                *deploy.entries(["took"], took, [1]),
            ],
        }
        deploy.python_model(
            root, graph, ODD.format(folder=str(folder), length=length), name="m", **tensors
        )
        Path("codec.py").write_text(textwrap.dedent(codec))
        return tritonproof.validate(
            "m", repository=root, reference=folder, codec="codec.py", **keys
        )

    return validate


def test_codec_hides_no_output_and_no_declaration(odd):
    decode = DECODE.replace("decode(verdict)", "decode(**given)")
    report = odd(ENCODE + decode.replace("verdict.item", "given['verdict'].item"), took="FP64")
    assert report.coverage["unaccounted"] == ["took"]
    assert [finding["kind"] for finding in report.findings] == ["declaration"]


def test_codec_gives_an_odd_interface_all_the_probes_and_metrics(odd, cli):
    assert odd(ENCODE + DECODE).coverage["unaccounted"] == ["took"]
    report = odd(ENCODE + DECODE, ignore=["took"])
    assert report.verdict == "pass", str(report)
    assert max(report.coverage["exercised"]["batch_sizes"]) == 8
    assert report.metrics["served"] == report.metrics["reference"] != {}

    report = odd(ENCODE + DECODE, length=20)
    assert report.diagnosis["trigger"].startswith("Only past 20 tokens"), str(report)
    replay = shlex.split(report.diagnosis["replay"])[1:]
    assert cli(*replay).code == 1
    odd(ENCODE + DECODE, report_dir="other")
    assert cli(*replay).code == 0


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ("x = 1", "neither encode nor decode"),
        ("def encode(review): ...", "encode takes 'review', and an example has text"),
        ("def encode(text): return {'bodies': text}", "the deployment takes body"),
        ("def encode(text): return {'body': [1, 2]}", r"is no BYTES \[-1, 1\]"),
        ("def encode(text): return {'body': text}", "refuses its input as we sent it"),
        (ENCODE + "def decode(verdict): return 1 / 0", "decode failed: ZeroDivisionError"),
        (ENCODE + "def decode(verdict): return {'label': 'meh'}", r"(?s)Cannot read.*def decode"),
    ],
    ids=["empty", "parameter", "name", "type", "refused", "raises", "unknown-label"],
)
def test_mistake_in_a_codec_is_bad_input(odd, codec, message):
    with pytest.raises(tritonproof.InputError, match=message):
        odd(codec)


WHOLE_BATCH = """
def answer(self, feed):
    import transformers

    if not self.state:
        self.state["own"] = transformers.AutoTokenizer.from_pretrained({folder!r})
    texts = [each.decode() for each in feed["body"].flat]
    sizes = dict(padding=True, truncation=True, max_length={length})
    tokens = self.state["own"](texts, return_tensors="np", return_token_type_ids=True, **sizes)
    [logits] = self.session.run(None, dict(tokens))
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return {{"result": np.array([json.dumps({{"result": {rows}}}).encode()], object)}}
"""


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("shares.tolist()", "PASS"),
        ("shares[::-1].tolist()", "Only in batches of 2 or more"),
        ("(shares * 0.99).tolist()", "whose score should be"),
        ("[[float(a), float(b)] for a, b in shares.squeeze()]", "Only in batches of 1"),
    ],
    ids=["right", "reversed", "scaled", "fails-alone"],
)
def test_one_answer_in_json_may_hold_a_whole_batch(workshop, root, rows, words):
    folder = workshop.tiny("sentiment")
    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    longest = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    tensors = {
        "input": deploy.entries(["body"], "STRING"),
        "output": deploy.entries(["result"], "STRING"),
        "max_batch_size": 0,
    }
    method = WHOLE_BATCH.format(folder=str(folder), length=longest, rows=rows)
    deploy.python_model(root, graph, method, name="m", **tensors)
    report = tritonproof.validate("m", reference=folder)
    assert words in str(report)
