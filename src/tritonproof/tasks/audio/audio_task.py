"""The base of every task whose model takes a sound and gives tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import feature_extractor
from tritonproof.models.skeleton import takes_input
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.audio.extractor import MASK, Extractor
from tritonproof.tasks.audio.raw_sound import SoundCodec, fitted, sound_ports
from tritonproof.tasks.audio.sound_examples import AUDIO_COLUMNS, samples_of
from tritonproof.tasks.audio.sound_probes import SoundSpace
from tritonproof.tasks.audio.sounds import AUDIO, made_up_sound
from tritonproof.tasks.codec import Codec, InputSpace, Random
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.edits.sounds import SoundEditor
from tritonproof.tasks.media import MediaTask
from tritonproof.tasks.media_codec import IN_BASE64, with_base64
from tritonproof.tensors import Array, Arrays, Signature


class AudioTask(MediaTask):
    """Serves a model on its own input, on samples or on files. A subclass names its outputs."""

    file_columns = AUDIO_COLUMNS
    raw_inputs = (AUDIO,)

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.columns = (*self.file_columns, "id")
        own = feature_extractor(checkpoint)
        self.extractor = Extractor(own, masks=False)
        self.inputs = (Port(self.extractor.name, "float", axes=self.extractor.axes),)
        # Models that were trained with no mask, such as wav2vec2-base, go wrong with one.
        wants_mask = LENGTH in self.extractor.axes and own.return_attention_mask
        if wants_mask and takes_input(checkpoint.skeleton(self.auto_class), MASK):
            self.extractor = Extractor(own, masks=True)
            self.inputs += (Port(MASK, "integer", 1, dispensable=True, axes=(BATCH, LENGTH)),)

    def export_example(self) -> Arrays:
        extractor = self.extractor
        random = np.random.default_rng(0)
        counts = (16_000, 12_000 if extractor.masks else 16_000)
        return extractor.inputs([made_up_sound(random, n, extractor.rate) for n in counts])

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        is_own = self.extractor.name in {*name_map, *name_map.values()}
        return ([] if is_own else sound_ports(offered, self.extractor)) or self.inputs

    def preparations(self, offered: Signature, name_map: Mapping[str, str]) -> Mapping[str, str]:
        [port, *_] = self.input_ports(offered, name_map)
        return with_base64({"files": ""}, port) if port.kind == "text" else {}

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        limits = self._spec.limits
        capacity = binding.capacity.within(limits.max_batch_size)
        extractor = self.extractor
        if AUDIO in binding.inputs:
            return SoundCodec(
                binding.input_ports[0],
                capacity,
                limits,
                resampling_is_free=self._spec.resampling == "quality",
                predict_one=self.predict,
                finish=self._finisher(binding),
                in_base64=(binding.preparation or "").endswith(IN_BASE64),
                rate=extractor.rate,
                extractor=extractor,
            )
        axes, rate = extractor.axes, extractor.rate
        # Only where the model takes samples is a fixed length that of the sound.
        forced = capacity.fixed_length if len(axes) == 2 else None
        axis = axes.index(LENGTH) if LENGTH in axes else int(np.argmax([0, *axes[1:]]))

        def request(heard: Sequence[Array]) -> Arrays:
            return capacity.fill(extractor.inputs([fitted(each, forced) for each in heard]))

        def row(example: Any) -> Arrays:
            arrays = request([samples_of(example, rate)])
            return {name: array[0] for name, array in arrays.items()}

        def space(random: Random) -> InputSpace:
            sample = request([made_up_sound(np.random.default_rng(0), 8000, rate)])
            values = sample[extractor.name]
            bounds = {extractor.name: (np.array(values.min()), np.array(values.max()))}
            fixed = values.shape[axis] if forced or LENGTH not in axes else None
            pads = MASK in binding.inputs and "right" in limits.padding
            return SoundSpace(
                request, rate, capacity, limits, random, fixed, mixes_lengths=pads, steerable=bounds
            )

        unit = "samples" if len(axes) == 2 else "frames"
        free = axis if LENGTH in axes and not capacity.fixed_length else None

        def editors(_requests: Sequence[Arrays], _ask: Ask, random: Random) -> list[Editor]:
            # The model's own input cannot be turned back into a sound.
            sound = made_up_sound(random, rate // 2, rate)

            def write(_: Arrays, samples: Array) -> Arrays | None:
                return request([samples]) if limits.allow(len(samples)) else None

            return [
                SoundEditor(lambda _: sound, write, rate, None, has_free_length=free is not None)
            ]

        def length_of(inputs: Arrays) -> int:
            return inputs[extractor.name].shape[axis]

        return ArrayCodec(capacity, row, self.predict, space, length_of, unit, free, editors)
