"""Asks a model on a Triton server for text, in whichever known signature it has."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritonproof.core.generation import (
    DECODE_LOOP_FEATURES,
    Generation,
    GenerationDefaults,
    Generator,
    Prompt,
    Sound,
)
from tritonproof.decoding.settings import Facts, Settings
from tritonproof.errors import RequestFailed, UnknownSignature
from tritonproof.runners.triton_engines import LlmApiGenerator, TensorRtLlmGenerator, VllmGenerator
from tritonproof.tensors import Signature, TensorInfo, as_text, strings
from tritonproof.triton.model import TritonModel

_TEXT = (-1, 1)


def signature_for(facts: Facts) -> Signature:
    """Return the signature of our export of such a model."""
    return Signature(
        (
            TensorInfo("audio" if facts.audio else "text_input", "BYTES", _TEXT),
            TensorInfo("sampling_parameters", "BYTES", _TEXT, True),
        ),
        (TensorInfo("text_output", "BYTES", _TEXT), TensorInfo("details", "BYTES", _TEXT)),
    )


def open_generator(model: TritonModel, defaults: GenerationDefaults) -> Generator:
    """Return the client that speaks the model's signature, or raise UnknownSignature."""
    inputs = {info.name for info in model.signature.inputs}
    outputs = {info.name for info in model.signature.outputs}
    if defaults.facts.audio:
        if inputs == {"audio", "sampling_parameters"} and outputs >= {"text_output", "details"}:
            return TritonGenerator(model, defaults)
        raise UnknownSignature(f"'{model.name}' is not our export of Whisper.")
    if "text_input" in inputs and "text_output" in outputs:
        if "sampling_parameters" in inputs:
            kind = TritonGenerator if "details" in outputs else VllmGenerator
            return kind(model, defaults)
        if "sampling_param_max_tokens" in inputs:
            return LlmApiGenerator(model, defaults)
        if "max_tokens" in inputs:
            return TensorRtLlmGenerator(model, defaults)
    raise UnknownSignature(
        f"'{model.name}' takes {', '.join(sorted(inputs)):.200}. A model that generates text must "
        "give text_output, and take text_input with sampling_parameters (our exports and vLLM) or "
        "with max_tokens or sampling_param_max_tokens (TensorRT-LLM). Name the ensemble if this is "
        "one of its steps, or give an OpenAI endpoint with --url and --protocol openai."
    )


class TritonGenerator:
    """Asks a model that we exported for text, over a stream."""

    features = DECODE_LOOP_FEATURES

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        self.model = model
        self._assumed = {
            key: value
            for key, value in vars(defaults.settings).items()
            if key not in defaults.stated
        }

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        most = self.model.signature.max_batch_size
        made: list[Generation] = []
        for start in range(0, len(prompts), most):
            seed = None if settings.seed is None else settings.seed + start
            made += self._request(prompts[start : start + most], replace(settings, seed=seed))
        return made

    def _request(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        sent = {k: v for k, v in vars(settings).items() if (k, v) not in self._assumed.items()}
        parameters = [
            sent | {"prompt_token_ids": p} if isinstance(p, tuple) else sent for p in prompts
        ]
        files = [prompt.content for prompt in prompts if isinstance(prompt, Sound)]
        written = [prompt if isinstance(prompt, str) else "" for prompt in prompts]
        request = self.model.request(
            {
                "audio" if files else "text_input": strings(files or written, _TEXT),
                "sampling_parameters": np.array([[json.dumps(each)] for each in parameters]),
            }
        )
        texts = [""] * len(prompts)
        done = {}
        arrivals: list[list[float]] = [[] for _ in prompts]
        started = time.perf_counter()
        for response in self.model.client.stream(request):
            try:
                outputs = self.model.outputs(request, response)
                details = json.loads(outputs["details"].item())
                row = details["index"]
                texts[row] += as_text(outputs["text_output"]).item()
                arrivals[row].append(time.perf_counter() - started)
                if "finish_reason" in details:
                    done[row] = Generation.of(texts[row], details, arrivals[row])
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise RequestFailed(f"a response cannot be read ({error!r:.80})") from error
        if len(done) < len(prompts):
            raise RequestFailed(f"only {len(done)} of {len(prompts)} prompts were answered")
        return [done[row] for row in range(len(prompts))]
