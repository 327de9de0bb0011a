"""Send pictures and sounds to a deployment whose reference prepares them itself."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, UNSTATED_MAX_ROWS, Binding, Port
from tritonproof.errors import InputError
from tritonproof.spec import Spec
from tritonproof.tasks.audio.raw_sound import SoundCodec
from tritonproof.tasks.audio.sounds import AUDIO
from tritonproof.tasks.codec import Codec, InputSpace, Prediction, Random
from tritonproof.tasks.media_codec import file_port
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.signature.options import DataOptions
from tritonproof.tasks.vision.images import picture_of
from tritonproof.tasks.vision.picture_probes import PictureSpace
from tritonproof.tasks.vision.picture_requests import IMAGE
from tritonproof.tasks.vision.raw_images import PictureCodec, decoded_port
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Array, Arrays, Capacity, Signature, TensorInfo

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])
_PIXEL_PHRASES = {
    "0-1": "from 0 to 1",
    "0-255": "from 0 to 255",
    "imagenet": "normalised as for ImageNet",
}
_NAMES = {IMAGE: "image|img|pic|photo|frame|pixel", AUDIO: "audio|wav|speech|sound|sample|signal"}
_KEPT_PICTURES = 8
_LONGEST_KEPT_SIDE = 960
_LONGEST_USUAL_SIDE = 400


@dataclass(frozen=True)
class GivenFile(Media):
    """A picture or a sound, which both sides get in the same form."""

    kind: str = IMAGE

    def refusal(self, error: Exception) -> InputError:
        """Return the error for a reference that does not take this file as it was sent."""
        return InputError(
            f"{self.where or self.id}: the reference refuses it: {error}. It is given the "
            "deployment's own inputs. If those are in base64, add --option base64=true."
        )


@dataclass(frozen=True)
class FileInputs:
    """A deployment's inputs, of which one takes the file."""

    offered: Signature
    kind: str
    options: DataOptions

    @cached_property
    def carrier(self) -> TensorInfo:
        """The input that takes the file, by its type and shape and then by its name."""
        given = self.options.inputs
        fitting = [i for i in self.offered.inputs if self._fits(i) and i.name not in given]
        required = [info for info in fitting if not info.optional] or fitting
        named = [info for info in required if re.search(_NAMES[self.kind], info.name.lower())]
        if len(named or required) == 1:
            return (named or required)[0]
        listed = ", ".join(f"'{i.name}' {i.datatype} {list(i.shape)}" for i in self.offered.inputs)
        raise InputError(
            f"Cannot tell which input takes each {self._noun}: the deployment has {listed}. Give "
            "the others' values under task_options.inputs in a spec, or give recorded requests."
        )

    def applied_to(self, outputs: Binding, by_row: bool) -> Binding:
        """Put these inputs in place of a binding's own.

        With `by_row`, a deployment that Triton does not batch gives a row for each file.
        """
        port = self._port()
        info = self.carrier
        has_rows = bool(self.offered.max_batch_size) or len(info.shape) >= len(port.axes)
        inputs = {port.name: info if has_rows else replace(info, shape=(1, *info.shape))}
        others = [each for each in self.offered.inputs if each is not info]
        fillers = {each.name: filler for each in others if (filler := self._filler(each, has_rows))}
        capacity = self._capacity(inputs[port.name], port, by_row)
        binding = replace(
            outputs,
            inputs=inputs | {each.name: each for each in others if each.name in fillers},
            fillers=fillers,
            capacity=capacity,
            notes=(self._note(port),),
            input_ports=(port,),
        )
        unbatched = set() if has_rows else {port.name}
        if self.offered.max_batch_size or capacity.max_rows == 1:
            unbatched |= outputs.unbatched & outputs.outputs.keys()
            return replace(binding, unbatched=frozenset(unbatched))
        own = {each.name: each for each in self.offered.outputs if each.name in outputs.outputs}
        return replace(binding, outputs=own, unbatched=frozenset(unbatched))

    def codec(
        self,
        binding: Binding,
        examples: Sequence[Media],
        spec: Spec,
        predict: Callable[[Arrays], Prediction],
    ) -> Codec:
        """Return the codec of the pictures or the sounds."""
        shared: dict[str, Any] = {
            "port": binding.input_ports[0],
            "capacity": binding.capacity.within(spec.limits.max_batch_size),
            "limits": spec.limits,
            "resampling_is_free": spec.resampling == "quality",
            "predict_one": predict,
            "finish": lambda _, outputs: outputs,
            "in_base64": self.options.base64,
        }
        if self.kind == AUDIO:
            return SoundCodec(**shared, rate=self.options.sample_rate, extractor=None)
        return _GivenPictures(
            **shared,
            served_shape=binding.inputs[IMAGE].shape,
            prepare_one=np.asarray,
            keeps_shape=True,
            has_mask=False,
            may_find_objects=True,
            examples=examples,
        )

    @property
    def _noun(self) -> str:
        return "picture" if self.kind == IMAGE else "sound"

    def _fits(self, info: TensorInfo) -> bool:
        if info.datatype == "BYTES" or (
            info.datatype == "UINT8" and DYNAMIC in info.shape[-1:] and len(info.shape) < 3
        ):
            return True
        if self.kind == IMAGE:
            return info.datatype in ("UINT8", *FLOAT_TYPES) and len(info.shape) in (3, 4)
        is_row = math.prod(map(abs, info.shape[1:-1])) == 1 and info.shape[-1:] != (1,)
        return info.datatype in ("INT16", *FLOAT_TYPES) and bool(info.shape) and is_row

    def _port(self) -> Port:
        info = self.carrier
        is_file = info.datatype == "BYTES" or (info.datatype == "UINT8" and len(info.shape) < 3)
        if is_file:
            return file_port(self.kind, info)
        if self.kind == AUDIO:
            return Port(AUDIO, "float", axes=(BATCH, LENGTH), to_wire=partial(_samples, info))
        port = decoded_port(info)
        if port.kind == "integer":
            return port
        return replace(
            port, to_wire=partial(_floats, self.options.pixels, port.axes[1] != "height")
        )

    def _capacity(self, info: TensorInfo, port: Port, by_row: bool) -> Capacity:
        length = info.shape[-1] if LENGTH in port.axes and info.shape[-1] != DYNAMIC else None
        if self.offered.max_batch_size:
            return Capacity(self.offered.max_batch_size, fixed_length=length)
        if info.shape[0] == DYNAMIC and by_row:
            return Capacity(UNSTATED_MAX_ROWS, fixed_length=length)
        return Capacity(max(info.shape[0], 1), True, length)

    def _filler(self, info: TensorInfo, has_rows: bool) -> Callable[[Arrays], Array] | None:
        """Return what fills an input beside the file, or None for an optional one."""
        name = info.name.lower()
        takes_samples = LENGTH in self._port().axes
        value: Callable[[Array], Any]
        if info.name in self.options.inputs:
            value = lambda _: self.options.inputs[info.name]  # noqa: E731
        elif self.kind == AUDIO and re.search(r"rate|\bsr\b", name):
            value = lambda _: self.options.sample_rate  # noqa: E731
        elif takes_samples and "len" in name:
            value = lambda samples: samples.shape[1]  # noqa: E731
        elif takes_samples and "mask" in name:
            value = lambda samples: np.ones(samples.shape[1])  # noqa: E731
        elif info.optional:
            return None
        else:
            raise InputError(
                f"The deployment needs '{info.name}' beside each {self._noun}. Give its value in a "
                f"spec, as 'task_options: {{inputs: {{{info.name}: VALUE}}}}'."
            )
        return lambda arrays: _filled(
            info, value(arrays[self.kind]), len(arrays[self.kind]), has_rows
        )

    def _note(self, port: Port) -> str:
        form = "its file, in base64" if self.options.base64 else "its file"
        if LENGTH in port.axes:
            form = f"one channel at {self.options.sample_rate:,} Hz (--option sample_rate)"
        elif "height" in port.axes:
            form = "RGB pixels"
            if port.kind == "float":
                form += f" {_PIXEL_PHRASES[self.options.pixels]} (--option pixels)"
            if DYNAMIC not in self.carrier.shape[-3:]:
                form += ", stretched to that input's size"
        return f"Sent each {self._noun} to '{self.carrier.name}' as {form}."


