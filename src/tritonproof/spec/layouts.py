"""Expand a spec that lists several pipeline layouts or precisions into one spec for each."""

from tritonproof.spec.fields import Spec
from tritonproof.spec.loading import derived_name
from tritonproof.spec.resolution import standard_of


def each_layout(spec: Spec) -> list[Spec]:
    """Return a spec for each precision of each layout, or the spec itself if it lists neither.

    The first keeps the model's name. Each precision has a golden file of its own, which only the
    first layout may record.
    """
    return [each for layout in _layouts(spec) for each in _precisions(layout)]


def _precisions(spec: Spec) -> list[Spec]:
    # One precision that is given too, as on the command line, picks from the list.
    listed = list(dict.fromkeys(spec.precisions))
    specs = []
    declared = standard_of(spec).declared_precision
    chosen = [declared] if declared and listed else listed
    for precision in chosen:
        update: dict[str, object] = {"precisions": (), "precision": precision}
        if precision != listed[0]:
            update |= _renamed(spec, str(precision))
        specs.append(spec.model_copy(update=update))
    return specs or [spec]


def _renamed(spec: Spec, label: str) -> dict[str, object]:
    report_dir = spec.report_dir and spec.report_dir / label
    return {"name": f"{derived_name(spec)}-{label}", "report_dir": report_dir}


def _layouts(spec: Spec) -> list[Spec]:
    if not spec.layouts:
        return [spec]
    if spec.pipeline.stages:
        raise spec.mistake("layouts", "'layouts' and 'stages' both say how to cut it. Keep one.")
    specs: list[Spec] = []
    for layout in dict.fromkeys(spec.layouts):
        update: dict[str, object] = {
            "layouts": (),
            "pipeline": spec.pipeline.model_copy(update={"stages": layout}),
        }
        if specs:
            label = "whole" if layout == (1,) else f"stages-{'-'.join(map(str, layout))}"
            update |= _renamed(spec, label) | {"update_golden": False}
        specs.append(spec.model_copy(update=update))
    return specs
