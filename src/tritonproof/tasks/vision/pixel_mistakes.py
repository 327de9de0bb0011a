"""Say, in the user's terms, how a deployment's pixels differ from its model's processor's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tritonproof.tasks.vision.images import PIXELS
from tritonproof.tasks.vision.picture_requests import PictureRequests
from tritonproof.tensors import Array, Arrays

# These are in grey levels: the rounding of a float, and what resampling leaves in a large patch.
_ROUNDING = {2: 0.3, 4: 0.01, 8: 0.01}
_RESAMPLING = 6.0
_PATCHES = 4
_BGR = "gives pixels whose channels are BGR"
RESAMPLES = (
    "resamples in another way than the model's processor, as OpenCV does against Pillow. If that "
    "is meant, have it judged as quality with --resampling quality"
)
# What a script may do to a picture before it resizes it to the model's size.
_FORMS: Mapping[str, Callable[[Any], Any]] = {
    "squeezes the whole picture, where the model's processor crops it": lambda picture: picture,
    "crops the middle square, unlike the model's processor": lambda picture: ImageOps.fit(
        picture, (min(picture.size),) * 2
    ),
    "turns the picture grey": lambda picture: picture.convert("L").convert("RGB"),
}


@dataclass(frozen=True)
class _Scaling:
    """Each channel's pixel is (its grey level - shift) / divisor."""

    divisor: Array
    shift: Array

    def levels(self, pixels: Array) -> Array:
        return pixels * self.divisor[:, None, None] + self.shift[:, None, None]

    def difference(self, own: "_Scaling", slack: float) -> str:
        parts = []
        if not np.allclose(self.divisor, own.divisor, rtol=slack / 255):
            parts.append(f"divides by {_numbers(self.divisor)}, not {_numbers(own.divisor)}")
        ours, theirs = (each.shift / each.divisor for each in (self, own))
        is_same = np.allclose(ours, theirs, atol=slack / abs(own.divisor).max())
        if not is_same and not np.allclose(self.shift, own.shift, atol=slack):
            parts.append(f"subtracts {_numbers(self.shift)}, not {_numbers(own.shift)}")
        return ", and ".join(parts)


def _numbers(values: Array) -> str:
    shown = [f"{round(value, 3) + 0:.4g}" for value in values.tolist()]
    return shown[0] if len(set(shown)) == 1 else f"({', '.join(shown)})"


def compare_pixels(
    codec: PictureRequests, inputs: Arrays, tensors: Arrays
) -> dict[str, str | None]:
    """Judge the prepared pixels among a step's inputs, and any picture that is only decoded."""
    black, white = (codec.prepare_one(Image.new("RGB", (64, 64), c)) for c in ("black", "white"))
    low, high = (each.mean(axis=(1, 2), dtype=float) for each in (black, white))
    scaling = _Scaling(255 / (high - low), -255 * low / (high - low))
    levels = scaling.levels(codec.prepare(inputs)[PIXELS])
    unscaled = _Scaling(np.ones_like(low), np.zeros_like(low))
    found = {}
    for name, array in tensors.items():
        if array.ndim != 4 or len(array) != len(levels):
            continue
        last = array.shape[3] == levels.shape[1] != array.shape[1]
        got = np.moveaxis(array, 3, 1) if last else array
        is_float = array.dtype.kind == "f"
        if got.shape == levels.shape:
            own = scaling if is_float else unscaled
            slack = _ROUNDING[array.itemsize] if is_float else 0.51
            found[name] = _difference(got, own, slack, _versions(codec, inputs, scaling, levels))
        elif array.dtype == np.uint8:
            found |= _compare_decoded(codec, inputs, name, got, unscaled)
    resampled = [name for name, words in found.items() if words == RESAMPLES]
    return found | dict.fromkeys(resampled, _small_difference(codec, inputs, levels))


def _small_difference(codec: PictureRequests, inputs: Arrays, levels: Array) -> str | None:
    """Blame resampling only where there was some, and the user has not allowed it."""
    if codec.is_approximate(inputs):
        return None
    is_flat = np.ptp(levels, axis=(2, 3)).max() < 1
    if is_flat or not codec.traits(inputs).kinds & {"resized", "jpeg"}:
        return f"gives pixels up to {_RESAMPLING:g} grey levels from the model's processor's"
    return RESAMPLES


