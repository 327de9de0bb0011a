"""Settle where a served detector's outputs hold its boxes, from a sample of its answers."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tritonproof.core.ignoring import without_fields
from tritonproof.core.runner import Runner
from tritonproof.errors import InputError, RequestFailed, did_you_mean
from tritonproof.tasks.base import Example
from tritonproof.tasks.detection.base import DetectionTask
from tritonproof.tasks.detection.boxes import Boxes, Size
from tritonproof.tasks.detection.codec import has_rows, picture_size
from tritonproof.tasks.detection.guessing import LayoutGuesser, answered_sample
from tritonproof.tasks.detection.layouts import BoxLayout, is_within
from tritonproof.tensors import DYNAMIC, Arrays, Signature, numpy_type
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.interface import Interface, without_ignored
from tritonproof.validation.tensors.reference import bound_reference


def with_box_readings(
    run: Run, task: DetectionTask, model: Runner, signature: Signature
) -> Signature:
    """Return the signature with the layout that the user gave, or that its values fit."""
    offered = without_ignored(signature, run)
    requests, guesser = _sample(run, task, model, offered)
    layout = task.pinned_layout()
    names = [info.name for info in offered.outputs]
    for key in layout.fields if layout else ():
        if not any(is_within(key, name) for name in names):
            hint = did_you_mean(key, names)
            raise run.standard.mistake("readings", f"the deployment has no output '{key}'. {hint}")
    layout = layout or _guessed(run, task, offered, requests, guesser)
    unread = tuple(key for key in guesser.unread(layout) if key not in names)
    return replace(signature, box_readings=layout.readings, unread_fields=unread)


def _sample(
    run: Run, task: DetectionTask, model: Runner, offered: Signature
) -> tuple[list[Arrays], LayoutGuesser]:
    binding, codec = task.request_codec(offered, run.examples)

    def request_for(example: Example) -> Arrays:
        return codec.collate(codec.encode([example])[:1])

    def ask(example: Example) -> tuple[Arrays, Size] | None:
        request = request_for(example)
        # The checks will meet the same error, and report it.
        with suppress(RequestFailed):
            answer = without_fields(model.run(binding.outgoing(request)), run.standard.ignored)
            own = {info.name: answer[info.name] for info in offered.outputs if info.name in answer}
            first = {n: a[:1] if has_rows(binding) and a.ndim else a for n, a in own.items()}
            return first, picture_size(request)
        return None

    sample, guesser = answered_sample(run.examples, ask)
    return list(map(request_for, sample)), guesser


def _guessed(
    run: Run,
    task: DetectionTask,
    offered: Signature,
    requests: list[Arrays],
    guesser: LayoutGuesser,
) -> BoxLayout:
    expected = task.expected_layout(offered, run.examples)
    layouts = guesser.layouts() or LayoutGuesser([_blank(offered)], [(1, 1)]).layouts()
    if expected and (guesser.read(expected) is not None or not layouts):
        # The clients of a file or a server rely on its layout, so another one is a fault.
        if getattr(run.reference.source, "signature", None):
            return expected
        layouts = [expected, *layouts]
    if not layouts:
        shapes = ", ".join(f"'{i.name}' {i.datatype} {list(i.shape)}" for i in offered.outputs)
        raise InputError(
            f"Cannot find boxes in the deployment's outputs: {shapes}. Say what each holds, as in "
            "--reading OUTPUT=xyxy+score+class."
        )
    if run.golden_only or not requests:
        return layouts[0]
    interface = Interface.of(run, replace(offered, box_readings=layouts[0].readings))
    reference = bound_reference(run, interface.task, interface.binding, interface.codec).runner
    targets = []
    for request, size in zip(requests, guesser.sizes, strict=True):
        targets.append(Boxes.of((), ()))
        with suppress(RequestFailed):
            found = replace(Boxes.in_row(reference.run(request), 0), in_pixels=layouts[0].in_pixels)
            targets[-1] = found.scaled(size, in_pixels=False)
    return guesser.fitting(layouts, targets)


def _blank(offered: Signature) -> Arrays:
    """Return outputs of the declared shapes, for a deployment that has given none."""
    return {
        info.name: np.zeros(
            [1 if size == DYNAMIC else size for size in info.shape], numpy_type(info.datatype)
        )
        for info in offered.outputs
    }
