"""Asks Triton's vLLM backend and TensorRT-LLM's models for text, in their own signatures."""

import json
import re
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.generation import (
    TRIAL_SETTINGS,
    EngineFeatures,
    Generation,
    GenerationDefaults,
    Steps,
    comparable,
    step_of,
)
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.runners.external_engine import TRIAL_PROMPT, ExternalGenerator
from tritonproof.tensors import Array, Arrays, as_text
from tritonproof.triton.model import TritonModel
from tritonproof.triton.wire import unpack

# A prompt's logits are asked for only while they are at most this many numbers.
_MOST_LOGITS = 1 << 24
_SAMPLING_PREFIX = "sampling_param_"

# The engines' own tensors. They ask for features of the engine, and are no part of the model.
_ENGINE_TENSORS = re.compile(
    r"(decoder_)?text_(input|output)|sampling_parameters|stream|image|embedding_\w+|return_\w+"
    r"|exclude_input_in_output|finish_reason|(max|min)_(tokens|length)|num_\w+|(bad|stop)_words"
    r"|(end|pad)_id|top_[kp]|temperature|\w+_penalty|(random_)?seed|beam_width|prompt_\w+"
    r"|lora_\w+|guided_\w+|\w*log_?probs?|\w+_logits|(batch|sequence)_index|kv_cache_\w+"
    r"|\w+_time_ns|acceptance_rate|\w*draft_\w+|sampling_param_\w+|streaming|stop(_reason)?"
)


class _BackendGenerator(ExternalGenerator):
    """Sends one prompt with those of its settings that the model declares as inputs."""

    _stream_input = "stream"

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        super().__init__(model.name, defaults)
        self.model = model
        self._inputs = {info.name: info for info in model.signature.inputs}
        self._decoupled = bool(model.config.get("model_transaction_policy", {}).get("decoupled"))
        self._streams = self._decoupled and self._stream_input in self._inputs
        self._echoes_prompt = False
        self._echoes_prompt = TRIAL_PROMPT in self._first_answer().text

    @abstractmethod
    def _values(self, prompt: str, settings: Settings) -> dict[str, Any]:
        """Return the inputs that only this engine has. Any that is not declared is left out."""

    @abstractmethod
    def _read(self, prompt: str, settings: Settings, responses: Sequence[Arrays]) -> Generation:
        """Put the responses to one request together."""

    def _complete(self, prompt: str, settings: Settings) -> Generation:
        settings = replace(settings, stream=settings.stream and self._streams)
        values = {
            "text_input": prompt,
            self._stream_input: settings.stream,
            "exclude_input_in_output": True,
        }
        responses, arrivals = self._send(values | self._values(prompt, settings))
        try:
            made = self._read(prompt, settings, responses)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"a response cannot be read ({error!r:.80})") from error
        text = made.text
        # Older releases have no input that turns the echo off.
        if self._echoes_prompt and not settings.stream:
            tokenizer = self._defaults.tokenizer
            echo = (
                prompt
                if text.startswith(prompt)
                else tokenizer.decode(tokenizer.encode(prompt).ids)
            )
            text = text.removeprefix(echo)
        return replace(made, text=text, arrivals=arrivals)

    def _send(self, values: Mapping[str, Any]) -> tuple[list[Arrays], list[float]]:
        model = self.model
        request = model.request(
            {
                name: np.array(values[name]).reshape(*[1] * (len(info.shape) - 1), -1)
                for name, info in self._inputs.items()
                if name in values
            }
        )
        started = time.perf_counter()
        stream = model.client.stream(request) if self._decoupled else [model.client.infer(request)]
        responses = []
        arrivals = []
        for response in stream:
            # Over HTTP a stream is JSON, which keeps no types, so only its id and version count.
            model.outputs(request, replace(response, outputs=()))
            outputs = {tensor.name: as_text(unpack(tensor)) for tensor in response.outputs}
            if "text_output" in outputs:
                responses.append(outputs)
                arrivals.append(time.perf_counter() - started)
        if not responses:
            raise RequestFailed("no response held text_output")
        return responses, arrivals

    def _adopt(self, features: EngineFeatures) -> None:
        signature = self.model.signature
        inputs, outputs = (
            tuple(info.name for info in side if not _ENGINE_TENSORS.fullmatch(info.name))
            for side in (signature.inputs, signature.outputs)
        )
        super()._adopt(replace(features, unknown_inputs=inputs, unknown_outputs=outputs))

    def _lacking(self, inputs: Mapping[str, Sequence[str]]) -> frozenset[str]:
        """Return the settings for which the model declares none of the given inputs."""
        absent = {key for key, names in inputs.items() if not self._inputs.keys() & names}
        return frozenset(absent if self._streams else {*absent, "stream"})


