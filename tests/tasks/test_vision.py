"""Detections as sets, the labels of detectors and segmenters, and timm's own settings."""

import json

import numpy as np
import pytest
from PIL import Image

from tritonproof.core.binding import bind, signature_for
from tritonproof.core.runner import FunctionRunner
from tritonproof.exporters.raw.pictures import pixel_script
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.detection.boxes import Boxes
from tritonproof.tasks.vision.images import made_up_picture
from tritonproof.tensors import alternatives_of
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs


def task_of(workshop, kind, **options):
    spec = load_spec(workshop.tiny(kind), options)
    task = open_task(spec)
    return task, load_examples(task, spec)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("dino", "image-feature-extraction"),
        ("detr", "object-detection"),
        ("segformer", "image-segmentation"),
        pytest.param("timm", "image-classification", marks=pytest.mark.torchvision),
        ("keywords", "audio-classification"),
        ("ctc", "automatic-speech-recognition"),
        ("whisper", "automatic-speech-recognition"),
        ("marian", "translation"),
        ("masked", "fill-mask"),
        ("clip", "tensor-comparison"),
    ],
)
def test_task_is_inferred(workshop, kind, name):
    assert task_of(workshop, kind)[0].name == name


def test_queries_may_come_in_any_order_but_a_box_must_stay_with_its_class(workshop):
    task, examples = task_of(workshop, "detr")
    binding = bind(task.inputs, task.outputs, signature_for(task.inputs, task.outputs), {})
    random = np.random.default_rng(0)
    own = {"logits": random.normal(size=(2, 8, 5)), "pred_boxes": random.random((2, 8, 4))}
    marked = task.whole_codec(binding, examples).adapt(FunctionRunner(lambda _: own)).run({})
    expected = Expectation(marked, np.ones(2, bool))

    def worst(served):
        return max(gaps.max() for gaps in compare_outputs(expected, served).gaps.values())

    shuffled = {name: array[:, ::-1] for name, array in own.items()}
    assert worst(shuffled) == 0
    assert worst(shuffled | {"pred_boxes": own["pred_boxes"]}) > 0.1
    assert worst({name: array[:, [0, 0, *range(2, 8)]] for name, array in own.items()}) > 0.1


def test_objects_are_scored_by_class_and_overlap(workshop, tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    objects = {"bbox": [[0, 0, 100, 50], [100, 50, 100, 50]], "category": ["cat", 1]}
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "a.png", "objects": objects}))
    task, [example] = task_of(workshop, "detr", data=tmp_path / "rows.jsonl")
    corners = ((0.5, 0.5, 1, 0.9), (0, 0, 0.5, 0.5))
    assert task.score(example, Boxes.of(("dog", "cat"), corners)) == {"f1": 1}
    assert task.score(example, Boxes.of(("dog", "dog"), corners)) == {"f1": 0.5}
    assert task.score(example, Boxes.of(("dog",), ((0.5, 0.5, 1, 0.7),))) == {"f1": 0}


def test_masks_are_scored_without_their_unlabelled_pixels(workshop, tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.png")
    Image.fromarray(np.array([[0, 0, 1, 1], [0, 0, 255, 255]], np.uint8)).save(tmp_path / "m.png")
    (tmp_path / "rows.csv").write_text("image,mask\na.png,m.png\n")
    task, [example] = task_of(workshop, "segformer", data=tmp_path / "rows.csv")
    scores = task.score(example, task.predict({"mask": np.array([[0, 1, 1, 1], [0, 0, 3, 3]])}))
    assert scores == pytest.approx({"mean_iou": (3 / 4 + 2 / 3) / 2, "pixel_accuracy": 5 / 6})


@pytest.mark.torchvision
def test_timm_model_gets_the_mean_deviation_and_crop_of_its_config(workshop):
    import timm

    task, _ = task_of(workshop, "timm")
    settings = json.loads((workshop.tiny("timm") / "config.json").read_text())["pretrained_cfg"]
    own = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
    picture = made_up_picture(np.random.default_rng(0), 203, 117)
    assert np.allclose(pixel_script(task.processor).pixels(picture), own(picture), atol=1e-5)
    assert task.classes.names == ["cat", "dog", "bird", "fish"]


def test_data_in_which_nothing_is_found_leaves_objects_untested(workshop):
    task, _ = task_of(workshop, "detr")
    nothing, cat = Boxes.of((), ()), Boxes.of(("cat",), ((0, 0, 1, 1),))
    assert [len(task.gaps_in(each)) for each in ([nothing], [nothing, cat])] == [1, 0]


def test_tied_pixel_may_take_only_a_class_that_it_ties_with(workshop):
    task, _ = task_of(workshop, "segformer")
    logits = np.array([[[2.0, 0.0]], [[1.9999, 5.0]], [[0.0, 0.0]]])
    assert task.finish(None, {"logits": logits}, 0.001)[alternatives_of("mask")].tolist() == [
        ["[0, 1]", "[]"]
    ]
