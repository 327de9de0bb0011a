"""Each task for speech, vision and text passes its own export, and fails a fault planted in it."""

import json

import numpy as np
import pytest
import torch
import transformers

import tritonproof
from tritonproof.core.generation import Sound
from tritonproof.decoding.audio import read_audio
from tritonproof.decoding.settings import Settings
from tritonproof.formats.onnx.decoder import LocalGenerator
from tritonproof.tasks.audio import sounds

pytestmark = pytest.mark.slow


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def setting(**changes):
    return lambda step: edit_json(step / "script.json", lambda v: v["settings"].update(changes))


def other_script(name):
    return lambda step: edit_json(step / "script.json", lambda v: v.update(script=name))


def rewritten(module, old, new):
    def plant(step):
        path = step / f"steps/processing/{module}.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return plant


# The stage that gets the fault, the fault, and words of the report.
RAW_FAULTS = {
    "ctc": (1, other_script("audio:PrepareSound"), "does not normalise the samples"),
    "keywords": (1, setting(rate=8000), "samples, and not"),
    "dino": (1, setting(channels=[2, 1, 0]), "BGR"),
    "detr": (3, rewritten("images", "np.tile(size, 2)", "np.tile(size[::-1], 2)"), "detections"),
    "segformer": (
        3,
        rewritten("images", '"logits"].argmax(axis=1)', '"logits"].argmax(axis=1)[:, ::-1]'),
        "mask",
    ),
    "masked": (
        3,
        rewritten("text", "masked.argmax(axis=1)]", "masked.argmax(axis=1) - 1]"),
        "label",
    ),
    "tagger": (
        3,
        rewritten("entities", "shares[word[0]].argmax()", "shares[word[-1]].argmax()"),
        "entities",
    ),
}


def failed_checks(report):
    return {check["name"] for check in report.checks if check["status"] == "fail"} - {"integrity"}


@pytest.mark.parametrize("kind", RAW_FAULTS)
def test_raw_export_passes_and_a_fault_in_a_script_is_named(workshop, root, kind):
    tritonproof.check(workshop.tiny(kind), name="m", interface="raw").assert_passed()
    stage, plant, words = RAW_FAULTS[kind]
    plant(root / f"m.v1.stage{stage}/1")
    report = tritonproof.validate("m")
    assert failed_checks(report), report
    assert (report.diagnosis["step"], words in str(report)) == (f"m.v1.stage{stage}", True), report
    assert tritonproof.replay(f"{report.report_dir}/case-1.npz").verdict == "fail"


@pytest.mark.parametrize("kind", ["masked", "clip"])
def test_tensor_export_passes_and_one_changed_weight_fails(workshop, tmp_path, kind):
    tritonproof.check(workshop.tiny(kind), name="m").assert_passed()
    config = transformers.AutoConfig.from_pretrained(workshop.tiny(kind))
    model = getattr(transformers, config.architectures[0]).from_pretrained(workshop.tiny(kind))
    weight = next(
        w for name, w in model.named_parameters() if "intermediate" in name or "fc1" in name
    )
    weight.data[3, 5] += 0.05
    model.save_pretrained(tmp_path / "other")
    for path in workshop.tiny(kind).glob("*"):
        if not (tmp_path / "other" / path.name).exists():
            (tmp_path / "other" / path.name).symlink_to(path)
    assert tritonproof.validate("m", reference=tmp_path / "other").verdict == "fail"


@pytest.mark.parametrize("kind", ["whisper", "marian"])
def test_generating_export_passes_and_fails_once_it_forgets_its_banned_tokens(workshop, root, kind):
    tritonproof.check(workshop.tiny(kind), name="m").assert_passed()
    if kind == "whisper":
        assert_decodes_as_whisper_itself(workshop.tiny(kind), root / "m/1")
    forgotten = {"banned_ids": [], "bad_words_ids": []}
    edit_json(root / "m/1/generation.json", lambda facts: facts.update(forgotten))
    report = tritonproof.validate("m")
    assert failed_checks(report), report
    assert tritonproof.replay(f"{report.report_dir}/case-1.npz").verdict == "fail"


def assert_decodes_as_whisper_itself(folder, version):
    """The reference of a validation follows our reading of Whisper's rules, and this does not."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    files = list(sounds.files_of_every_form(np.random.default_rng(0), 0.7, 16_000).values())
    served = LocalGenerator(version).generate(list(map(Sound.of, files)), Settings(14))
    for content, generation in zip(files, served, strict=True):
        features = extractor(
            read_audio(content, 16_000, 1), sampling_rate=16_000, return_tensors="pt"
        )
        with torch.no_grad():
            own = model.generate(**features, max_new_tokens=12, return_dict_in_generate=True)
        assert own.sequences[0, 1:].tolist() == generation.tokens


@pytest.mark.parametrize(
    ("kind", "method"), [("mixtral", "batched experts"), ("longformer", "dense windows")]
)
def test_model_that_needs_another_way_to_export_passes_and_records_it(workshop, root, kind, method):
    report = tritonproof.check(workshop.tiny(kind), name="m")
    assert (report.verdict, method in str(report), "refuses" in str(report)) == (
        "pass",
        True,
        False,
    )
    assert method in json.loads((root / "m/1/manifest.json").read_text())["source"]["export_method"]