def _compare_decoded(
    codec: PictureRequests, inputs: Arrays, name: str, got: Array, unscaled: _Scaling
) -> dict[str, str | None]:
    upright, stored = (
        np.moveaxis(np.asarray(codec.pictures_in(inputs, turn)[0]), 2, 0)[None]
        for turn in (True, False)
    )
    versions = [
        ("", upright),
        ("ignores the EXIF rotation", stored),
        (_BGR, upright[:, ::-1]),
    ]
    fitting = [(words, each) for words, each in versions if each.shape == got[:1].shape]
    return {name: _difference(got[:1], unscaled, 0.51, iter(fitting))} if fitting else {}


def _versions(
    codec: PictureRequests, inputs: Arrays, scaling: _Scaling, levels: Array
) -> Iterator[tuple[str, Array]]:
    """Yield the right grey levels, and then what each common mistake would make of them."""
    yield "", levels
    yield _BGR, levels[:, ::-1]
    stored = codec.pictures_in(inputs, upright=False)
    unturned = np.stack([codec.prepare_one(each) for each in stored])
    if unturned.shape == levels.shape:
        yield "ignores the EXIF rotation", scaling.levels(unturned)
    yield "inverts the colours", 255 - levels
    yield "mirrors the picture", levels[..., ::-1]
    yield "turns the picture upside down", levels[..., ::-1, :]
    yield "swaps height and width", levels.swapaxes(2, 3).reshape(levels.shape)
    reshaped = np.moveaxis(levels, 1, 3).reshape(levels.shape)
    yield "reshapes HWC to CHW, and does not transpose it", reshaped
    pictures = codec.pictures_in(inputs)
    if levels.shape[1] == 3:
        size = levels.shape[:1:-1]
        for words, form in _FORMS.items():
            formed = np.stack([np.asarray(form(each).resize(size)) for each in pictures])
            yield words, np.moveaxis(formed, 3, 1)


def _difference(
    got: Array, own: _Scaling, slack: float, versions: Iterator[tuple[str, Array]]
) -> str | None:
    known = [next(versions)]
    if not known[0][0] and np.abs(own.levels(got) - known[0][1]).max() <= slack:
        return None
    known += versions
    if not np.isfinite(got).all():
        return "gives pixels that are not finite"
    for coarse in (False, True):
        for words, levels in known:
            sides = [_patches(each) if coarse else each for each in (got, levels)]
            allowed = _RESAMPLING if coarse else slack
            is_own = np.abs(own.levels(sides[0]) - sides[1]).max() <= allowed
            fitted = own if is_own else _fit(*sides)
            if fitted and np.abs(fitted.levels(sides[0]) - sides[1]).max() <= allowed:
                # A script that reverses the channels last has reversed their scaling too.
                turned = _Scaling(fitted.divisor[::-1], fitted.shift[::-1])
                is_turned = words == _BGR and not turned.difference(own, 2 * allowed)
                scaled = "" if is_turned else fitted.difference(own, 2 * allowed)
                return ", and ".join(filter(None, (words, scaled))) or RESAMPLES
    return "gives other pixels than the model's processor"


def _patches(pixels: Array) -> Array:
    """Average over a few large patches, which any honest resampling leaves nearly alike."""
    for axis in (2, 3):
        parts = np.array_split(pixels, min(_PATCHES, pixels.shape[axis]), axis)
        pixels = np.stack([part.mean(axis, dtype=float) for part in parts], axis)
    return pixels


def _fit(got: Array, levels: Array) -> _Scaling | None:
    """Find the scaling that would lead from the levels to these pixels, channel by channel."""
    channels = [
        [np.ravel(side[:, n]).astype(float) for side in (got, levels)] for n in range(got.shape[1])
    ]
    if any(np.ptp(pixels) == 0 or np.ptp(grey) < 4 * _RESAMPLING for pixels, grey in channels):
        return None
    divisor, shift = np.array([np.polyfit(x, y, 1) for x, y in channels]).T
    return _Scaling(divisor, shift) if (divisor > 0).all() else None
