"""Other engines: the shapes of their replies, and behind `big`, two real ones."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import tritonproof
from tests.support.stock import wait_until
from tritonproof.decoding.settings import Settings
from tritonproof.runners.generation import LocalGenerator
from tritonproof.serving.launch import Ports
from tritonproof.serving.openai import OpenAiServer
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.triton.endpoint import Endpoint
from tritonproof.workflows.validate import run_validate

QUICK = {"long_prompt_tokens": 0, "max_new_tokens": 8}


class Replies:
    """Stands for the HTTP layer: a real model's output, in the shape that an engine gives it."""

    endpoint = Endpoint("http", "engine.invalid", 80)

    def __init__(self, engine, version, tokenizer):
        self.engine, self.model, self.tokenizer = engine, LocalGenerator(version), tokenizer

    @contextmanager
    def open(self, _path, body, _headers):
        request = json.loads(body)
        refused = self.engine == "text only" and "logprobs" in request
        data = b"unexpected field" if refused else self.reply(request)
        chunks = iter([b"data: " + data + b"\n\ndata: [DONE]\n\n", b""])
        yield SimpleNamespace(
            status=422 if refused else 200, read=lambda: data, read1=lambda _: next(chunks)
        )

    def reply(self, request):
        shared = {key: request[key] for key in request.keys() & vars(Settings())}
        shared["top_k"] = max(shared.get("top_k", 0), 0)
        settings = Settings().changed(
            shared | {"max_new_tokens": request["max_tokens"], "prompt_logprobs": True}
        )
        [made] = self.model.generate([request["prompt"]], settings)
        choice, ids, steps = {"text": made.text}, made.tokens, made.logprobs
        if request.get("echo"):
            choice["text"] = request["prompt"] + made.text
            ids, steps = made.prompt_ids + ids, [{}, *(made.prompt_logprobs or []), *steps]
        spell = "token_id:{}".format if self.engine == "vLLM" else self.tokenizer.decode
        if "logprobs" in request:
            choice["logprobs"] = {
                "tokens": list(map(spell, ids)),
                "token_logprobs": [step.get(token) for token, step in zip(ids, steps, strict=True)],
                "top_logprobs": [{spell(i): v for i, v in step.items()} or None for step in steps],
            }
        usage = {"prompt_tokens": made.prompt_count, "completion_tokens": made.token_count}
        return json.dumps({"choices": [choice], "usage": usage}).encode()


def statuses(report):
    by_name = {check["name"]: check["status"] for check in report.checks}
    return [by_name[name] for name in ("prompt-ids", "prefill", "decode", "text")]


@pytest.mark.parametrize(
    ("engine", "logprobs"), [("vLLM", "pass"), ("SGLang", "pass"), ("text only", "skipped")]
)
def test_what_an_engine_returns_is_checked_and_the_rest_is_skipped(workshop, engine, logprobs):
    tokenizer = open_task(load_spec(workshop.tiny("gpt2"), {})).tokenizer
    server = OpenAiServer(Replies(engine, workshop.export_of("gpt2") / "m/1", tokenizer))

    def validate(seed):
        options = {
            "url": "engine.invalid",
            "reference": workshop.tiny("gpt2", seed),
            "task_options": QUICK,
        }
        return run_validate(
            "m", load_spec(None, options), server=contextmanager(lambda: (yield server))
        )

    report = validate(0)
    assert (report.verdict, statuses(report)[:2], statuses(report)[3]) == (
        "pass",
        ["pass", logprobs],
        "pass",
    ), str(report)
    assert (
        engine == "SGLang"
        or {c["name"]: c["status"] for c in report.checks}["sampling"] == logprobs
    )
    assert validate(1).verdict == "fail"


@contextmanager
def engine(*words):
    port = Ports.choose(ServerSpec()).http

    def listens():
        assert process.poll() is None, Path("engine.log").read_text()
        with socket.socket() as probe:
            return (
                probe.connect_ex(("127.0.0.1", port)) == 0 and "llama-server" not in words
            ) or "listening" in Path("engine.log").read_text()

    with Path("engine.log").open("w") as log:
        process = subprocess.Popen(
            [*map(str, words), "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log
        )
    try:
        wait_until(listens, 180)
        yield {"url": f"http://127.0.0.1:{port}/v1", "server": {"protocol": "openai"}}
    finally:
        process.kill()
        process.wait()


def write_gguf(folder, path):
    from safetensors.numpy import load_file

    gguf = pytest.importorskip("gguf")
    config, model = (
        json.loads((folder / f).read_text()) for f in ("config.json", "tokenizer.json")
    )
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = sorted(model["model"]["vocab"], key=model["model"]["vocab"].get)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if number < 3 else 1 for number in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in model["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    for name, array in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            array = (
                array.reshape(-1, 2, config["head_dim"] // 2, array.shape[1])
                .swapaxes(1, 2)
                .reshape(array.shape)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.big
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_llama_cpp_passes_against_its_own_model_only(workshop):
    write_gguf(workshop.tiny("llama"), "m.gguf")
    with engine("llama-server", "-m", "m.gguf", "-t", 1, "-np", 1, "-c", 512) as options:
        # Its KV cache is fp16.
        own, other = (
            tritonproof.validate(
                "m", reference=workshop.tiny("llama", seed), precision="fp16", **options
            )
            for seed in (0, 1)
        )
    print(own, other)
    assert (own.verdict, other.verdict) == ("pass", "fail"), str(own)
    assert statuses(own) == ["pass", "skipped", "pass", "pass"]


@pytest.mark.big
def test_transformers_serve_passes_against_its_own_model_only(workshop):
    pytest.importorskip("uvicorn")
    model = workshop.tiny("llama")
    with engine(
        Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu"
    ) as options:
        own, other = (
            tritonproof.validate(str(model), reference=workshop.tiny("llama", seed), **options)
            for seed in (0, 1)
        )
    print(own, other)
    assert (own.verdict, other.verdict) == ("pass", "fail"), str(own)
    assert statuses(own)[1:] == ["skipped", "skipped", "pass"]
