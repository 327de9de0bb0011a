"""Gather both sides' boxes in some pictures, to name a detector's mistake from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from tritonproof.core.results import Diagnosis
from tritonproof.errors import RequestFailed
from tritonproof.tasks.detection.boxes import POSITION, SCORE, Boxes
from tritonproof.tasks.detection.codec import picture_size
from tritonproof.tasks.detection.guessing import sample_of
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.detection.mistakes import PictureBoxes, box_mistakes, has_other_scores
from tritonproof.tensors import Arrays, row_count
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.session import TensorSession

_EDITED_PICTURES = 12


def with_box_mistakes(
    found: Diagnosis, failed: TensorComparison, log: RequestLog, session: TensorSession
) -> Diagnosis:
    """Add the known mistakes that would make the served boxes of the reference's."""
    if POSITION not in (failed.answer or {}) or failed.caveat:
        return found
    edited = (each.request for own in log.failed_edits.values() for each in own)
    examples = session.requests_for(sample_of(session.examples))
    pictures: list[PictureBoxes] = []
    for request in (*examples, *islice(edited, _EDITED_PICTURES)):
        with suppress(RequestFailed, ReferenceFailed):
            own = session.comparator.expect(request).outputs
            pictures += _pictures(request, own, session.client.run(request), failed, session)
    pictures += _pictures(failed.request, failed.expected.outputs, failed.answer, failed, session)
    if found.step and found.stage == "unknown" and has_other_scores(pictures):
        # The last step was named only for want of a reference for the others.
        found = replace(found, step=None, reason="Nothing between its steps can be compared.")
    return found.hinting(*box_mistakes(pictures))


def _pictures(
    request: Arrays, own: Arrays, served: Arrays, failed: TensorComparison, session: TensorSession
) -> Iterator[PictureBoxes]:
    if len(served.get(POSITION, ())) != row_count(request):
        return
    in_pixels = BoxLayout(session.binding.signature.box_readings).in_pixels
    tolerances = failed.tolerances
    for row in range(row_count(request)):
        size = picture_size(request, row)
        ours, theirs = (
            replace(Boxes.in_row(side, row), in_pixels=in_pixels).scaled(size, in_pixels=True)
            for side in (own, served)
        )
        slack = max(
            tolerances.allowed(POSITION) * (1 if in_pixels else max(size)), 1e-4 * max(size)
        )
        is_rounded = (theirs.corners % 1 == 0).all()
        score_slack = tolerances.allowed(SCORE) if SCORE in own else 0
        yield PictureBoxes(ours, theirs, size, score_slack, slack + is_rounded)
