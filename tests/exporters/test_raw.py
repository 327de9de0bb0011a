"""Exports that take raw input, and the label file of those that take tensors."""

import json
import math
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import replace

import numpy as np
import pytest
import transformers

import tritonproof
from tritonproof import InputError
from tritonproof.core.precisions import PRECISIONS
from tritonproof.exporters.raw.pictures import pixel_script
from tritonproof.exporters.raw.sounds import sound_script
from tritonproof.processing.images import read_picture
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import made_up_picture
from tritonproof.tasks.vision.picture_files import saved
from tritonproof.tensors import Signature, TensorInfo


def post(server, **columns):
    inputs = [
        {"name": name, "shape": [len(texts), 1], "datatype": "BYTES", "data": texts}
        for name, texts in columns.items()
    ]
    url = f"http://{server.http_address}/v2/models/m/infer"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps({"inputs": inputs}).encode()) as reply:
        return {each["name"]: each["data"] for each in json.load(reply)["outputs"]}


@pytest.mark.slow
def test_classifier_answers_plain_text_and_rolls_back_as_one_unit(workshop, cli, root):
    def expected(seed):
        own = transformers.pipeline("text-classification", str(workshop.tiny("sentiment", seed)))
        [best] = own("A warm, funny film")
        return {"label": [best["label"]], "score": [pytest.approx(best["score"], abs=1e-5)]}

    assert cli("check", workshop.tiny("sentiment"), "--name", "m", "--interface", "raw").code == 0
    tritonproof.export(workshop.tiny("sentiment", 1), name="m", interface="raw", serve=True)
    assert cli("repo", "rollback", "m").code == 0
    with tritonproof.serve("m") as server:
        assert post(server, text=["A warm, funny film"]) == expected(0) != expected(1)
    assert [cli("repo", command).code for command in ("verify", "lint")] == [0, 0]
    assert (root / "m.v1.stage1/1/requirements.txt").read_text().split() == ["numpy", "tokenizers"]


def test_any_answer_may_tie_at_int8_as_any_label_may(workshop):
    task = open_task(load_spec(workshop.model(), {}))
    texts = tuple(TensorInfo(name, "BYTES", (-1, 1)) for name in ("question", "context"))
    signature = Signature(texts, (TensorInfo("answer", "BYTES", (-1, 1)),), 8)
    examples = load_examples(task, load_spec(workshop.model(), {}))
    binding = task.bind(signature, {}, examples)
    ties = [
        task.codec(replace(binding, precision=PRECISIONS[p]), examples).tie
        for p in ("fp32", "int8")
    ]
    assert ties == [1e-3, math.inf]


@pytest.mark.slow
def test_staged_fp16_answers_come_from_any_window_and_too_many_are_refused(workshop):
    options = {"interface": "raw", "stages": 2, "precision": "fp16"}
    tritonproof.check(workshop.model(), name="m", **options).assert_passed()
    with tritonproof.serve("m") as server:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post(server, question=["Why?"], context=["word " * 30_000])
        assert "the limit is 64" in refusal.value.read().decode()
        assert post(server, question=["Why?"], context=["because"])["answer"] == ["because"]


@pytest.mark.slow
def test_quantised_embeddings_pass_with_raw_input(workshop):
    options = {"interface": "raw", "precision": "int8", "margin": 0.5}
    tritonproof.check(workshop.tiny("embedder"), **options).assert_passed()


def test_scripts_import_neither_torch_nor_transformers():
    modules = ("answers", "audio", "images", "outputs", "text")
    code = "".join(f"import tritonproof.processing.{name};" for name in modules)
    code += "import sys; print(*{'torch', 'transformers', 'pydantic'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


@pytest.mark.parametrize(
    "family", ["ViT", "CLIP", "ConvNext", "Detr", "Yolos", "Bit", "DeiT", "Segformer", "MobileViT"]
)
def test_script_gives_the_pixels_of_each_usual_processor(family):
    processor = ImageProcessor(getattr(transformers, f"{family}ImageProcessorPil")(), None)
    picture = read_picture(saved(made_up_picture(np.random.default_rng(5), 211, 158)))
    assert np.allclose(
        pixel_script(processor).pixels(picture), processor.pixels(picture), atol=1e-5
    )


def test_processor_that_no_script_matches_is_refused():
    with pytest.raises(InputError, match="Leave out --interface raw"):
        pixel_script(ImageProcessor(transformers.DonutImageProcessorPil(size=[64, 48]), None))
    with pytest.raises(InputError, match="Leave out --interface raw"):
        sound_script(Extractor(transformers.SeamlessM4TFeatureExtractor(), masks=False))
    with pytest.raises(InputError, match="no preprocessor_config"):
        pixel_script(ImageProcessor(None, transformers.ViTConfig()))


@pytest.mark.parametrize(
    ("family", "script"),
    [("Wav2Vec2", "NormalisedSamples"), ("Whisper", "LogMel"), ("AST", "FilterBank")],
)
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_each_usual_feature_extractor_has_a_script(family, script):
    extractor = Extractor(getattr(transformers, f"{family}FeatureExtractor")(), masks=False)
    assert type(sound_script(extractor)).__name__ == script


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "popef"}, "can take raw input"),
        ({"triton_config": {"max_batch_size": 0}}, "1 or more"),
    ],
)
def test_raw_export_that_cannot_work_is_refused(workshop, options, message):
    with pytest.raises(InputError, match=message):
        tritonproof.export(workshop.tiny("sentiment"), interface="raw", **options)


def test_tensor_export_of_a_classifier_names_its_classes(deploy):
    folder = deploy("sentiment")
    assert (folder / "1/labels.txt").read_text() == "NEGATIVE\nPOSITIVE\n"
    checks = {check["name"]: check["status"] for check in tritonproof.validate("m").checks}
    assert checks["labels"] == "pass"
