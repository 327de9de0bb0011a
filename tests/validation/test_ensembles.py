"""Hand-written ensembles that take raw input and give finished outputs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support.ensembles import correct
from tests.support.ensembles.faults import SCRIPT_FAULTS, cuts_at
from tests.support.ensembles.networks import network
from tests.support.ensembles.repository import Member, Wire
from tests.support.ensembles.trials import shared_triton

EXAMPLE = Path(__file__).parents[2] / "examples/ensemble"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def triton(workshop, tmp_path_factory):
    with shared_triton(workshop, tmp_path_factory.mktemp("ensembles")) as shared:
        yield shared


@pytest.mark.slow
@pytest.mark.parametrize("name", correct.ENSEMBLES)
def test_correct_ensemble_passes_with_only_a_reference(triton, name):
    report = triton.validate_ensemble(name)
    assert (report.verdict, report.examples) == ("pass", 12), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPT_FAULTS)
def test_fault_in_a_script_is_caught_and_its_step_named(triton, name):
    report, step = triton.validate_fault(name)
    assert report.exit_code == 1, str(report)
    assert report.diagnosis["step"] == step, str(report)
    assert SCRIPT_FAULTS[name].words in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("cuts_at_96", {"max_length": 96}),
        ("refuses_empty_text", {"exclude": ["empty"]}),
        ("no_exif_rotation", {"exclude": ["exif"]}),
    ],
)
def test_limits_declare_what_an_ensemble_need_not_take(triton, name, limits):
    triton.validate_fault(name, limits=limits)[0].assert_passed()


@pytest.mark.slow
def test_resampling_can_be_judged_as_quality_and_that_excuses_nothing_else(triton):
    report, _ = triton.validate_fault("bilinear_for_bicubic", resampling="quality", margin=0.5)
    assert report.verdict != "fail", str(report)
    report, step = triton.validate_fault("bgr", resampling="quality", margin=0.5)
    assert (report.exit_code, report.diagnosis["step"]) == (1, step), str(report)


@pytest.mark.slow
def test_step_is_named_against_a_module_that_prepares_its_own_input(workshop, triton):
    import torch
    import transformers

    ensemble, folder = correct.build(workshop, "camera")

    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vit = transformers.AutoModelForImageClassification.from_pretrained(folder)

        def forward(self, frame):
            pixels = frame.to(self.vit.dtype).permute(0, 3, 1, 2) / 127.5 - 1
            return {"raw": self.vit(pixels).logits}

    SCRIPT_FAULTS["divides_by_128"].planted(ensemble, "_whole").write(triton.root)
    frames = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    options = {"reference": Whole().eval(), "example_inputs": {"frame": frames}}
    report = triton.validate("camera_whole", **options)
    assert report.diagnosis["step"] == "camera_scale_whole", str(report)


@pytest.mark.slow
def test_worked_example_has_the_bug_that_its_page_describes(workshop, triton):
    folder = network(workshop, "distilbert")
    shutil.copytree(EXAMPLE / "models", triton.root, dirs_exist_ok=True)
    shutil.copy(folder / "reference/tokenizer.json", triton.root / "tokenise/1")
    (triton.root / "sentiment/1").mkdir()
    logits = Wire("logits", "FP32", (2,))
    files = {"model.onnx": folder / "model.onnx"}
    Member("network", correct.BERT_INPUTS[:2], (logits,), files=files).write(triton.root)
    report = triton.validate("sentiment", reference=folder / "reference")
    assert report.diagnosis["step"] == "tokenise", str(report)
    [quoted] = re.findall("Stage: .+", (EXAMPLE / "README.md").read_text())
    assert quoted in str(report)


@pytest.mark.big
def test_worked_example_fails_with_its_bug_and_passes_mended():
    result = subprocess.run(
        [EXAMPLE / "run.sh"],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    broken, mended = result.stdout.split("Mended:")
    assert "cuts at 96 tokens, and the model takes 512" in " ".join(broken.split())
    assert ("FAIL" in broken, "PASS" in mended) == (True, True)


@pytest.mark.big
@pytest.mark.parametrize(
    "fault",
    [
        None,
        cuts_at("search_tokenise", 32, "cuts at 32 tokens, and the model takes 256"),
        SCRIPT_FAULTS["mean_includes_padding"],
    ],
    ids=["correct", "cut_at_32", "mean_includes_padding"],
)
def test_published_onnx_of_minilm_between_two_scripts(root, fault):
    from huggingface_hub import hf_hub_download

    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = hf_hub_download(MINILM, "tokenizer.json")
    ensemble = correct.embedding_ensemble(graph, tokenizer, width=384, max_length=256)
    (fault.planted(ensemble) if fault else ensemble).write(root)
    report = tritonproof.validate("search", reference=MINILM)
    print(report)
    if fault is None:
        report.assert_passed()
    else:
        assert (report.exit_code, report.diagnosis["step"]) == (1, fault.step)
        assert fault.words in str(report)
