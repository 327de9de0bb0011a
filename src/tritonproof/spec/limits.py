"""The part of a spec that declares which inputs a model need not take."""

from typing import Annotated, Literal

from pydantic import PositiveInt

from tritonproof.spec.section import CommaList, Section

Padding = Literal["right", "left", "holes"]
# The kinds of input that probes send, and that a deployment may be spared.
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
    "missing-values",
    "unseen-values",
]


class Limits(Section):
    """The inputs that a model is declared to support. Probes stay inside these limits."""

    padding: Annotated[tuple[Padding, ...], CommaList] = ("right", "left", "holes")
    """The kinds of padding that it takes."""
    min_length: PositiveInt = 1
    """The shortest input, in tokens, pixels or samples."""
    max_length: PositiveInt | None = None
    """The longest input."""
    max_batch_size: PositiveInt | None = None
    """The most rows in a request."""
    exclude: Annotated[tuple[InputKind, ...], CommaList] = ()
    """The kinds of raw input and of values that it need not take."""

    def allow(self, *sizes: int) -> bool:
        """Say whether all of these are between the least and the greatest length."""
        return self.min_length <= min(sizes) and max(sizes) <= (self.max_length or max(sizes))
