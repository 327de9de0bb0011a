"""COCO, YOLO, NeMo and Common Voice, laid out as their publishers do."""

import io
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from tritonproof.errors import InputError
from tritonproof.references.callables import CallableReference
from tritonproof.references.judges import open_judge
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples
from tritonproof.tasks.detection.annotations import objects_in

RATE = 8000
RAMP = (np.arange(3 * RATE) % 30_000).astype(np.int16)


def examples_in(source, task=None, **data):
    spec = load_spec(None, {"task": task, "data": {"source": source, **data}})
    return load_examples(open_judge(spec, CallableReference(print, "f", None)).task, spec)


def objects(source, **data):
    """Each picture's objects, with corners in the pixels of a picture of 100 by 50."""
    found = (
        objects_in(each).scaled((100, 50), True)
        for each in examples_in(source, "object-detection", **data)
    )
    return [list(zip(each.classes, each.corners.round(3).tolist(), strict=True)) for each in found]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (100, 50)).save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def coco(**changes):
    box = {"image_id": 7, "category_id": 18, "bbox": [10, 5, 20, 30], "segmentation": [[1, 2]]}
    return json.dumps(
        {
            "info": {"year": 2017},
            "licenses": [{"id": 1}],
            "annotations": [box | changes, box | {"iscrowd": 1}],
            "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "b.jpg"}],
            "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}],
        }
    )


DOG_AND_NOTHING = [[("dog", [10, 5, 30, 35])], []]


@pytest.mark.parametrize(
    ("file", "pictures", "source"),
    [
        ("annotations/instances_val2017.json", "val2017", None),
        ("annotations/instances_val2017.json", "images/val2017", "."),
        ("valid/_annotations.coco.json", "valid", "."),
        ("labels.json", "data", "."),
    ],
)
def test_coco_file_finds_its_pictures(tmp_path, file, pictures, source):
    write(tmp_path / file, coco())
    for name in ("a.jpg", "b.jpg"):
        write(tmp_path / pictures / name, None)
    assert objects(tmp_path / (source or file)) == DOG_AND_NOTHING


def test_coco_file_as_windows_saves_it_with_pictures_elsewhere(tmp_path):
    file = write(tmp_path / "a/b.json", coco().replace("a.jpg", "x\\\\a.jpg").encode("utf-16"))
    for name in ("x/a.jpg", "b.jpg"):
        write(tmp_path / "far" / name, None)
    with pytest.raises(InputError, match=r"images\[0\].*--data-root"):
        objects(file)
    assert objects(file, root=tmp_path / "far") == DOG_AND_NOTHING


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image_id": 8}, "image_id, 8, is none"),
        ({"category_id": 2}, "category_id, 2, is none"),
        ({"bbox": [1, 2]}, "needs a 'bbox'"),
        ({"bbox": [1, 2, -3, 4]}, "below 0"),
    ],
)
def test_bad_annotation_is_named(tmp_path, change, words):
    write(tmp_path / "a.jpg", None)
    with pytest.raises(InputError, match=words):
        objects(write(tmp_path / "instances.json", coco(**change)))


@pytest.mark.parametrize(
    ("pictures", "labels", "source"),
    [
        ("images", "labels", "."),
        ("images/val", "labels/val", "."),
        ("images/val", "labels/val", "images/val"),
        ("valid/images", "valid/labels", "."),
        ("valid/images", "valid/labels", "data.yaml"),
        ("all", "all", "all"),
    ],
)
@pytest.mark.parametrize(
    "line", ["1 0.2 0.4 0.2 0.6", "\ufeff1 .1 .1 .3 .1 .3 .7\r\n\r\n", "1 0,2 0,4 0,2 0,6"]
)
def test_yolo_labels_are_read(tmp_path, pictures, labels, source, line):
    write(tmp_path / "data.yaml", "path: /elsewhere\nval: ../valid/images\nnames: {1: dog, 5: cat}")
    write(tmp_path / labels / "a.txt", line)
    for name in ("a.jpg", "b.jpg"):
        write(tmp_path / pictures / name, None)
    assert objects(tmp_path / source) == DOG_AND_NOTHING


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0 20 20 20 30", "shares of the picture"),
        ("0 .2 .4 .2 .6 .9", "expected a class"),
        ("dog 0 0 1 1", "expected a class"),
    ],
)
def test_bad_yolo_line_is_named(tmp_path, line, words):
    write(tmp_path / "images/a.jpg", None)
    write(tmp_path / "labels/a.txt", f"\n{line}")
    with pytest.raises(InputError, match=f"a.txt:2: .*{words}"):
        objects(tmp_path)


