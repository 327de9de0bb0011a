"""Speak to a generating model behind someone's own script, which takes a prompt and no settings."""

import re
import time
from base64 import b64encode
from collections.abc import Sequence
from functools import partial

import numpy as np

from tritonproof.core.deployment import Deployment, TensorConnection, TextConnection, WithCodec
from tritonproof.core.generation import (
    EngineFeatures,
    Generation,
    GenerationDefaults,
    Prompt,
    Sound,
)
from tritonproof.core.rounds import patiently
from tritonproof.decoding.settings import Facts, Settings
from tritonproof.errors import InputError, RequestFailed, UnknownSignature
from tritonproof.tasks.audio import sounds
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Array, Arrays, TensorInfo, bytes_of, strings
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.tensors.codec_advice import codec_template

_TEXT = re.compile(r"text|transcri|result|output", re.IGNORECASE)
_RATE = re.compile(r"rate|^sr$", re.IGNORECASE)
_LENGTH = re.compile(r"len", re.IGNORECASE)


def connect_generator(
    deployment: Deployment, defaults: GenerationDefaults, with_codec: WithCodec | None = None
) -> TextConnection:
    """Connect to an engine that we know, or else to a script."""
    problem = None
    if with_codec is None:
        try:
            return deployment.connect_text(defaults)
        except UnknownSignature as error:
            problem = str(error)
    connection = deployment.connect_tensors()
    prompt = "audio" if defaults.facts.audio else "text"
    advice = codec_template([prompt], ["text"], connection.signature)
    # What a script does to a text before it generates cannot be guessed.
    if problem and not defaults.facts.audio:
        raise InputError(f"{problem}\n{advice}")
    generator = ScriptGenerator(
        with_codec(connection) if with_codec else connection, defaults.facts
    )
    if refusal := generator.settle():
        raise InputError(f"Cannot tell how to speak to '{connection.name}': {refusal}.\n{advice}")
    return TextConnection(generator, connection.description, connection.version)


class ScriptGenerator:
    """Sends prompts as text, as files or as samples, and reads one text for each."""

    features = EngineFeatures()

    def __init__(self, connection: TensorConnection, facts: Facts) -> None:
        self._connection = connection
        self._facts = facts
        self._rate = facts.audio.rate if facts.audio else 0
        self._in_base64 = False
        self._output = ""

    def settle(self) -> str | None:
        """Find the form in which it answers a simple prompt, or else say why none fits."""
        required = [info for info in self._connection.signature.inputs if not info.optional]
        carriers = [info for info in required if not self._is_about_sound(info)]
        if len(carriers) != 1 or carriers[0].datatype not in ("BYTES", "UINT8", *FLOAT_TYPES):
            return f"it takes {', '.join(info.name for info in required)}"
        prompt: Prompt = "Hello there"
        if self._rate:
            count = min(self._rate, self._facts.max_input or self._rate)
            samples = sounds.made_up_sound(np.random.default_rng(0), count, self._rate)
            prompt = Sound.of(sounds.saved(samples, self._rate))
        refusals = []
        for in_base64 in (
            (False, True) if self._rate and carriers[0].datatype == "BYTES" else (False,)
        ):
            self._in_base64 = in_base64
            try:
                return self._read_answer(
                    patiently(partial(self._connection.run, self._row(prompt)))
                )
            except RequestFailed as error:
                refusals.append(describe_failure(error))
        return refusals[0]

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        started = time.perf_counter()
        rows = [self._row(prompt) for prompt in prompts]
        most = self._connection.signature.max_batch_size
        # Samples of unequal length would need a padding that the script does not expect.
        shapes = {tuple(array.shape for array in row.values()) for row in rows}
        size = most if most and len(shapes) == 1 else 1
        texts = []
        for start in range(0, len(rows), size):
            texts += self._texts(rows[start : start + size])
        seconds = [time.perf_counter() - started]
        return [Generation(text, arrivals=seconds) for text in texts]

    def _read_answer(self, outputs: Arrays) -> str | None:
        connection = self._connection
        names = [info.name for info in connection.signature.outputs if info.datatype == "BYTES"]
        if len(names) > 1:
            names = [name for name in names if _TEXT.search(name)]
        if len(names) != 1 or names[0] not in outputs or outputs[names[0]].size != 1:
            return "no one output holds its text"
        [self._output] = names
        if bytes_of(outputs[self._output])[0].lstrip().startswith((b'{"', b'[{"', b'["')):
            return f"'{self._output}' holds JSON"
        signature = connection.signature
        others = [info.name for info in signature.outputs if info.name != self._output]
        self.features = EngineFeatures(
            most_logprobs=0,
            lacks=frozenset(vars(Settings())),
            takes_settings=False,
            unknown_inputs=tuple(info.name for info in signature.inputs if info.optional),
            unknown_outputs=(*others, *(each.name for each in connection.unaccounted)),
        )
        return None

    def _texts(self, rows: Sequence[Arrays]) -> list[str]:
        request = rows[0]
        if len(rows) > 1:
            request = {name: np.concatenate([row[name] for row in rows]) for name in request}
        given = self._connection.run(request).get(self._output)
        count = 0 if given is None else given.size
        if given is None or count != len(rows):
            raise RequestFailed(f"'{self._output}' holds {count} texts for {len(rows)} prompts")
        return [each.decode(errors="replace") for each in bytes_of(given)]

    def _is_about_sound(self, info: TensorInfo) -> bool:
        is_one_number = info.datatype.startswith("INT") and set(info.shape) <= {1, DYNAMIC}
        return bool(
            self._rate and is_one_number and (_RATE.search(info.name) or _LENGTH.search(info.name))
        )

    def _row(self, prompt: Prompt) -> Arrays:
        if not isinstance(prompt, str | Sound):
            raise InputError(
                f"'{self._connection.name}' takes no token ids, which this case holds."
            )
        content = prompt.content if isinstance(prompt, Sound) else prompt.encode()
        inputs = (info for info in self._connection.signature.inputs if not info.optional)
        return {
            info.name: self._value(info, content).reshape(*[1] * (len(info.shape) - 1), -1)
            for info in inputs
        }

    def _value(self, info: TensorInfo, content: bytes) -> Array:
        if info.datatype == "BYTES":
            return strings([b64encode(content) if self._in_base64 else content], (1,)).astype(
                object
            )
        if info.datatype == "UINT8":
            return np.frombuffer(content, np.uint8)
        samples = sounds.read_sound(content, self._rate)
        if self._is_about_sound(info):
            return np.array([self._rate if _RATE.search(info.name) else len(samples)])
        # Whisper pads every sound with silence itself.
        return np.pad(samples, (0, max(info.shape[-1] - len(samples), 0)))
