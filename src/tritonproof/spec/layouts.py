"""Expand a spec that lists several pipeline layouts into one spec for each layout."""

from tritonproof.spec.fields import Spec
from tritonproof.spec.loading import derived_name


def each_layout(spec: Spec) -> list[Spec]:
    """Return a spec for each layout, or the spec itself if it lists none.

    The first keeps the model's name, and is the only one that may record the golden file.
    """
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
            update |= {"name": f"{derived_name(spec)}-{label}", "update_golden": False}
            update |= {"report_dir": spec.report_dir and spec.report_dir / label}
        specs.append(spec.model_copy(update=update))
    return specs
