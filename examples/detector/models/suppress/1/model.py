"""Keep the best boxes of each class, and put them back into the picture."""

import numpy as np
import triton_python_backend_utils as triton

MIN_SCORE = 0.4
MAX_OVERLAP = 0.35
MAX_BOXES = 20


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        candidates, placing = (
            triton.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("candidates", "placing")
        )
        found = [
            in_picture(best(rows), *each) for rows, each in zip(candidates, placing, strict=True)
        ]
        outputs = written(found, placing[:, 3:])
        return triton.InferenceResponse([triton.Tensor(*each) for each in outputs.items()])


def best(rows):
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    rows = rows[rows[:, 4] > MIN_SCORE]
    rows[:, :4] = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    kept = []
    for row in rows:
        rivals = [each for each in kept if each[5] == row[5]]
        if len(kept) < MAX_BOXES and all(overlap(row, each) <= MAX_OVERLAP for each in rivals):
            kept.append(row)
    return np.reshape(kept, (-1, 6))


def overlap(one, other):
    shared = (np.minimum(one[2:4], other[2:4]) - np.maximum(one[:2], other[:2])).clip(0).prod()
    return shared / ((one[2:4] - one[:2]).prod() + (other[2:4] - other[:2]).prod() - shared)


def in_picture(rows, scale, left, top, width, height):
    # The planted mistake: the margin is taken off after the scale is undone, and not before.
    corners = rows[:, :4] / scale - (left, top, left, top)
    rows[:, :4] = corners.clip(0, (width, height, width, height))
    return rows


def written(found, sizes):
    detections = np.zeros((len(found), MAX_BOXES, 6), np.float32)
    for padded, rows in zip(detections, found, strict=True):
        padded[: len(rows)] = rows
    return {"detections": detections, "count": np.array([[len(rows)] for rows in found], np.int32)}
