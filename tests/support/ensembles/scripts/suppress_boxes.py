"""Keep the best boxes of each class, and put them back into the frame."""

import numpy as np
from step import ScriptStep

MIN_SCORE = 0.4
MAX_OVERLAP = 0.3
MAX_CANDIDATES = 30
MAX_BOXES = 10
MIN_SIDE = 4


class TritonPythonModel(ScriptStep):
    def answer(self, raw, placing):
        rows = raw[0]
        scores = rows[:, 4:].max(axis=1)
        classes = rows[:, 4:].argmax(axis=1)
        corners = np.concatenate(
            [rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], axis=1
        )
        order = np.argsort(-scores, kind="stable")[:MAX_CANDIDATES]
        order = order[scores[order] > MIN_SCORE]
        kept = []
        for number in order:
            rivals = [each for each in kept if classes[each] == classes[number]]
            if all(overlap(corners[number], corners[each]) <= MAX_OVERLAP for each in rivals):
                kept.append(number)
        boxes = self.in_frame(corners, *placing[0])
        kept = [each for each in kept if min(boxes[each, 2:] - boxes[each, :2]) >= MIN_SIDE]
        kept = kept[:MAX_BOXES]
        found = np.zeros((1, MAX_BOXES, 6), np.float32)
        for place, number in enumerate(kept):
            found[0, place] = [*boxes[number], scores[number], classes[number]]
        return {"found": found, "count": np.array([[len(kept)]], np.int32)}

    def in_frame(self, corners, scale, left, top, width, height):
        boxes = corners.copy()
        boxes[:, 0::2] -= left
        boxes[:, 1::2] -= top
        boxes /= scale
        boxes[:, 0::2] = boxes[:, 0::2].clip(0, width)
        boxes[:, 1::2] = boxes[:, 1::2].clip(0, height)
        return boxes


def overlap(one, other):
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])
    shared = sides.clip(0).prod()
    areas = (one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod()
    return shared / (areas - shared)
