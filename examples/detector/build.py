"""Export the network into a model repository, and draw a small data set in COCO's format.

python build.py REPOSITORY DATA [PICTURES]
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from network import SIDE, Detector
from PIL import Image

COLOURS = ("red", "green", "blue")


def export(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Detector().eval(),
        (torch.rand(2, 3, SIDE, SIDE),),
        path,
        output_names=["candidates"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        external_data=False,
        verbose=False,
    )


def draw(folder, count):
    random = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number in range(1, count + 1):
        width, height = [(400, 300), (480, 270), (300, 400)][number % 3]
        levels = random.integers(20, 60, (height, width, 3), np.uint8)
        x = y = 0
        for order, colour in enumerate(random.permutation(3)[: random.integers(1, 4)].tolist()):
            w, h = random.integers(60, 90, 2).tolist()
            # In every other picture, the second patch lies mostly over the first.
            if order == 1 and number % 2:
                x, y = x + 12, y + 9
            else:
                x, y = random.integers(5, (width - 105, height - 105)).tolist()
            levels[y : y + h, x : x + w, colour] = random.integers(190, 250) + random.integers(
                6, size=(h, w)
            )
            annotations.append(
                {"image_id": number, "category_id": colour + 1, "bbox": [x, y, w, h]}
            )
        Image.fromarray(levels).save(folder / f"images/{number}.jpg", quality=95)
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": width, "height": height}
        )
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, 1)]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(labels))


if __name__ == "__main__":
    export(Path(sys.argv[1], "network/1/model.onnx"))
    draw(Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 16)
