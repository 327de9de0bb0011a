"""Engines that speak OpenAI's protocol: stand-ins that follow their source, and a real one."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tritonproof
from tests.support.openai_engines import Refusal, Sglang, TextOnly, TritonFrontend, Vllm, serving
from tests.support.stock import wait_until
from tritonproof.serving.launch import Ports
from tritonproof.spec import ServerSpec

slow = pytest.mark.slow
CASE = "tritonproof-reports/m/case-1.npz"


@pytest.fixture
def validate(workshop):
    def run(engine, kind="gpt2", data=None, **task_options):
        task_options = {"max_new_tokens": 8} | task_options
        given = {"reference": workshop.tiny(kind), "task_options": task_options}
        with serving(engine) as options:
            return tritonproof.validate("m", **given, **options, **({"data": data} if data else {}))

    return run


def replay(engine):
    with serving(engine) as options:
        return tritonproof.replay(CASE, **options).verdict


def statuses(report, names=("prompt-ids", "prefill", "decode", "text")):
    by_name = {check["name"]: check["status"] for check in report.checks}
    return [by_name[name] for name in names]


def with_changed_weight(engine, change):
    engine.model.transformer.h[1].mlp.c_proj.weight.data[3, 5] += change
    return engine


@slow
@pytest.mark.parametrize(
    ("kind", "options", "prefill", "decode"),
    [
        (Vllm, {"repetition_penalty": 1.3}, "pass", "pass"),
        (Sglang, {}, "pass", "pass"),
        (Sglang, {"repetition_penalty": 1.3}, "pass", "pass"),
        (TritonFrontend, {"top_logprobs": 10}, "skipped", "pass"),
        (TextOnly, {}, "skipped", "skipped"),
    ],
)
def test_right_engine_passes_on_all_that_it_returns_and_a_changed_weight_fails(
    workshop, validate, kind, options, prefill, decode
):
    right = kind(workshop.tiny("gpt2"))
    report = validate(right, **options)
    spares_prompt = kind is Sglang and "repetition_penalty" in options
    assert report.verdict == ("inconclusive" if spares_prompt else "pass"), str(report)
    assert statuses(report) == ["pass", prefill, decode, "pass"]
    assert report.agreement["exact_match"] == 100
    assert ("spares the prompt" in str(report)) == spares_prompt

    wrong = with_changed_weight(kind(workshop.tiny("gpt2")), 0.02 if decode == "pass" else 3)
    report = validate(wrong, **options)
    assert (report.exit_code, statuses(report)[2]) == (1, decode.replace("pass", "fail"))
    assert [replay(wrong), replay(right)] == ["fail", "pass"]


@slow
@pytest.mark.parametrize("kind", [Sglang, TritonFrontend])
def test_samples_are_judged_where_their_text_tells_their_tokens(workshop, validate, kind):
    class Unbounded(kind):
        def decode(self, ids, request):
            return super().decode(ids, request | {"top_p": 1, "top_k": -1})

    right, wrong = (validate(each(workshop.tiny("llama")), "llama") for each in (kind, Unbounded))
    assert statuses(right, ["sampling"]) == [right.verdict] == ["pass"], str(right)
    assert statuses(wrong, ["sampling"]) == ["fail"]


@slow
def test_engine_that_ignores_the_penalty_does_not_pass_for_one_that_spares_the_prompt(
    workshop, validate
):
    class Unpenalised(Sglang):
        def decode(self, ids, request):
            return super().decode(ids, request | {"repetition_penalty": 1})

    assert validate(Unpenalised(workshop.tiny("gpt2")), repetition_penalty=1.3).exit_code == 1


@slow
def test_answer_that_starts_like_its_prompt_is_not_taken_for_an_echo(workshop, validate):
    engine = Vllm(workshop.tiny("gpt2"))
    words = (engine.tokenizer.decode([token]) for token in range(3, 500))
    request = {"max_tokens": 1, "temperature": 0}
    word = next(
        word
        for word in words
        if word.isascii()
        and word.strip()
        and engine.complete(request | {"prompt": word})["choices"][0]["text"] == word
    )
    Path("data.jsonl").write_text(json.dumps({"prompt": word}))
    report = validate(engine, data="data.jsonl")
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize("kind", [Vllm, pytest.param(TritonFrontend, marks=slow)])
def test_probes_and_data_keep_within_max_model_len(workshop, validate, kind):
    prompts = ["A short one", "far too long " * 30]
    Path("data.jsonl").write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
    report = validate(kind(workshop.tiny("gpt2"), max_model_len=60), data="data.jsonl")
    assert (report.verdict, report.examples) == ("inconclusive", 1), str(report)
    assert "The engine holds 60 of the model's 400 tokens." in report.notes
    assert report.coverage["unaccounted"] == ["long-prompts"]
    with pytest.raises(tritonproof.InputError, match="holds only 12 tokens"):
        validate(kind(workshop.tiny("gpt2"), max_model_len=12), data="data.jsonl")


@pytest.mark.parametrize("status", [500, 502])
def test_engine_that_dies_during_a_run_is_an_outage(workshop, validate, status):
    class Dying(Vllm):
        def admit(self, request, size):
            if len(self.requests) > 20:
                raise Refusal(status, "EngineCore encountered an issue")

    with pytest.raises(tritonproof.TritonproofError, match="EngineCore") as raised:
        validate(Dying(workshop.tiny("gpt2")))
    assert raised.value.exit_code == 3


def test_stream_that_is_cut_short_is_an_outage(workshop, validate):
    with pytest.raises(tritonproof.TritonproofError, match="cut short") as raised:
        validate(Vllm(workshop.tiny("gpt2"), ends_streams=False))
    assert raised.value.exit_code == 3


@slow
def test_live_engine_that_fails_on_long_prompts_and_names_no_limit_fails(workshop, validate):
    class Fragile(Vllm):
        def admit(self, request, size):
            if size > 256:
                raise Refusal(500, "index out of range")

    report = validate(Fragile(workshop.tiny("gpt2")))
    assert (report.exit_code, statuses(report, ["lengths"])) == (1, ["fail"])


@pytest.mark.parametrize("mask", [-1e9, pytest.param(-torch.inf, marks=slow)])
def test_masked_logits_do_not_widen_the_tolerance(workshop, tmp_path, mask):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"vocab_size": 500, "num_hidden_layers": 1, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("phi", initializer_range=0.2, eos_token_id=2, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.bias.data[100:] = mask
    model.save_pretrained("masked")
    AutoTokenizer.from_pretrained(workshop.tiny("gpt2")).save_pretrained("masked")
    engine = Vllm("masked")
    given = {"reference": tmp_path / "masked", "task_options": {"max_new_tokens": 4}}
    with serving(engine) as options:
        right = tritonproof.validate("m", **given, **options)
        engine.model.lm_head.bias.data[50] += 0.002
        wrong = tritonproof.validate("m", **given, **options)
    assert (right.verdict, wrong.verdict) == ("pass", "fail"), str(right)
    assert right.tolerances["decode"]["allowed"] < 5e-4


@contextmanager
def engine(*words):
    port = Ports.choose(ServerSpec()).http

    def listens():
        assert process.poll() is None, Path("engine.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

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
