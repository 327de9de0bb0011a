"""Editors for requests of which only the tensors are known, by what their values look like."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from tritonproof.errors import InputError
from tritonproof.spec import Limits
from tritonproof.tasks.audio import sounds
from tritonproof.tasks.codec import Random
from tritonproof.tasks.edits.base import Ask, Editor, Measure, SizeEditor
from tritonproof.tasks.edits.numbers import NumberEditor
from tritonproof.tasks.edits.pictures import PictureEditor, as_image, has_no_tie
from tritonproof.tasks.edits.sounds import SoundEditor
from tritonproof.tasks.edits.texts import TextEditor
from tritonproof.tasks.module import domains
from tritonproof.tasks.module.probes import Axis, resized
from tritonproof.tasks.text.text_kinds import is_key, kinds_of
from tritonproof.tasks.vision.picture_files import open_picture, saved
from tritonproof.tensors import Array, Arrays, Capacity, bytes_of, row_count, strings, take_rows

_CHANNELS = (1, 3, 4)
_LEAST_PICTURE_SIDE = 16
# A row of floats that is this long, and can be longer, is taken for a sound at the usual rate.
_LEAST_SOUND = 4000
_USUAL_RATE = 16_000
_MOST_FLOAT_COLUMNS = 1024
_MOST_TEXT_COLUMNS = 16
# An axis may be a sequence, whose attention needs memory with the square of its length.
_USUAL_SIZE = 512
_MOST_SIZE = 4096
_MOST_VALUES = 1 << 23
_MOST_SEEN = 1 << 16


@dataclass(frozen=True)
class ArrayEditors:
    """What is known of a deployment's inputs. Each method gives the editors of some."""

    # Plain requests, and all the rows that show which values an input has.
    requests: Sequence[Arrays]
    pool: Sequence[Arrays]
    # The axes that may have any size, in groups that must have the same.
    free: Sequence[Sequence[Axis]]
    capacity: Capacity
    limits: Limits
    ask: Ask
    random: Random
    # Whether the deployment may refuse a size that the examples do not have.
    sizes_are_optional: bool = False

    def sizes(self, without: Sequence[str] = ()) -> SizeEditor:
        """Return the editor of the free axes, but for those of the named inputs."""
        groups = (axes for axes in self.free if axes[0][0] not in without)
        return SizeEditor([self._measure(axes) for axes in groups])

    def numbers(self, name: str, may_exceed: bool) -> Iterator[Editor]:
        """Yield the editor of an input's values, unless it is a mask."""
        arrays = [row[name] for row in self.pool if name in row and row[name].size]
        requests = [each for each in self.requests if name in each]
        if not (arrays and requests) or arrays[0].dtype.kind == "b":
            return
        like = arrays[0]
        width = like.shape[-1] if like.ndim > 1 else 1
        most = _MOST_FLOAT_COLUMNS if like.dtype.kind == "f" else domains.MAX_COLUMNS
        is_table = width <= most and like.ndim < 4 and not self._is_free(name, like.ndim - 1)
        share = _MOST_SEEN // len(arrays) + 1
        seen = np.concatenate([a.reshape(-1, width if is_table else 1)[:share] for a in arrays])
        is_mask = domains.mask_domain(name, seen[~np.isnan(seen)])
        if not is_mask:
            grow = partial(self._grown, name) if is_table else lambda request, _: request
            yield NumberEditor(
                name, requests, seen, is_table, grow, self.ask, may_exceed, self.random
            )

    def texts(self, name: str, optional: bool) -> Iterator[Editor]:
        """Yield an editor for each column of an input of strings."""
        arrays = [row[name] for row in self.pool if name in row]
        is_table = arrays[0].ndim > 1 and not self._is_free(name, arrays[0].ndim - 1)
        width = arrays[0].shape[-1] if is_table else 1
        for column in range(min(width, _MOST_TEXT_COLUMNS)):
            seen = [str(text) for array in arrays for text in array.reshape(-1, width)[:, column]]
            words = " ".join(seen)[:_MOST_SEEN].split() or ["a"]
            place = f" in '{name}'" + (f"[{column}]" if width > 1 else "")
            yield TextEditor(
                partial(_text_at, name, column),
                partial(self._with_text, name, column),
                [str(each) for each in self.random.permutation(np.array(words, object))],
                place,
                is_key=is_key(seen),
                optional=optional,
            )

    def media(self, name: str) -> Editor | None:
        """Return the editor of an input that holds a picture or a sound, in a file or not."""
        if not all(name in each for each in self.requests):
            return None
        like = self.requests[0][name]
        if like.dtype.kind == "O":
            return self._picture_files(name) or self._sound_files(name)
        if like.dtype.kind == "f" or like.dtype == np.uint8:
            return self._pictures(name, like.shape) or self._sounds(name, like)
        return None

    def _is_free(self, name: str, axis: int) -> bool:
        return any((name, axis) in axes for axes in self.free)

    def _measure(self, axes: Sequence[Axis]) -> Measure:
        name, axis = axes[0]
        longest = max((row[name].shape[axis] for row in self.pool if name in row), default=1)

        def resize(size: int, request: Arrays) -> Arrays | None:
            shapes = [(request[n].size, request[n].shape[a]) for n, a in axes if n in request]
            if not shapes or any(count * size > _MOST_VALUES * own for count, own in shapes):
                return None
            return resized(request, dict.fromkeys(axes, size))

        most = self.limits.max_length or max(_MOST_SIZE, 2 * longest)
        optional = self.sizes_are_optional and not self.limits.max_length
        unit = f"elements on axis {axis} of '{name}'"
        usual = max(_USUAL_SIZE, 2 * longest)
        return Measure(unit, resize, self.limits.min_length, usual, most, optional=optional)

    def _grown(self, name: str, request: Arrays, rows: int) -> Arrays:
        """With no batching, a table's rows are on the first axis that the deployment sees."""
        if request[name].ndim == 3 and self._is_free(name, 1):
            [axes] = (each for each in self.free if (name, 1) in each)
            rows = min(max(rows, request[name].shape[1]), self.limits.max_length or rows)
            return resized(request, dict.fromkeys(axes, rows))
        count = self.capacity.rows_for(rows)
        return take_rows(request, [row % row_count(request) for row in range(count)])

    def _with_text(self, name: str, column: int, request: Arrays, text: str) -> Arrays | None:
        is_excluded = kinds_of([text]) & set(self.limits.exclude)
        is_too_long = len(text.encode()) > (self.limits.max_length or np.inf)
        if name not in request or not request[name].size or is_excluded or is_too_long:
            return None
        items = bytes_of(request[name])
        items[column] = text.encode()
        return request | {name: strings(items, request[name].shape)}

    def _pictures(self, name: str, shape: tuple[int, ...]) -> Editor | None:
        if len(shape) < 4 or np.prod(shape[1:-3]) != 1:
            return None
        is_last = shape[-1] in _CHANNELS
        sides = [len(shape) + offset for offset in ((-3, -2) if is_last else (-2, -1))]
        has_channels = is_last or shape[-3] in _CHANNELS
        if not has_channels or min(shape[axis] for axis in sides) < _LEAST_PICTURE_SIDE:
            return None
        # Another input that shares a side, such as a mask, would no longer fit the picture.
        own = [axes for axes in self.free if any((name, axis) in axes for axis in sides)]
        is_alone = all(other == name for axes in own for other, _ in axes)
        is_free = is_alone and all(self._is_free(name, axis) for axis in sides)

        def read(request: Arrays) -> Array:
            picture = request[name][0].reshape(request[name].shape[-3:])
            return picture if is_last else np.moveaxis(picture, 0, 2)

        def write(request: Arrays, picture: Array) -> Arrays | None:
            like = request[name]
            if is_free and not self.limits.allow(*picture.shape[:2]):
                return None
            picture = picture if like.dtype.kind == "f" else picture.round().clip(0, 255)
            picture = (picture if is_last else np.moveaxis(picture, 2, 0)).astype(like.dtype)
            return self._with_row(request, name, picture.reshape(*like.shape[1:-3], *picture.shape))

        return PictureEditor(
            read,
            write,
            self.requests,
            self.random,
            is_free,
            partial(has_no_tie, self.ask),
            optional=True,
        )

    def _sounds(self, name: str, like: Array) -> Editor | None:
        axis = like.ndim - 1
        is_one_channel = like.dtype.kind == "f" and like[0].size == like.shape[-1]
        if not (is_one_channel and like.shape[-1] >= _LEAST_SOUND and [(name, axis)] in self.free):
            return None

        def write(request: Arrays, samples: Array) -> Arrays | None:
            if not self.limits.allow(len(samples)):
                return None
            row = samples.astype(like.dtype).reshape(*like.shape[1:-1], -1)
            return self._with_row(request, name, row)

        return SoundEditor(
            lambda r: r[name][0].ravel(), write, _USUAL_RATE, self.random, True, is_guess=True
        )

    def _picture_files(self, name: str) -> Editor | None:
        def read(request: Arrays) -> Array:
            return np.asarray(open_picture(request[name].flat[0], name))

        def write(request: Arrays, picture: Array) -> Arrays | None:
            with Image.open(io.BytesIO(request[name].flat[0])) as own:
                kind = "JPEG" if own.format == "JPEG" else "PNG"
            return self._with_file(request, name, saved(as_image(picture), kind))

        def pad_file(request: Arrays, count: int) -> Arrays | None:
            return self._with_file(request, name, request[name].flat[0].ljust(count, b"\0"))

        with suppress(InputError):
            for request in self.requests:
                read(request)
            return PictureEditor(
                read,
                write,
                self.requests,
                self.random,
                True,
                partial(has_no_tie, self.ask),
                pad_file,
                True,
            )
        return None

    def _sound_files(self, name: str) -> Editor | None:
        def read(request: Arrays) -> Array:
            return sounds.read_sound(request[name].flat[0], rate)

        def write(request: Arrays, samples: Array) -> Arrays | None:
            return self._with_file(request, name, sounds.saved(samples, rate))

        with suppress(ValueError, RuntimeError):
            rate = sounds.rate_of(self.requests[0][name].flat[0])
            for request in self.requests:
                read(request)
            return SoundEditor(read, write, rate, self.random, True, is_guess=True)
        return None

    def _with_file(self, request: Arrays, name: str, content: bytes) -> Arrays | None:
        if request[name][0:1].size != 1 or not self.limits.allow(len(content)):
            return None
        return self._with_row(
            request, name, np.array([content], object).reshape(request[name].shape[1:])
        )

    def _with_row(self, request: Arrays, name: str, row: Array) -> Arrays:
        return self.capacity.fill(take_rows(request, [0]) | {name: row[None]})


def _text_at(name: str, column: int, request: Arrays) -> str:
    has_text = name in request and request[name].size
    return bytes_of(request[name])[column].decode(errors="ignore") if has_text else ""
