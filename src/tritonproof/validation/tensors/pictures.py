"""Choose the pictures that a report shows, each with both sides' answers."""

import heapq
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.results import Json
from tritonproof.tasks.detection.annotations import named
from tritonproof.tasks.detection.boxes import POSITION, Boxes, Size
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.vision.carried import CarriedPicture
from tritonproof.tasks.vision.picture_files import saved
from tritonproof.tensors import row_count
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.session import TensorSession

# These bound the size of a report.
_MOST_PICTURES = 8
_LONGEST_SIDE = 480
_MOST_BOXES = 50
_MOST_CHARACTERS = 200
_ALIKE = 0.8


def differing_pictures(scores: Scores, session: TensorSession, passed: bool) -> list[Json]:
    """Return the examples' pictures on which the two sides differ most."""
    # Where every request passed, only a difference that is plain to see is worth a picture.
    bound = _ALIKE if passed else 1 - 1e-4
    likenesses = ((each, number) for number, each in enumerate(_likenesses(scores)) if each < bound)
    codec = session.comparator.codec
    shown = []
    for _, number in heapq.nsmallest(_MOST_PICTURES, likenesses):
        example = scores.examples[number]
        picture = CarriedPicture.find(codec.collate(codec.encode([example])[:1]))
        answers = scores.reference[number], scores.served[number]
        entry = picture and _entry(f"Example {example.id}", picture, answers, session)
        if not entry:
            break
        shown.append(entry)
    return shown


def failing_picture(failed: TensorComparison, session: TensorSession) -> Json | None:
    """Return the first picture of a failed request whose own answer is wrong."""
    row = next(_failing_rows(failed), 0)
    picture = CarriedPicture.find(failed.request, row)
    if picture is None:
        return None
    answers: list[Any] = ["", "" if failed.answer else None]
    if POSITION in failed.expected.outputs:
        in_pixels = BoxLayout(session.binding.signature.box_readings).in_pixels
        answers = [
            replace(Boxes.in_row(side, row), in_pixels=in_pixels) if side else None
            for side in (failed.expected.outputs, failed.answer)
        ]
    return _entry(f"A request that failed: {failed.worst.message}", picture, answers, session)


def _failing_rows(failed: TensorComparison) -> Iterator[int]:
    for row in range(row_count(failed.request) if failed.answer else 0):
        only = replace(failed.expected, significant=failed.expected.significant.copy())
        only.significant[np.arange(len(only.significant)) != row] = False
        if compare_outputs(only, failed.answer).ratio(failed.tolerances) > 1:
            yield row


def _likenesses(scores: Scores) -> Iterator[float]:
    agreements = next(iter(scores.agreements.values()))
    for ours, theirs, agreement in zip(scores.reference, scores.served, agreements, strict=True):
        yield (
            ours.likeness(theirs)
            if isinstance(theirs, Boxes) and isinstance(ours, Boxes)
            else agreement
        )


def _entry(
    title: str, picture: CarriedPicture, answers: Any, session: TensorSession
) -> Json | None:
    image = picture.shown()
    if image is None:
        return None
    size = image.size
    image.thumbnail((_LONGEST_SIDE,) * 2)
    ours, theirs = (_answer(each, size, session) for each in answers)
    return {
        "title": title[:_MOST_CHARACTERS],
        "width": size[0],
        "height": size[1],
        "jpeg": b64encode(saved(image, "JPEG", quality=70)).decode(),
        "reference": ours,
        "served": theirs,
    }


def _answer(prediction: Any, size: Size, session: TensorSession) -> Json:
    if not isinstance(prediction, Boxes):
        text = "request failed" if prediction is None else str(prediction)
        return {"text": text[:_MOST_CHARACTERS], "boxes": []}
    boxes = named(prediction.confident, getattr(session.task, "class_names", {})).scaled(size, True)
    order = np.argsort(-boxes.any_scores, kind="stable")[:_MOST_BOXES]
    listed = [
        {
            "class": boxes.classes[place][:_MOST_CHARACTERS],
            "score": round(float(boxes.any_scores[place]), 3),
            "corners": np.nan_to_num(boxes.corners[place]).round(1).tolist(),
        }
        for place in order
    ]
    return {"text": str(boxes)[:_MOST_CHARACTERS], "boxes": listed}
