"""Boxes as sets, their layouts, and COCO's metrics."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.data.test_media_formats import examples_in
from tritonproof.tasks.detection.boxes import POSITION, Boxes, as_outputs
from tritonproof.tasks.detection.coco_metrics import CocoEvaluation
from tritonproof.tasks.detection.guessing import LayoutGuesser, answered_sample
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.detection.matching import THRESHOLDS, compare_boxes, with_neighbours
from tritonproof.tasks.detection.mistakes import PictureBoxes, box_mistakes
from tritonproof.validation.quality.statistics import PooledScores

CORNERS = np.array([[110.5, 60.2, 150.1, 90.7], [20.3, 30.9, 70.4, 65.1], [25.3, 33.9, 75.4, 68.1]])
FOUND = Boxes.of([0, 1, 2], CORNERS, [0.9, 0.7, 0.5], in_pixels=True)
MATRIX = np.column_stack([CORNERS, FOUND.scores, [0, 1, 2]])


def errors_of(served, own=FOUND, neighbours=(), thresholds=()):
    expected = as_outputs([own]) | {THRESHOLDS: np.array([thresholds])}
    if neighbours:
        expected = with_neighbours(expected, [as_outputs([each]) for each in neighbours])
    errors = compare_boxes(expected, as_outputs([served]), np.ones(1, bool), exact=True)
    return errors.problem, float(errors.gaps[POSITION].max(initial=0))


def moved(boxes, change):
    return replace(boxes, corners=change(boxes.corners))


def test_order_is_no_fault_and_a_lost_box_is():
    assert errors_of(FOUND.taken([2, 0, 1])) == (None, 0)
    assert "does not find class 2" in errors_of(FOUND.taken([0, 1]))[0]
    assert "also finds class 0" in errors_of(FOUND.taken([0, 0, 1, 2]))[0]


def test_box_that_noise_tips_over_may_be_on_either_side():
    fewer = FOUND.taken([0, 1])
    assert errors_of(fewer, FOUND, [FOUND, fewer]) == (None, 0)
    assert errors_of(FOUND, fewer, [FOUND, fewer]) == (None, 0)
    assert errors_of(FOUND.taken([1, 2]), FOUND, [FOUND, fewer])[0]


def test_rival_of_a_tied_box_is_right_and_a_shift_like_the_noise_is_not():
    rival = moved(FOUND, lambda c: np.add(c, [[3], [0], [0]]))
    assert errors_of(rival, FOUND, [rival, FOUND]) == (None, 0)
    right, left = (moved(FOUND, lambda c, step=step: c + step) for step in (0.25, -0.25))
    assert errors_of(right, FOUND, [right, left]) == (None, pytest.approx(0.25))


def test_overlap_that_equals_a_constant_of_the_reference_is_a_tie():
    both = Boxes.of([0, 0], [[0.1, 0, 3.1, 1], [1.1, 0, 4.1, 1]], [0.9, 0.8])
    assert errors_of(both, both.taken([0]), thresholds=[0.5])[0] is None
    assert errors_of(both, both.taken([0]), thresholds=[0.45])[0]


def test_rounding_to_pixels_is_no_fault_and_a_whole_pixel_more_is():
    whole = moved(FOUND, np.floor)
    assert errors_of(whole) == (None, 0)
    assert errors_of(moved(whole, lambda c: c + 1), whole) == (None, 1)


@pytest.mark.parametrize(
    ("outputs", "readings"),
    [
        ({"a": MATRIX[None]}, ["xyxy+score+class"]),
        (
            {"a": np.column_stack([[0] * 3, MATRIX[:, [0, 1, 2, 3, 5, 4]]])},
            ["row+xyxy+class+score"],
        ),
        (
            {"a": np.column_stack([[0] * 3, MATRIX[:, [5, 4]], CORNERS / 200])[None, None]},
            ["row+class+score+xyxy-shares"],
        ),
        ({"a": np.column_stack([MATRIX, CORNERS + 0.5])}, ["xyxy+score+class+extra"]),
        (
            {"a": np.array([3]), "b": MATRIX[:, 5], "c": MATRIX[:, 4], "d": CORNERS},
            ["xyxy", "count", "class", "score"],
        ),
        (
            {
                "a": np.array(
                    [
                        json.dumps(
                            [
                                dict(zip(["x1", "y1", "x2", "y2", "conf", "cls"], r, strict=True))
                                for r in MATRIX
                            ]
                        )
                    ]
                )
            },
            ["xyxy", "score", "class"],
        ),
    ],
)
def test_layout_is_told_from_the_values(outputs, readings):
    guesser = LayoutGuesser([outputs], [(200, 200)])
    [layout, *_] = guesser.layouts()
    assert [reading for _, reading in layout.readings] == readings
    [boxes] = guesser.read(layout)
    assert boxes.classes == ("0", "1", "2")
    assert boxes.corners * 200 == pytest.approx(CORNERS)


def test_network_before_suppression_has_no_layout():
    assert not LayoutGuesser([{"output0": np.ones((1, 84, 8400))}], [(640, 640)]).layouts()


def test_layout_waits_for_boxes_however_rare_they_are():
    def ask(number):
        rows = [[10, 10, 50, 60, 0, 0.9]] if number == 77 else []
        return {"out": np.array(rows, np.float32).reshape(-1, 6)}, (100, 100)

    _, guesser = answered_sample(range(100), ask)
    assert guesser.layouts()[0].readings == (("out", "xyxy+class+score"),)


def test_score_below_zero_is_a_logit_and_no_padding():
    rows = np.array([[1, 1, 5, 5, -0.5], [1, 1, 9, 9, 0], [0, 0, 0, 0, -1e9]])
    assert BoxLayout.parse({"out": "xyxy+score"}).read({"out": rows}).scores.tolist() == [-0.5]


@pytest.mark.parametrize(
    ("served", "words"),
    [
        (moved(FOUND, lambda c: c[:, [1, 0, 3, 2]]), "x and y are swapped"),
        (moved(FOUND, lambda c: np.add(c, [0, 25, 0, 25])), "shifted by (0, 25) pixels"),
        (moved(FOUND, lambda c: c * 0.75), "scaled by (0.75, 0.75)"),
        (moved(FOUND, lambda c: np.add(c, [0, 25, 0, 25]) * 3.2), "frame, a square of 640"),
        (moved(FOUND, lambda c: c * 640 / [200, 150, 200, 150]), "frame, a square of 640"),
        (moved(FOUND, lambda c: np.hstack([c[:, :2], c[:, 2:] - c[:, :2]])), "a corner and a size"),
        (replace(FOUND, classes=("1", "2", "3")), "off by +1"),
    ],
)
def test_mistake_is_named(served, words):
    assert words in " ".join(box_mistakes([PictureBoxes(FOUND, served, (200, 150), 1e-4, 0.01)]))


def test_suppression_is_told_from_a_threshold():
    low = Boxes.of([0], CORNERS[:1], [0.3])
    others = PictureBoxes(low, low, (200, 150), 1e-4, 0.01)
    added = PictureBoxes(FOUND.taken([0, 1]), FOUND, (200, 150), 1e-4, 0.01)
    assert "only within a class, and the reference across" in next(box_mistakes([others, added]))
    assert "threshold is lower" in next(box_mistakes([added]))


@pytest.fixture
def scenes(tmp_path):
    """More pictures than are evaluated at once, with crowds, ties and an absent class."""
    random = np.random.default_rng(0)
    Image.new("RGB", (200, 150)).save(tmp_path / "a.png")
    numbers = random.permutation(150).tolist()
    truths, results = [], []
    for number in range(1, 400):
        box = np.array([*random.uniform(0, 90, 2), *random.uniform(10, 60, 2)])
        own = {"image_id": numbers[number % 140], "category_id": int(random.choice([1, 5, 9]))}
        truths.append(
            own | {"id": number, "bbox": box.tolist(), "area": 99, "iscrowd": int(number % 17 == 0)}
        )
        for _ in range(random.integers(3)):
            own = own | {"category_id": 12} if number % 23 == 0 else own
            near = (box + random.normal(0, 2, 4)).tolist()
            results.append(own | {"bbox": near, "score": round(random.random(), 2)})
    images = [{"id": number, "file_name": "a.png"} for number in numbers]
    categories = [{"id": number, "name": str(number)} for number in (1, 5, 9, 12)]
    path = tmp_path / "instances.json"
    path.write_text(
        json.dumps({"info": {}, "images": images, "annotations": truths, "categories": categories})
    )
    found = []
    for number in numbers:
        own = [each for each in results if each["image_id"] == number]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in own)]
        found.append(
            Boxes.of(
                [e["category_id"] for e in own], corners, [e["score"] for e in own], in_pixels=True
            )
        )
    return path, results, examples_in(path, "object-detection"), found


def test_map_is_that_of_the_coco_tool(scenes):
    path, results, examples, found = scenes
    labels = COCO(str(path))
    tool = COCOeval(labels, labels.loadRes(results), "bbox")
    for step in (tool.evaluate, tool.accumulate, tool.summarize):
        step()
    evaluation = CocoEvaluation(examples, found)
    assert list(evaluation.metrics().values()) == pytest.approx(tool.stats[:3], abs=1e-12)
    assert evaluation.weighted(np.ones(150)) == pytest.approx(tool.stats[0], abs=1e-12)


def test_lost_map_fails_and_the_same_map_needs_enough_pictures(scenes):
    _, _, examples, found = scenes
    own = CocoEvaluation(examples, found).weighted
    worse = CocoEvaluation(examples, [moved(each, lambda c: c + 3) for each in found]).weighted
    assert PooledScores(own, worse, 150).parity(0.9).verdict == "fail"
    same = PooledScores(own, own, 150)
    assert [same.parity(margin).verdict for margin in (0.8, 0.99)] == ["pass", "inconclusive"]