def test_linked_folders_are_followed_once(tmp_path):
    write(tmp_path / "store/a.jpg", None)
    write(tmp_path / "set/labels/a.txt", "0 0.2 0.4 0.2 0.6")
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    (tmp_path / "store/again").symlink_to(tmp_path / "store")
    assert objects(tmp_path / "set") == [[("0", [10, 5, 30, 35])]]
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/cats").symlink_to(tmp_path / "store")
    assert [each.id for each in examples_in(tmp_path / "plain")] == ["cats/a.jpg"]


def heard(tmp_path, **fields):
    soundfile.write(tmp_path / "a.wav", np.stack([RAMP, -RAMP], 1), RATE)
    line = {"audio_filepath": "a.wav", "text": "yes"} | fields
    [example] = examples_in(write(tmp_path / "manifest.json", json.dumps(line)))
    assert example.label == "yes"
    return soundfile.read(io.BytesIO(example.content()), dtype="int16", always_2d=True)[0]


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({"offset": 1.5, "duration": 0.25}, 12_000, 14_000),
        ({"offset": 2}, 16_000, 24_000),
        ({"duration": 1}, 0, 8000),
        ({"duration": 3.0, "offset": None}, 0, 24_000),
        ({"offset": 2.5, "duration": 0.54}, 20_000, 24_000),
        ({"start": "0,5", "end": 1}, 4000, 8000),
        ({"startTime": 0.5, "end_sec": 1}, 4000, 8000),
        ({"onset": 0.5, "offset": 1}, 4000, 8000),
        ({"begin_time": 60, "end_time": 63}, 0, 24_000),
    ],
)
def test_segment_of_a_sound_is_honoured(tmp_path, fields, start, end):
    assert np.array_equal(heard(tmp_path, **fields)[:, 0], RAMP[start:end])


def test_channel_of_a_sound_is_honoured(tmp_path):
    assert np.array_equal(heard(tmp_path, channel_selector=1), -RAMP[:, None])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"start": 4000, "stop": 8000}, "in seconds"),
        ({"offset": 2, "duration": 2}, "runs to 4 seconds"),
        ({"start_ms": 20}, "'start_ms' cannot be followed"),
        ({"offset": -1}, "from 0 up"),
        ({"channel": 2}, "no channel 2"),
    ],
)
def test_segment_that_cannot_be_honoured_is_refused(tmp_path, fields, words):
    with pytest.raises(InputError, match=words):
        heard(tmp_path, **fields)


@pytest.mark.parametrize("source", ["dev.tsv", "."])
def test_common_voice_finds_its_clips(tmp_path, source):
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/a.mp3", RAMP, RATE)
    header = "client_id\tpath\tsentence\tup_votes\tage\tsegment\n"
    write(tmp_path / "dev.tsv", f'{header}x\ta.mp3\t"Stop, he said.\t2\t\t\n')
    write(tmp_path / "validated.tsv", f"{header}x\tb.mp3\tNo.\t2\t\t\n")
    [example] = examples_in(tmp_path / source)
    assert (example.source, example.label) == (str(tmp_path / "clips/a.mp3"), '"Stop, he said.')
