"""One of our generating models on a Triton server."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritonproof.decoding.settings import Settings
from tritonproof.errors import InputError, RequestFailed
from tritonproof.runners.generation import (
    DECODE_LOOP_FEATURES,
    Generation,
    GenerationDefaults,
    Prompt,
)
from tritonproof.tensors import Signature, TensorInfo
from tritonproof.triton.model import TritonModel

_TEXT = (-1, 1)
SIGNATURE = Signature(
    (
        TensorInfo("text_input", "BYTES", _TEXT),
        TensorInfo("sampling_parameters", "BYTES", _TEXT, True),
    ),
    (TensorInfo("text_output", "BYTES", _TEXT), TensorInfo("details", "BYTES", _TEXT)),
)


class TritonGenerator:
    """Asks a model that we exported for text, over a stream."""

    features = DECODE_LOOP_FEATURES

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        if set(SIGNATURE.outputs) - set(model.signature.outputs):
            raise InputError(
                f"'{model.name}' lacks the outputs text_output and details, which our exports "
                "have. For another engine, give its OpenAI endpoint with --url and --protocol "
                "openai."
            )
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
            sent if isinstance(p, str) else sent | {"prompt_token_ids": p} for p in prompts
        ]
        request = self.model.request(
            {
                "text_input": np.array([[p if isinstance(p, str) else ""] for p in prompts]),
                "sampling_parameters": np.array([[json.dumps(each)] for each in parameters]),
            }
        )
        texts, done = [""] * len(prompts), {}
        arrivals: list[list[float]] = [[] for _ in prompts]
        started = time.perf_counter()
        for response in self.model.client.stream(request):
            try:
                outputs = self.model.outputs(request, response)
                details = json.loads(outputs["details"].item())
                row = details["index"]
                texts[row] += outputs["text_output"].item()
                arrivals[row].append(time.perf_counter() - started)
                if "finish_reason" in details:
                    done[row] = Generation.of(texts[row], details, arrivals[row])
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise RequestFailed(f"a response cannot be read ({error!r:.80})") from error
        if len(done) < len(prompts):
            raise RequestFailed(f"only {len(done)} of {len(prompts)} prompts were answered")
        return [done[row] for row in range(len(prompts))]