class VllmGenerator(_BackendGenerator):
    """Speaks to Triton's vLLM backend, which takes vLLM's sampling parameters as JSON."""

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        super().__init__(model, defaults)
        features = EngineFeatures(lacks=self._lacking({}))
        # An engine that was started with a lower `max_logprobs` refuses a request for more.
        limits = (features.most_logprobs, 5, 1) if "return_logprobs" in self._inputs else ()
        trials = ((n, self._try(replace(TRIAL_SETTINGS, logprobs=n))) for n in limits)
        most = next((n for n, made in trials if isinstance(made, Generation)), 0)
        self._adopt(replace(features, most_logprobs=most))

    def _values(self, prompt: str, settings: Settings) -> dict[str, Any]:
        count = min(settings.logprobs, self.features.most_logprobs)
        parameters = {
            "max_tokens": settings.max_new_tokens,
            "min_tokens": settings.min_new_tokens,
            "temperature": settings.temperature,
            "repetition_penalty": settings.repetition_penalty,
            "stop": settings.stop,
        }
        if count:
            parameters["logprobs"] = count
        if settings.temperature:
            parameters |= {"top_k": settings.top_k or -1, "top_p": settings.top_p}
            if settings.seed is not None:
                parameters["seed"] = settings.seed
        return {
            "sampling_parameters": json.dumps(parameters),
            "return_logprobs": bool(count),
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }

    def _read(self, prompt: str, settings: Settings, responses: Sequence[Arrays]) -> Generation:
        text = "".join(_each(responses, "text_output"))
        steps = [
            step_of((int(token), entry["logprob"]) for token, entry in position.items())
            for piece in _each(responses, "logprobs")
            for position in json.loads(piece) or ()
        ]
        # The token that was chosen comes first in each list.
        tokens = [next(iter(step)) for step in steps]
        spelt = comparable(self._defaults.tokenizer.decode(tokens)).strip()
        counts = _each(responses, "num_output_tokens")
        return Generation(
            text,
            tokens=tokens if tokens and spelt.startswith(comparable(text).strip()) else None,
            prompt_count=next(iter(_each(responses, "num_input_tokens")), None),
            logprobs=steps or None,
            token_count=sum(counts) if counts else None,
        )


