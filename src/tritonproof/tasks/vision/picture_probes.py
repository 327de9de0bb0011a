"""Probes for a deployment that takes image files or decoded pictures, and prepares them itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tritonproof.core.check_names import CheckName
from tritonproof.tasks.codec import InputSpace, Probe, Random, excluded_inputs, one_of
from tritonproof.tasks.vision.images import EXTREMES, made_up_picture
from tritonproof.tasks.vision.picture_files import saved
from tritonproof.tasks.vision.picture_requests import PictureRequests
from tritonproof.tensors import Arrays

_LARGEST_SIDE = 1280
_LEAST_FILE_SIDE = 160


def _turned(orientation: int) -> Callable[[Any], bytes]:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return lambda picture: saved(picture, "JPEG", exif=exif)


def _with_alpha(picture: Any) -> Any:
    return Image.merge("RGBA", (*picture.split(), Image.linear_gradient("L").resize(picture.size)))


_FILES: Mapping[str, Callable[[Any], bytes]] = {
    "a PNG": saved,
    "a JPEG": lambda picture: saved(picture, "JPEG"),
    "a progressive JPEG": lambda picture: saved(picture, "JPEG", progressive=True, subsampling=0),
    "a grey PNG": lambda picture: saved(picture.convert("L")),
    "a grey JPEG": lambda picture: saved(picture.convert("L"), "JPEG"),
    "a palette": lambda picture: saved(picture.quantize(64)),
    "an alpha channel": lambda picture: saved(_with_alpha(picture)),
    "CMYK": lambda picture: saved(picture.convert("CMYK"), "JPEG"),
    **{f"the EXIF orientation {number}": _turned(number) for number in range(2, 9)},
}


@dataclass(frozen=True)
class PictureSpace(InputSpace):
    """Made-up pictures of many sizes, in each of the ways that files hold them."""

    codec: PictureRequests
    random: Random
    # The user's pictures, which are cut up in place of made-up ones.
    seen: Sequence[Any] = ()

    @property
    def max_length(self) -> int:
        return max(self.codec.usual_size)

    @property
    def longest_accepted(self) -> int | None:
        return max(self.codec.fixed_size) if self.codec.fixed_size else None

    @property
    def gaps(self) -> Sequence[str]:
        gaps = excluded_inputs(self.codec.limits.exclude)
        if self.codec.resampling_is_free:
            gaps.append("the exact outputs for pictures that are resized")
        return gaps

    def batch(self, rows: int, length: int) -> Arrays:
        size = self.codec.usual_size
        pictures = [self._picture(size) for _ in range(self.codec.capacity.rows_for(rows))]
        return self.codec.request(pictures)

    def telling_batch(self) -> Arrays:
        width, height = self.codec.usual_size
        return self.codec.request([self._picture((2 * width + 7, 2 * height + 3))])

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        first = self._picture(self.codec.usual_size)
        patched = first.copy()
        patched.paste("magenta", (first.width // 2, first.height // 2, *first.size))
        alike = {
            "a plain image": first,
            "another last corner": patched,
            "mirrored": first.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
            "channels reversed": Image.merge("RGB", first.split()[::-1]),
        }
        probes = {
            CheckName.LOOK_ALIKES: self._probes({label: [each] for label, each in alike.items()})
        }
        if not self.codec.fixed_size:
            probes[CheckName.LENGTHS] = self._probes(self._sizes())
        return probes | ({CheckName.PREPROCESSING: self._files()} if self.codec.takes_files else {})

    def coverage_probes(self) -> tuple[list[Probe], str]:
        def extreme(change: Callable[[Any], Any]) -> Any:
            return Image.fromarray(change(np.asarray(self._picture(self.codec.usual_size))))

        pictures = {label: [extreme(change)] for label, change in EXTREMES.items()}
        return self._probes(pictures), ", ".join(pictures)

    def _picture(self, size: tuple[int, int]) -> Any:
        if not self.seen:
            return made_up_picture(self.random, *size)
        own = one_of(self.seen, self.random)
        margins = self.random.uniform(0, 0.1, (2, 2)) * own.size
        return own.resize(size, box=(*margins[0], *(own.size - margins[1])))

    def _sizes(self) -> dict[str, list[Any]]:
        side = self.max_length
        largest = self.codec.limits.max_length or _LARGEST_SIDE
        sizes = [(7, 5), (side // 2, side // 2 + 1), (side - 1, side + 1), (4 * side + 3, side)]
        sizes += [(side, 3 * side), (640, 480), (333, 500), (largest, largest * 9 // 16)]
        least = self.codec.limits.min_length
        fitting = [size for size in sizes if least <= min(size) and max(size) <= largest]
        pictures = {"{} × {}".format(*size): [self._picture(size)] for size in sorted(fitting)}
        if 3 * side <= largest and not self.codec.resampling_is_free:
            # Lines of one pixel come out differently from every way of resampling.
            lines = np.asarray(self._picture((3 * side, 2 * side + 1))).copy()
            lines[::2, ::3] = 255
            pictures["fine lines"] = [Image.fromarray(lines)]
        return pictures

    def _files(self) -> list[Probe]:
        width, height = self.codec.usual_size
        may_resize = not (self.codec.resampling_is_free or "resized" in self.codec.limits.exclude)
        size = (width + 9, height) if may_resize else (width, height)
        if may_resize and self.codec.limits.allow(_LEAST_FILE_SIDE + 9):
            # In a tiny picture, a small turn or shift moves no pixel.
            size = (max(size[0], _LEAST_FILE_SIDE + 9), max(height, _LEAST_FILE_SIDE))
        files = {label: [save(self._picture(size))] for label, save in _FILES.items()}
        mixed = [files["a JPEG"][0], saved(self._picture((width, height))), files["a palette"][0]]
        return self._probes(
            files | {"unlike files together": mixed[: self.codec.capacity.max_rows]}
        )

    def _probes(self, rows: Mapping[str, list[Any]]) -> list[Probe]:
        probes = (Probe(label, self.codec.request(each)) for label, each in rows.items())
        excluded = set(self.codec.limits.exclude)
        return [probe for probe in probes if not self.codec.traits(probe.inputs).kinds & excluded]
