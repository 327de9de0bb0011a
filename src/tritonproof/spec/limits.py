"""The part of a spec that declares which inputs a model need not take."""

from typing import Annotated, Literal

from pydantic import PositiveInt

from tritonproof.spec.section import CommaList, Section

Padding = Literal["right", "left", "holes"]
# The kinds of raw text, pictures and sound that probes send, and that a deployment may be spared.
InputKind = Literal[
    "empty",
    "upper-case",
    "accents",
    "other-scripts",
    "emoji",
    "white-space",
    "newlines",
    "too-long",
    "long-pairs",
    "grey",
    "palette",
    "alpha",
    "cmyk",
    "exif",
    "png",
    "jpeg",
    "resized",
    "flac",
    "stereo",
    "resampled",
    "wide-samples",
]


class Limits(Section):
    """The inputs that a model is declared to support. Probes stay inside these limits."""

    padding: Annotated[tuple[Padding, ...], CommaList] = ("right", "left", "holes")
    min_length: PositiveInt = 1
    max_length: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
    exclude: Annotated[tuple[InputKind, ...], CommaList] = ()
