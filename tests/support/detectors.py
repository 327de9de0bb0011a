"""The example's detector, in each layout of boxes and with each mistake in its scripts."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples/detector"
REFERENCE = f"{EXAMPLE}/reference.py:build"
SUPPRESS = "suppress/1/model.py"
LETTERBOX = "letterbox/1/model.py"
_PLANTED = "rows[:, :4] / scale - (left, top, left, top)"
_MENDED = "(rows[:, :4] - (left, top, left, top)) / scale"

_HELPERS = """
import json

def padded(found, columns, fill=0):
    table = np.full((len(found), MAX_BOXES, len(columns)), fill, np.float32)
    for own, rows in zip(table, found):
        own[: len(rows)] = rows[:, columns]
    return table

def changed(found, change):
    return [np.hstack([change(r[:, :2], r[:, 2:4], n), r[:, 4:]]) for n, r in enumerate(found)]

def counts(found):
    return np.array([[len(rows)] for rows in found], np.int32)

def written(found, sizes):
"""
_SEPARATE = """
    return {"det_boxes": padded(found, [0, 1, 2, 3]), "det_scores": padded(found, [4])[..., 0],
            "det_classes": padded(found, [5])[..., 0].astype(np.int32), "num_dets": counts(found)}
"""
_SEPARATE_OUTPUTS = {
    "det_boxes": ("FP32", [20, 4]),
    "det_scores": ("FP32", [20]),
    "det_classes": ("INT32", [20]),
    "num_dets": ("INT32", [1]),
}
# Each is the body of `written`, its outputs, and how the first of those must be read.
LAYOUTS = {
    "separate outputs with a count": (_SEPARATE, _SEPARATE_OUTPUTS, "xyxy"),
    "centres and sizes in shares": (
        "    sides = np.tile(sizes, 2)\n"
        "    found = changed(found, lambda a, b, n: np.hstack([(a + b) / 2, b - a]) / sides[n])"
        + _SEPARATE,
        _SEPARATE_OUTPUTS,
        "cxcywh-shares",
    ),
    "a matrix padded with -1, the worst box first": (
        '    return {"out": padded([rows[::-1] for rows in found], [5, 4, 0, 1, 2, 3], -1)}',
        {"out": ("FP32", [20, 6])},
        "class+score+xyxy",
    ),
    "a corner and a size, with names": (
        """    found = changed(found, lambda a, b, n: np.hstack([a, b - a]))
    numbers = padded(found, [5], -1)[..., 0].astype(int)
    names = np.array(["red", "green", "blue", ""], object)[numbers]
    return {"dets": padded(found, [0, 1, 2, 3, 4]), "labels": names}""",
        {"dets": ("FP32", [20, 5]), "labels": ("STRING", [20])},
        "xywh+score",
    ),
    "JSON in whole pixels": (
        """    items = [[{"box": [int(v) for v in r[:4]], "confidence": float(r[4]),
               "class_id": int(r[5])} for r in rows] for rows in found]
    return {"result": np.array([[json.dumps(each)] for each in items], object)}""",
        {"result": ("STRING", [1])},
        "xyxy",
    ),
}

# Each is a script, a piece of it, what stands in its place, and the words that must name that.
MISTAKES = {
    "margin kept": (SUPPRESS, _MENDED, "rows[:, :4] / scale", "the letterbox's margin"),
    "margin after scale": (SUPPRESS, _MENDED, _PLANTED, "the letterbox's margin"),
    "wrong scale": (
        SUPPRESS,
        ") / scale",
        ") / (128 / min(width, height))",
        "the letterbox's scale",
    ),
    "network's frame": (
        SUPPRESS,
        _MENDED,
        "rows[:, :4]",
        "left in the network's frame, a square of 128",
    ),
    "swapped": (
        SUPPRESS,
        "height))\n    return rows",
        "height))[:, [1, 0, 3, 2]]\n    return rows",
        "x and y are swapped",
    ),
    "across classes": (
        SUPPRESS,
        " if each[5] == row[5]",
        "",
        "across classes, and the reference only within",
    ),
    "no suppression": (
        SUPPRESS,
        "MAX_OVERLAP = 0.35",
        "MAX_OVERLAP = 1",
        "Its suppression is missing",
    ),
    "high threshold": (
        SUPPRESS,
        "MIN_SCORE = 0.4",
        "MIN_SCORE = 0.6",
        "Its score threshold is higher",
    ),
    "low threshold": (
        SUPPRESS,
        "MIN_SCORE = 0.4",
        "MIN_SCORE = 0.25",
        "Its score threshold is lower",
    ),
    "few boxes": (SUPPRESS, "len(kept) < MAX_BOXES", "len(kept) < 2", "It gives at most 2 boxes"),
    "classes from 1": (
        SUPPRESS,
        "    return rows\n",
        "    return rows + np.eye(6)[5]\n",
        "off by +1",
    ),
    "resampling": (LETTERBOX, "BILINEAR", "NEAREST", "the network is given other pixels"),
}


def mended(root):
    """Write the example's scripts and configs, without its planted mistake."""
    shutil.copytree(EXAMPLE / "models", root)
    (root / "detector/1").mkdir()
    edit(root / SUPPRESS, _PLANTED, _MENDED)
    return root


def built(workshop):
    """Return a folder with the mended example's `models`, and its data at a smaller size."""

    def build(folder):
        mended(folder / "models")
        command = [sys.executable, EXAMPLE / "build.py", folder / "models", folder / "data", "12"]
        subprocess.run(command, check=True, capture_output=True)
        _shrink(folder / "data")

    return workshop.once("detector", build)


def _shrink(data):
    labels = json.loads((data / "instances.json").read_text())
    for image in labels["images"]:
        image |= {side: image[side] * 2 // 5 for side in ("width", "height")}
        path = data / "images" / image["file_name"]
        Image.open(path).resize((image["width"], image["height"])).save(path, quality=95)
    for each in labels["annotations"]:
        each["bbox"] = [value * 2 / 5 for value in each["bbox"]]
    (data / "instances.json").write_text(json.dumps(labels))


def edit(path, old, new):
    source = path.read_text()
    assert source.count(old) == 1, f"{path.name} must hold {old!r} once"
    path.write_text(source.replace(old, new))


def set_layout(root, body, outputs):
    """Make the last step write its boxes in another way."""
    script = root / SUPPRESS
    script.write_text(
        script.read_text().partition("def written")[0] + _HELPERS + body.strip("\n") + "\n"
    )
    declared = "".join(
        f'output {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}\n'
        for name, (kind, dims) in outputs.items()
    )
    mapped = "".join(f'output_map {{ key: "{name}" value: "{name}" }}\n' for name in outputs)
    for config in (root / "suppress/config.pbtxt", root / "detector/config.pbtxt"):
        text = re.sub(r'output { name: "detections".*\n.*\n', declared, config.read_text())
        config.write_text(re.sub(r'output_map { key: "detections".*\n.*\n', mapped, text))
