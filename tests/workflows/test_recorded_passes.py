"""An unchanged `check` gives its pass again, and any change makes it run."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

import tritonproof
from tritonproof.serving.runtime import Runtime
from tritonproof.spec import Spec
from tritonproof.tasks import open_task
from tritonproof.tasks.media_example import Media
from tritonproof.validation.engine import Validation
from tritonproof.workflows import check as checking
from tritonproof.workflows.passes import machine, record
from tritonproof.workflows.passes.record import PassRecord
from tritonproof.workflows.passes.sources import Unhashable

pytestmark = pytest.mark.usefixtures("in_process")

SETTINGS = {"name": "m", "data": "rows.jsonl"}


class Ran(Exception):
    pass


@pytest.fixture(autouse=True)
def _as_on_the_command_line(monkeypatch):
    monkeypatch.setattr(machine, "has_imported_models", lambda: False)


@pytest.fixture
def model(workshop):
    Path("rows.jsonl").write_text('{"text": "a good film"}\n{"text": "a bad one"}\n')
    return Path(shutil.copytree(workshop.tiny("sentiment"), Path("model").absolute()))


def would_run(model, **options):
    def run(*_):
        raise Ran

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "run_check", run)
        try:
            return not tritonproof.check(model, **SETTINGS | options).earned
        except Ran:
            return True


@contextmanager
def one_byte_changed(path):
    original = path.read_bytes()
    middle = len(original) // 2
    path.write_bytes(original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :])
    yield
    path.write_bytes(original)


@contextmanager
def added(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")
    yield
    path.unlink()


@contextmanager
def patched(change):
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        yield


def test_unchanged_check_gives_its_report_again_until_any_part_of_the_key_changes(model, root):
    first = tritonproof.check(model, **SETTINGS)
    assert (first.verdict, first.earned) == ("pass", None)

    again = tritonproof.check(model, report_dir="out", **SETTINGS)
    written = json.loads(Path("out/report.json").read_text())
    assert (again.exit_code, written["checks"]) == (0, first.to_dict()["checks"])
    assert f"passed on {written['earned']}" in str(again)

    site = Path("site").absolute()
    (site / "extra-1.dist-info").mkdir(parents=True)
    (site / "extra-1.dist-info/RECORD").write_text("extra.py,,")
    files = [*model.iterdir(), *(root / "m/1").iterdir(), root / "m/config.pbtxt"]
    changes = {str(path): one_byte_changed(path) for path in [*files, Path("rows.jsonl")]}
    assert {"model.onnx", "model.onnx.data", "model.safetensors"} <= {f.name for f in files}
    changes |= {
        "a new file of the source": added(model / "1_Pooling/config.json"),
        "our version": patched(lambda p: p.setattr(machine, "version", lambda _: "9")),
        "a library": patched(lambda p: p.syspath_prepend(site)),
        "the runtime": patched(lambda p: p.setattr(Runtime, "site_packages", site)),
        "the CPU": patched(lambda p: p.setattr(machine.platform, "machine", lambda: "riscv64")),
        "a variable": patched(lambda p: p.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")),
    }
    for name, change in changes.items():
        with change:
            assert would_run(model), name
        assert not would_run(model), name

    settings = {
        "cache": False,
        "seed": 1,
        "limit": 1,
        "margin": 0.5,
        "precision": "fp16",
        "exhaustive": True,
        "ignore": ["logits"],
        "tolerances": {"logits": 0},
        "limits": {"max_length": 8},
        "triton_config": {"max_batch_size": 2},
        "server": {"protocol": "http"},
        "repository": "another",
    }
    for key, value in settings.items():
        assert would_run(model, **{key: value}), key

    tritonproof.export(model, name="m", serve=True, triton_config={"max_batch_size": 2})
    assert would_run(model), "another version is served"


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "factory.py:build"},
        {"model": "weights.pt"},
        {"reference": "factory.py:build"},
        {"reference": "http://127.0.0.1:1/v2/models/m"},
        {"reference": "old/m"},
        {"teacher": "teacher.yaml"},
        {"trust_remote_code": True},
        {"codec": "codec.py"},
        {"device": "cuda"},
        {"explore": 1},
        {"ray": "auto"},
        {"repository": "s3://bucket/models"},
        {"data": "stanfordnlp/sst2"},
        {"data": "yolo/images/val"},
        {"golden": "golden-{precision}.json"},
        {"server": {"image": "triton"}},
        {"server": {"binary": "tritonserver"}},
    ],
    ids=str,
)
def test_what_has_no_hash_is_always_run(model, settings):
    for folder in ("old/m/1", "yolo/images/val", "yolo/labels/val"):
        Path(folder).mkdir(parents=True)
    Path("old/m/config.pbtxt").write_text('backend: "python"')
    assert PassRecord.open(Spec(model=str(model)))
    assert PassRecord.open(Spec(**{"model": str(model)} | settings)) is None


@pytest.mark.parametrize("kind", ["a plugin", "a checkout of a library"])
def test_code_that_may_have_been_edited_is_always_run(model, monkeypatch, kind):
    if kind == "a plugin":
        Path("site/own-1.dist-info").mkdir(parents=True)
        Path("site/own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
        Path("site/own-1.dist-info/entry_points.txt").write_text("[tritonproof.checks]\na = b:C\n")
    else:
        Path("site/timm").mkdir(parents=True)
        Path("site/timm/__init__.py").touch()
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert PassRecord.open(Spec(model=str(model))) is None


def test_program_that_could_have_patched_the_library_is_always_run(model, monkeypatch):
    monkeypatch.undo()
    assert PassRecord.open(Spec(model=str(model))) is None


def test_registered_class_is_exported_and_run_anew(model, monkeypatch):
    import transformers

    class Own(transformers.BertForSequenceClassification):
        pass

    assert open_task(Spec(model=str(model))).identity
    mapping = transformers.AutoModelForSequenceClassification._model_mapping
    monkeypatch.setitem(mapping._extra_content, transformers.BertConfig, Own)
    assert open_task(Spec(model=str(model))).identity is None


def test_mask_outside_the_data_folder_is_no_listed_file():
    for name in ("picture.png", "mask.png"):
        Path(name).touch()
    examples = [Media("1", "picture.png", label="mask.png")]
    record._require_listed(examples, [Path.cwd() / "picture.png", Path.cwd() / "mask.png"])
    with pytest.raises(Unhashable):
        record._require_listed(examples, [Path.cwd() / "picture.png"])


def test_file_that_changes_during_the_run_earns_no_record(model, monkeypatch):
    real = Validation.on

    def edit_and_run(*arguments):
        Path("rows.jsonl").write_text('{"text": "never sent"}\n')
        return real(*arguments)

    monkeypatch.setattr(Validation, "on", edit_and_run)
    assert tritonproof.check(model, **SETTINGS).verdict == "pass"
    assert would_run(model)


@pytest.mark.slow
def test_failure_is_not_recorded_and_neither_are_pictures_from_elsewhere(workshop):
    model = workshop.tiny("resnet")
    Path("pictures").mkdir()
    Image.new("RGB", (40, 30), "red").save("pictures/a.png")
    Path("list.csv").write_text("image\npictures/a.png\n")
    wrong = {"data": "pictures", "reference": workshop.tiny("resnet", seed=1)}
    assert tritonproof.check(model, **SETTINGS | wrong).verdict == "fail"
    assert would_run(model, **wrong)

    assert tritonproof.check(model, name="m", data="list.csv").verdict == "pass"
    assert would_run(model, data="list.csv")

    assert tritonproof.check(model, name="m", data="pictures").verdict == "pass"
    assert not would_run(model, data="pictures")
    with one_byte_changed(Path("pictures/a.png")):
        assert would_run(model, data="pictures")
