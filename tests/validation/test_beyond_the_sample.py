"""Gaps, scenes, sizes and histories that a sample lacks, and answers that say nothing."""

import numpy as np
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.upgrade import script, vectors
from tritonproof.tasks.edits.sounds import SoundEditor
from tritonproof.validation.tensors.blank import is_blank

pytestmark = pytest.mark.usefixtures("in_process")

TABLE = {"input": deploy.entries("x", "FP32", [6])}
LOAD_FOREST = """
def initialize(self, _):
    import pickle
    self.forest = pickle.loads(pathlib.Path("forest").read_bytes())
"""


def trigger_of(report):
    assert report.verdict == "fail", str(report)
    return report.findings[0]["trigger"]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_gap_that_is_filled_before_a_forest_that_takes_it_fails(root, library):
    import pickle

    random = np.random.default_rng(0)
    rows = random.normal(size=(400, 6)).astype(np.float32)
    rows[::3, 2] = np.nan
    trees = pytest.importorskip(library)
    kind = trees.XGBRegressor if library == "xgboost" else trees.LGBMRegressor
    forest = kind(n_estimators=5, n_jobs=1, verbosity=0).fit(
        rows, rows[:, 0] + np.isnan(rows[:, 2])
    )
    (root.parent / "forest").write_bytes(pickle.dumps(forest))
    tensors = TABLE | {"output": deploy.entries("y", "FP32", [1])}

    def validate(table, **keys):
        script("m", f"self.forest.predict({table})[:, None].astype('f')", LOAD_FOREST, **tensors)(
            root
        )
        return tritonproof.validate("m", reference=forest, data=vectors("x.npz"), **keys)

    assert validate("x").verdict == "pass"
    assert trigger_of(validate("np.nan_to_num(x)")) == "Only with a missing cell (NaN) in 'x'."
    assert validate("np.nan_to_num(x)", limits={"exclude": ["missing-values"]}).verdict == "pass"


def test_nan_that_a_network_swallows_by_accident_is_no_probe(root):
    script("m", "np.maximum(x.sum(1, keepdims=True) + x, 0) + 1", **TABLE)(root)
    report = tritonproof.validate(
        "m", reference=lambda x: np.fmax(x.sum(1, keepdims=True) + x, 0) + 1, data=vectors("x.npz")
    )
    assert report.verdict == "pass", str(report)


def test_unseen_category_that_is_taken_for_a_known_one_fails(root):
    known = np.arange(3)
    np.savez("x.npz", x=np.resize(known, (12, 1)))
    one_hot = "np.eye(3, dtype='f')[x[:, 0] % len('abc')]"
    script("m", one_hot, input=deploy.entries("x", "INT64", [1]))(root)
    report = tritonproof.validate("m", reference=lambda x: np.float32(x == known), data="x.npz")
    assert "with a category that the data lacks in 'x'" in trigger_of(report)


DETECTOR = """
def detect(x, across_classes):
    cells = x[0, :, :32, :32].reshape(3, 4, 8, 4, 8).mean((2, 4))
    scores, classes = cells.max(0), cells.argmax(0)
    kept = []
    for place in sorted(zip(*np.nonzero(scores > 0.7)), key=lambda each: -scores[each]):
        near = [k for k in kept if np.abs(np.subtract(k, place)).sum() == 1]
        if not any(across_classes or classes[k] == classes[place] for k in near):
            kept.append(place)
    return np.array([[*each, classes[each]] for each in kept], np.float32).reshape(1, -1, 3)
"""


@pytest.fixture
def validate_detector(root):
    def validate(across_classes, brightness=0.95, **keys):
        random = np.random.default_rng(0)
        scenes = random.uniform(0, 0.2, (9, 3, 32, 32)).astype(np.float32)
        for number, scene in enumerate(scenes):
            scene[number % 3, 8:16, 16:24] = random.uniform(-0.05, 0.05, (8, 8)) + brightness
        np.savez("scenes.npz", x=scenes)
        tensors = {"input": deploy.entries("x", "FP32", [3, 32, 32]), "max_batch_size": 1}
        tensors["output"] = deploy.entries("y", "FP32", [-1, 3])
        method = DETECTOR.replace("(x, ", "(self, x, ")
        script("m", f"self.detect(x, {across_classes})", method, **tensors)(root)
        own = {"np": np}
        exec(DETECTOR, own)
        reference = lambda x: own["detect"](x, True)  # noqa: E731
        return tritonproof.validate("m", reference=reference, data="scenes.npz", **keys)

    return validate


