"""Detectors against any reference, on a real Triton."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support import detectors
from tests.support.detectors import LAYOUTS, MISTAKES, REFERENCE, SUPPRESS

pytestmark = pytest.mark.slow

# Large pictures show nothing more of these scripts, and take most of the time.
SETTINGS = {"task": "object-detection", "limits": {"max_length": 260}, "concurrency": 2}


@pytest.fixture
def validate(workshop, root):
    folder = detectors.built(workshop)
    shutil.copytree(folder / "models", root)
    data = folder / "data/instances.json"
    settings = SETTINGS | {"reference": REFERENCE, "data": data}
    return lambda **more: tritonproof.validate("detector", **settings | more)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_right_detector_passes_in_each_layout(validate, root, layout):
    body, outputs, reading = LAYOUTS[layout]
    detectors.set_layout(root, body, outputs)
    report = validate()
    report.assert_passed()
    [signature] = (each for each in report.checks if each["name"] == "signature")
    assert next(iter(signature["readings"].values())) == reading
    assert report.metrics["served"]["map50"] == report.metrics["reference"]["map50"] > 90
    assert report.pictures == []


def slow_or_big(mistake):
    """Each takes 20 seconds, so `.ci/run` plants only two."""
    is_in_ci = mistake in ("network's frame", "across classes")
    return pytest.param(mistake, marks=() if is_in_ci else pytest.mark.big)


@pytest.mark.parametrize("mistake", list(map(slow_or_big, MISTAKES)))
def test_mistake_in_a_script_is_named(validate, root, mistake):
    script, old, new, words = MISTAKES[mistake]
    detectors.edit(root / script, old, new)
    report = validate()
    assert report.verdict == "fail"
    assert words in " ".join(report.diagnosis["hints"]), str(report)
    assert report.pictures


def test_failing_case_replays_until_the_script_is_mended(validate, root, tmp_path, cli):
    detectors.edit(root / SUPPRESS, "MAX_OVERLAP = 0.35", "MAX_OVERLAP = 0.95")
    assert validate(report_dir=tmp_path / "report").verdict == "fail"
    page = (tmp_path / "report/report.html").read_text()
    assert "data:image/jpeg;base64," in page
    assert len(page) < 1_000_000
    assert cli("replay", "report/case-1.npz").code == 1
    detectors.edit(root / SUPPRESS, "MAX_OVERLAP = 0.95", "MAX_OVERLAP = 0.35")
    assert cli("replay", "report/case-1.npz").code == 0


def test_namesake_in_another_format_does_not_pass_unless_that_is_said(validate, root):
    body, outputs, _ = LAYOUTS["centres and sizes in shares"]
    renamed = {name.replace("det_", ""): each for name, each in outputs.items()}
    detectors.set_layout(root, body.replace("det_", ""), renamed)
    report = validate()
    assert report.verdict == "inconclusive"
    assert "'boxes' holds cxcywh-shares, and the reference's xyxy" in report.summary


def test_golden_file_keeps_the_layout(validate, root, tmp_path):
    detectors.set_layout(root, *LAYOUTS["centres and sizes in shares"][:2])
    golden = tmp_path / "golden.json"
    validate(golden=golden, update_golden=True).assert_passed()
    assert json.loads(golden.read_text())["spec"]["readings"]["det_boxes"] == "cxcywh-shares"
    validate(golden=golden, reference=None).assert_passed()
    detectors.edit(root / SUPPRESS, ") / scale", ") / scale * 1.01")
    assert validate(golden=golden, reference=None).verdict == "fail"


def test_half_precision_passes_through_its_near_ties_and_is_judged_by_map(validate, root):
    rounded = "(best(rows.astype(np.float16).astype(np.float32)), *each)"
    detectors.edit(root / SUPPRESS, "(best(rows), *each)", rounded)
    report = validate(precision="fp16")
    report.assert_passed()
    assert report.quality["metric"] == "map"


@pytest.mark.big
def test_example_fails_and_then_passes():
    path = f"{sys.prefix}/bin:/usr/bin:/bin"
    run = subprocess.run(
        ["env", f"PATH={path}", detectors.EXAMPLE / "run.sh"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "look at the letterbox's margin" in run.stdout.partition("Mended:")[0]


_DETR_SCRIPT = """
def answer(self, feed):
    import io, transformers
    from PIL import Image, ImageOps
    if not hasattr(self, "processor"):
        self.processor = transformers.AutoImageProcessor.from_pretrained({folder!r})
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(feed["file"].item()))).convert("RGB")
    made = self.processor(picture, return_tensors="np")
    given = dict(zip(["logits", "pred_boxes"], self.session.run(None, dict(made))))
    shares = np.exp(given["logits"][0])
    shares = (shares / shares.sum(1, keepdims=True))[:, :-1]
    rows = np.column_stack([given["pred_boxes"][0][:, {order}], shares.max(1), shares.argmax(1)])
    return {{"found": rows[None, shares.max(1) > 0.1].astype(np.float32)}}
"""


@pytest.mark.parametrize(("order", "verdict"), [([0, 1, 2, 3], "pass"), ([1, 0, 3, 2], "fail")])
def test_transformers_detector_is_the_reference_of_a_matrix_of_boxes(
    workshop, root, in_process, order, verdict
):
    folder = workshop.tiny("detr")
    [graph] = workshop.export_of("detr").rglob("model.onnx")
    ports = {
        "input": deploy.entries(["file"], "STRING", [1]),
        "output": deploy.entries(["found"], "FP32", [-1, 6]),
    }
    answer = _DETR_SCRIPT.format(folder=str(folder), order=order)
    deploy.python_model(root, onnx.load(graph), answer, name="m", max_batch_size=1, **ports)
    report = tritonproof.validate(
        "m", reference=folder, task_options={"threshold": 0.1}, limits={"max_length": 200}
    )
    assert report.verdict == verdict, str(report)
    assert "'found' as cxcywh-shares+score+class" in " ".join(report.notes) or verdict == "fail"