@dataclass
class _GivenPictures(PictureCodec):
    """Cuts its probes from the user's own pictures, since nothing says what the model looks for."""

    examples: Sequence[Media]

    @cached_property
    def usual_size(self) -> tuple[int, int]:
        first = self._own[0].copy()
        first.thumbnail((_LONGEST_USUAL_SIDE,) * 2)
        return self.fixed_size or first.size

    def space(self, random: Random) -> InputSpace:
        return PictureSpace(self, random, self._own)

    @cached_property
    def _own(self) -> list[Any]:
        pictures = []
        for example in self.examples[:_KEPT_PICTURES]:
            pictures.append(picture_of(example))
            pictures[-1].thumbnail((_LONGEST_KEPT_SIDE,) * 2)
        return pictures


def _floats(form: str, has_channels_first: bool, levels: Array) -> Array:
    if form == "0-255":
        return levels
    shares = levels / np.float32(255)
    if form == "0-1":
        return shares
    shape = (3, 1, 1) if has_channels_first else (3,)
    return (shares - _IMAGENET_MEAN.reshape(shape)) / _IMAGENET_DEVIATION.reshape(shape)


def _samples(info: TensorInfo, samples: Array) -> Array:
    if info.datatype == "INT16":
        samples = (samples * 32768).round().clip(-32768, 32767)
    return samples.reshape(len(samples), *[1] * (len(info.shape) - 2), -1)


def _filled(info: TensorInfo, value: Any, rows: int, has_rows: bool) -> Array:
    """Give a value the shape that an input declares, once for each row."""
    values = np.ravel(value).astype(str if info.datatype == "BYTES" else float)
    by_row = has_rows and info.shape[:1] == (DYNAMIC,)
    own = info.shape[1:] if by_row else info.shape
    free = max(values.size // math.prod(map(abs, own)), 1)
    shape = [free if size == DYNAMIC else size for size in own]
    return np.resize(values, [rows, *shape] if by_row else shape)