def test_suppression_within_classes_shows_on_objects_that_were_pasted_together(validate_detector):
    assert validate_detector(True).verdict == "pass"
    assert trigger_of(validate_detector(False)).startswith("Only with objects beside or over one")


def test_agreement_on_no_boxes_is_inconclusive(validate_detector):
    report = validate_detector(True, brightness=0.3)
    assert report.verdict == "inconclusive"
    assert report.coverage["unaccounted"] == ["empty-answers"]
    assert {each["name"]: each["status"] for each in report.checks}["data"] == "inconclusive"
    assert validate_detector(True, brightness=0.3, ignore=["empty-answers"]).verdict == "pass"


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({"boxes": np.zeros((1, 0, 4)), "size": np.array([[480, 640]])}, True),
        ({"boxes": np.zeros((1, 9, 4)), "classes": -np.ones((1, 9), int)}, True),
        ({"found": np.array(["[]", '{"boxes": [], "count": 0}', " "])}, True),
        ({"found": np.array(["[]", '[{"type": "PER"}]'])}, False),
        ({"class": np.zeros((4, 1), int)}, False),
        ({"error": np.array([""]), "class": np.array([3])}, False),
    ],
)
def test_blank_answers_are_told_from_those_that_say_zero(outputs, expected):
    assert is_blank(outputs) == expected


def test_sound_goes_past_a_minute_where_no_file_says_where_it_is_cut(root, monkeypatch):
    monkeypatch.setenv("CUT", str(60 * 16_000))
    script("m", "np.abs(x[:, :int(os.environ['CUT'])]).sum(1, keepdims=True) / 1000")(root)
    np.savez("x.npz", x=np.random.default_rng(0).normal(0, 0.1, (4, 8000)).astype(np.float32))
    report = tritonproof.validate(
        "m", reference=lambda x: np.abs(x).sum(1, keepdims=True) / 1000, data="x.npz"
    )
    assert trigger_of(report).startswith("Only past 960,")


STALE = """
def answer(self, feed):
    x = feed["x"]
    buffer = self.state.setdefault("buffer", np.zeros((8, 6), np.float32))
    if len(x) not in self.state:
        self.state[len(x)] = self.rows = len(x)
    count = min(self.rows, len(x))
    buffer[:count] = x[:count]
    return {"y": buffer[: len(x)]}
"""


def test_rows_that_go_stale_after_a_smaller_batch_are_named_so(root):
    deploy.identity_model(root, STALE, name="m", **TABLE)
    report = tritonproof.validate("m", reference=lambda x: x, data=vectors("x.npz"))
    assert "(8 rows, then 3 rows, before this one of 8 rows)" in trigger_of(report)


def test_bytes_that_lose_their_last_zeros_are_named_so(root):
    def packed(x):
        return np.array([[row.tobytes() + bytes(2)] for row in x], object)

    strings = "np.array([[row.tobytes() + bytes(2)] for row in x], np.bytes_).astype(object)"
    script("m", strings, output=deploy.entries("y", "STRING", [1]), **TABLE)(root)
    report = tritonproof.validate("m", reference=packed, data=vectors("x.npz"))
    assert "lacks the zero bytes at its end" in report.summary


def test_variations_of_variations_never_leave_a_constant_sound():
    random = np.random.default_rng(0)
    editor = SoundEditor(lambda sound: sound, lambda _, sound: sound, 16_000, random, True)
    sound = random.normal(0, 0.1, 800)
    for _ in range(40):
        [edit] = editor.variations()
        changed = edit.apply(sound)
        sound = sound if changed is None else changed
        assert sound.std() > 0.01
