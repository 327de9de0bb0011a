"""A deployment that takes a picture as floats, under a name that does not say which floats."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tritonproof.core.binding import Port
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import PIXELS
from tritonproof.tensors import FLOAT_TYPES, Array, Signature, TensorInfo

# A picture of any size, with levels from 0 to 255, which the deployment resizes by itself.
ANY_SIZE = "any size"


@dataclass(frozen=True)
class FloatForm:
    """How the model's own input becomes what is sent."""

    # What white is, where black is 0. With None, the model's own values are sent.
    white: float | None
    channels_last: bool

    @property
    def phrase(self) -> str:
        levels = (
            f"from 0 to {self.white:g}" if self.white else "as the model's processor gives them"
        )
        place = "last" if self.channels_last else "first"
        return f"takes pixels {levels}, with their channels {place}"

    def port(self, own: Port, served: str, processor: ImageProcessor) -> Port:
        """Return the model's own port, as a deployment of this form has it."""
        batch, channels, *sides = own.axes
        axes = (batch, *sides, channels) if self.channels_last else own.axes
        return replace(own, axes=axes, served=served, to_wire=partial(self._sent, processor))

    def _sent(self, processor: ImageProcessor, pixels: Array) -> Array:
        if self.white:
            black, white = (
                a[:, a.shape[1] // 2, a.shape[2] // 2, None, None]
                for a in processor.black_and_white
            )
            pixels = (pixels.astype(float) - black) / (white - black) * self.white
        return np.moveaxis(pixels, 1, -1) if self.channels_last else pixels


FLOAT_FORMS = {
    f"{white or 'own'} {'last' if last else 'first'}": FloatForm(white, last)
    for white in (None, 255, 1)
    for last in (False, True)
}


def unnamed_floats(offered: Signature, name_map: Mapping[str, str]) -> TensorInfo | None:
    """Return the deployment's only input, if it holds floats under another name than ours."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].datatype not in FLOAT_TYPES:
        return None
    is_named = PIXELS in {required[0].name.lower(), *name_map, *name_map.values()}
    return None if is_named else required[0]
