"""Python-backend models with the signatures of Triton's vLLM backend and of TensorRT-LLM.

This file runs inside the real Triton, as each model's model.py. The tokens come from our own decode
loop on a tiny export, whose folder each request reads from the file that `weights` names.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from decoding.engine import Engine
from decoding.graphs import Batch
from decoding.settings import Settings
from tokenizers import Tokenizer

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
open_engine = cache(Engine)
open_tokenizer = cache(Tokenizer.from_file)


def response(**outputs):
    return triton.InferenceResponse([triton.Tensor(name, a) for name, a in outputs.items()])


def texts(*values):
    return np.array([value.encode() for value in values], object)


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.options = {key: item["string_value"] for key, item in config["parameters"].items()}
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)

    @property
    def tokenizer(self):
        return open_tokenizer(str(self.weights / "tokenizer.json"))

    @property
    def weights(self):
        return Path(Path(self.options["weights"]).read_text())

    def execute(self, requests):
        answers = [self.answer(request) for request in requests]
        if not self.decoupled:
            return [only for [only] in answers]
        for request, responses in zip(requests, answers, strict=True):
            sender = request.get_response_sender()
            for each in responses:
                sender.send(each, FINAL if each is responses[-1] else 0)
        return None

    def answer(self, request):
        given = {each.name(): each.as_numpy().ravel().tolist() for each in request.inputs()}
        try:
            return list(getattr(self, self.options["role"])(given))
        except Exception as error:
            return [triton.InferenceResponse(error=triton.TritonError(str(error)))]

    def vllm(self, given):
        """Follows src/utils/request.py of triton-inference-server/vllm_backend."""
        engine = open_engine(self.weights)
        asked = {name for name, [value] in given.items() if value is True}
        prompt = given["text_input"][0].decode()
        parameters = json.loads(given["sampling_parameters"][0])
        limit = int(self.options["max_model_len"])
        # This message and the silent cap follow vllm/v1/engine/input_processor.py of vLLM.
        if (size := len(self.tokenizer.encode(prompt))) >= limit:
            raise ValueError(
                f"The decoder prompt (length {size}) is longer than the maximum model length of "
                f"{limit}."
            )
        changes = {
            "max_new_tokens": min(parameters.pop("max_tokens", 16), limit - size),
            "min_new_tokens": parameters.pop("min_tokens", 0),
            "top_k": max(parameters.pop("top_k", 0), 0),
        }
        row = engine.accept(prompt, Settings(temperature=1.0).changed(parameters | changes))
        echo = "" if asked & {"stream", "exclude_input_in_output"} else prompt
        characters = tokens = 0
        for _ in engine.run([row]):
            if not (row.finish_reason or "stream" in asked):
                continue
            steps = [
                {token: {"logprob": logprob} for token, logprob in step}
                for step in row.logprobs[tokens:]
            ]
            extra = {
                "logprobs": texts(json.dumps(steps or None)),
                "num_input_tokens": np.array(size, np.uint32),
                "num_output_tokens": np.array([len(row.tokens) - tokens], np.uint32),
            }
            extra = {name: array for name, array in extra.items() if f"return_{name}" in asked}
            yield response(text_output=texts(echo + row.settled_text[characters:]), **extra)
            characters = len(row.settled_text)
            tokens = len(row.tokens)

    def llmapi(self, given):
        """Each streamed response holds the whole text so far."""
        engine = open_engine(self.weights)
        value = {n.removeprefix("sampling_param_"): values[0] for n, values in given.items()}
        prompt = value["text_input"].decode()
        if (size := len(self.tokenizer.encode(prompt))) > (
            limit := int(self.options["max_model_len"])
        ):
            raise ValueError(f"Prompt length ({size}) exceeds maximum input length ({limit}).")
        changes = {
            key: value[key] for key in ("temperature", "top_k", "top_p", "seed") if key in value
        }
        changes["stop"] = [word.decode() for word in given.get("sampling_param_stop", [])]
        row = engine.accept(prompt, Settings(max_new_tokens=value["max_tokens"]).changed(changes))
        echo = "" if value.get("exclude_input_from_output") else prompt
        for _ in engine.run([row]):
            if row.finish_reason or value.get("streaming"):
                yield response(text_output=texts(echo + row.settled_text))

    # The three steps below follow all_models/inflight_batcher_llm of
    # triton-inference-server/tensorrtllm_backend, and the logprobs its docs/model_config.md.

    def preprocessing(self, given):
        ids = self.tokenizer.encode(given["text_input"][0].decode()).ids
        yield response(input_ids=np.array([ids], np.int32))

    def tensorrt_llm(self, given):
        engine = open_engine(self.weights)
        ids = given["input_ids"]
        value = {name: values[0] for name, values in given.items()}.get
        if len(ids) > (limit := int(self.options["max_model_len"])):
            raise ValueError(f"Prompt length ({len(ids)}) exceeds maximum input length ({limit}).")
        if value("stream") and not self.decoupled:
            raise ValueError("Streaming needs decoupled mode.")
        greedy = value("top_k") == 1 or not (value("top_k") or value("top_p"))
        settings = Settings(
            max_new_tokens=value("max_tokens"),
            temperature=0 if greedy else value("temperature", 1),
            top_k=value("top_k", 0),
            top_p=value("top_p", 1),
            seed=value("seed", value("random_seed", 0)),
            logprobs=1,
        )
        # A stop word is matched by its own tokens, and stays in the output.
        words = (word.decode() for word in given.get("stop_words", []) if word)
        stops = [self.tokenizer.encode(word, add_special_tokens=False).ids for word in words]
        row = engine.accept(ids, settings)
        for _ in engine.run([row]):
            if any(row.tokens[-len(stop) :] == stop for stop in stops):
                break
        made = row.tokens[:-1] if row.finish_reason == "end" else row.tokens
        logprobs = [step[0][1] for step in row.logprobs[: len(made)]]
        if self.options["normalize_log_probs"] == "true" or not value("return_log_probs"):
            logprobs = [0] * len(made)
        logits = np.zeros((1, 1, 1), np.float32)
        if value("return_context_logits") and self.options["gather_context_logits"] == "true":
            pieces = Batch(engine._graphs, [ids], None).prefill(every_position=True)
            logits = np.concatenate([piece for piece, _ in pieces], axis=1)
        echo = [] if value("exclude_input_in_output") else ids
        for tokens in [[token] for token in made] or [[]] if value("stream") else [echo + made]:
            yield response(
                # The end token fills up an answer that would be empty.
                output_ids=np.array([tokens or [2]], np.int32),
                output_log_probs=np.array([[logprobs or [0]]], np.float32),
                context_logits=logits,
            )

    def postprocessing(self, given):
        yield response(text_output=texts(self.tokenizer.decode(given["output_ids"])))
