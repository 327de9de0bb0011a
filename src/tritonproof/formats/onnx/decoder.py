"""Run the graphs of a generating export in this process, under this release's own decode loop."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from tritonproof.core.generation import DECODE_LOOP_FEATURES, Generation, Prompt, Sound
from tritonproof.decoding.graphs import PAST, PRESENT, decoder_file
from tritonproof.decoding.settings import BadRequest, Settings
from tritonproof.errors import LoadRefused, RequestFailed, first_line
from tritonproof.formats.onnx.runner import OnnxRunner
from tritonproof.tensors import AFTER, BEFORE, Array, Arrays, numpy_type


class LocalGenerator:
    """Implements `Generator` with a version's graphs."""

    features = DECODE_LOOP_FEATURES

    def __init__(self, version: Path) -> None:
        from tritonproof.decoding.engine import Engine

        try:
            self._engine = Engine(version)
        except Exception as error:  # Neither library's errors share a base class.
            raise LoadRefused(first_line(error)) from error

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        try:
            given = (each.content if isinstance(each, Sound) else each for each in prompts)
            rows = [self._engine.accept(prompt, settings, n) for n, prompt in enumerate(given)]
        except BadRequest as error:
            raise RequestFailed(str(error)) from error
        for row in self._engine.run(rows):
            if row.finish_reason == "error":
                raise RequestFailed(row.text)
        return [Generation.of(row.text, row.details()) for row in rows]


class OnnxDecoder:
    """Implements `Decoder` for a version's folder."""

    library = "onnxruntime"

    def __init__(self, version: Path) -> None:
        self._version = version

    def load(self) -> LocalGenerator:
        return LocalGenerator(self._version)

    def stage_files(self) -> list[str]:
        names = (decoder_file(number) for number in count(1))
        return list(takewhile(lambda name: (self._version / name).is_file(), names))

    def boundaries(self) -> list[str]:
        outputs = (info.name for stage in self._stages for info in stage.signature.outputs)
        return [name for name in outputs if name.startswith((AFTER, BEFORE))]

    def run_stage(self, number: int, known: Arrays, prompt_length: int) -> Array:
        """The prompt and the rest run apart, so that the stage's cache is exercised too."""
        stage = self._stages[number]
        inputs = stage.signature.inputs
        cache = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3])) for i in inputs if PAST in i.name}
        length = known["input_ids"].size
        spans = [(0, prompt_length)]
        if length > prompt_length:
            spans.append((prompt_length, length))
        pieces = []
        for start, stop in spans:
            values = {name: array[:, start:stop] for name, array in known.items()}
            values |= {"attention_mask": np.ones((1, stop)), "sequence_lengths": np.array([length])}
            values |= cache
            made = stage.run(
                {i.name: values[i.name].astype(numpy_type(i.datatype)) for i in inputs}
            )
            cache = {name: made[name.replace(PAST, PRESENT)] for name in cache}
            pieces.append(made[self.boundaries()[number]])
        return np.concatenate(pieces, axis=1)

    @cached_property
    def _stages(self) -> list[OnnxRunner]:
        """Every stage but the last, which gives the logits."""
        return [OnnxRunner(self._version / name) for name in self.stage_files()[:-1]]