class TensorRtLlmGenerator(_BackendGenerator):
    """Speaks to TensorRT-LLM's ensemble or its BLS model, which have an input for each setting."""

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        accumulating = model.config.get("parameters", {}).get("accumulate_tokens", {})
        self._accumulates = accumulating.get("string_value", "").lower() in (
            "true",
            "yes",
            "1",
            "t",
        )
        self._gives_logits = True
        super().__init__(model, defaults)
        # An engine has the prompt's logits only if it was built to gather them.
        made = self._try(replace(TRIAL_SETTINGS, logprobs=1, prompt_logprobs=True))
        self._gives_logits = isinstance(made, Generation) and bool(made.prompt_logprobs)
        inputs = {
            "min_new_tokens": ("min_tokens", "min_length"),
            "stop": ("stop_words",),
            **{key: (key,) for key in ("temperature", "top_k", "top_p", "repetition_penalty")},
        }
        lacks = self._lacking(inputs)
        self._adopt(EngineFeatures(lacks=lacks))

    def _values(self, prompt: str, settings: Settings) -> dict[str, Any]:
        # These were required inputs in older releases, where an empty word stands for none.
        words = ("bad_words", "stop_words")
        required = (n for n in words if n in self._inputs and not self._inputs[n].optional)
        values: dict[str, Any] = dict.fromkeys(required, "")
        values |= {
            "max_tokens": settings.max_new_tokens,
            # Greedy decoding is top-k with a k of 1. A temperature of 0 would spoil the logprobs.
            "temperature": settings.temperature or 1.0,
            "top_k": settings.top_k if settings.temperature else 1,
            "top_p": settings.top_p,
            "repetition_penalty": settings.repetition_penalty,
            "return_log_probs": bool(settings.logprobs) and not settings.stream,
            "return_context_logits": self._wants_logits(prompt, settings),
        }
        if settings.stop:
            values["stop_words"] = settings.stop
        # Each second name is that of older releases.
        values |= dict.fromkeys(("min_tokens", "min_length"), settings.min_new_tokens)
        if settings.seed is not None:
            values |= dict.fromkeys(("seed", "random_seed"), settings.seed)
        return values

    def _wants_logits(self, prompt: str, settings: Settings) -> bool:
        defaults = self._defaults
        asked = settings.prompt_logprobs and not (settings.stream or defaults.facts.has_encoder)
        if not (asked and self._gives_logits):
            return False
        return len(defaults.tokenizer.encode(prompt)) * defaults.facts.vocabulary <= _MOST_LOGITS

    def _read(self, prompt: str, settings: Settings, responses: Sequence[Arrays]) -> Generation:
        pieces = _each(responses, "text_output")
        text = pieces[-1] if self._accumulates else "".join(pieces)
        last = responses[-1]
        chosen = [] if settings.stream else np.ravel(last.get("output_log_probs", [])).tolist()
        # Under `normalize_log_probs`, which is the default, greedy decoding gives only zeros.
        usable = any(chosen) and len(chosen) <= settings.max_new_tokens
        logits = last.get("context_logits") if self._wants_logits(prompt, settings) else None
        prompt_steps = None if logits is None else self._prompt_steps(logits, settings.logprobs)
        # This signature counts no tokens, so the text is tokenised again where nothing else tells.
        count = len(self._defaults.tokenizer.encode(text, add_special_tokens=False))
        return Generation(
            text,
            prompt_count=len(prompt_steps) + 1 if prompt_steps else None,
            prompt_logprobs=prompt_steps,
            whole_lists=False,
            token_count=len(pieces) if settings.stream else len(chosen) if usable else count,
            chosen_logprobs=chosen if usable else None,
        )

    def _prompt_steps(self, logits: Array, count: int) -> Steps | None:
        """Return the best logprobs at each position of the prompt, if these are real logits."""
        vocabulary = self._defaults.facts.vocabulary
        # An output that was not computed comes as one number, and JSON keeps no shape.
        if logits.ndim < 2 or not vocabulary <= logits.shape[-1] < 2 * vocabulary:
            return None
        # The vocabulary may be padded, so that it divides among GPUs.
        rows = logits.reshape(-1, logits.shape[-1])[:-1, :vocabulary].astype(np.float64)
        rows -= rows.max(axis=1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
        best = np.argpartition(-rows, count - 1, axis=1)[:, :count]
        return [
            step_of(zip(ids.tolist(), row[ids], strict=True))
            for ids, row in zip(best, rows, strict=True)
        ]


class LlmApiGenerator(_BackendGenerator):
    """Speaks to TensorRT-LLM's `llmapi` model, whose every streamed response holds all the text."""

    _stream_input = "streaming"

    def __init__(self, model: TritonModel, defaults: GenerationDefaults) -> None:
        super().__init__(model, defaults)
        keys = ("temperature", "top_k", "top_p", "stop", "repetition_penalty", "min_new_tokens")
        inputs = {key: (_SAMPLING_PREFIX + key.replace("_new", ""),) for key in keys}
        self._adopt(EngineFeatures(lacks=self._lacking(inputs), most_logprobs=0))

    def _values(self, prompt: str, settings: Settings) -> dict[str, Any]:
        values: dict[str, Any] = {
            "max_tokens": settings.max_new_tokens,
            "min_tokens": settings.min_new_tokens,
            "temperature": settings.temperature,
            "repetition_penalty": settings.repetition_penalty,
            "exclude_input_from_output": True,
        }
        if settings.temperature:
            values |= {"top_k": settings.top_k, "top_p": settings.top_p}
        if settings.stop:
            values["stop"] = settings.stop
        if settings.seed is not None:
            values["seed"] = settings.seed
        return {_SAMPLING_PREFIX + key: value for key, value in values.items()}

    def _read(self, prompt: str, settings: Settings, responses: Sequence[Arrays]) -> Generation:
        text = _each(responses, "text_output")[-1]
        count = len(self._defaults.tokenizer.encode(text, add_special_tokens=False))
        return Generation(text, token_count=len(responses) if settings.stream else count)


def _each(responses: Sequence[Arrays], name: str) -> list[Any]:
    """Return the first value of an output, from each response that has it."""
    return [outputs[name].ravel()[0].item() for outputs in responses if name in outputs]
