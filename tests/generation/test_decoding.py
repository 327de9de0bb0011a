import itertools
import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tritonproof
from tritonproof.decoding import choosing
from tritonproof.decoding.settings import BadRequest, Facts, Settings
from tritonproof.decoding.spelling import Speller
from tritonproof.deployments import deployment_on
from tritonproof.errors import RequestFailed
from tritonproof.formats.onnx.decoder import LocalGenerator
from tritonproof.runners import torch_generator
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.serving.server import attach
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.tasks.generation.rouge import likeness, rouge


def test_sampling_follows_temperature_top_k_and_top_p():
    scores, random = np.log([0.4, 0.05, 0.3, 0.15, 0.1]), np.random.default_rng(0)

    def shares(**settings):
        drawn = Counter(choosing.choose(scores, Settings(**settings), random) for _ in range(3000))
        return [drawn[token] / 3000 for token in range(5)]

    assert shares(temperature=1, top_k=2) == pytest.approx([4 / 7, 0, 3 / 7, 0, 0], abs=0.03)
    assert shares(temperature=1, top_p=0.8) == pytest.approx(
        np.array([8, 0, 6, 3, 0]) / 17, abs=0.03
    )
    assert shares(temperature=0.5, top_k=2) == pytest.approx([0.64, 0, 0.36, 0, 0], abs=0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {"top_p": 0},
        {"max_new_tokens": 1.5},
        {"stop": [""]},
        {"stream": 1},
        {"temprature": 1},
        {"temperature": float("nan")},
        {"num_beams": 2, "temperature": 1},
    ],
    ids=str,
)
def test_bad_setting_is_refused(changes):
    with pytest.raises(BadRequest):
        Settings().changed(changes)


@pytest.mark.slow
def test_beam_search_equals_generate_where_beams_end_at_different_lengths(workshop):
    task = open_task(load_spec(workshop.tiny("bart"), {}))
    local, runner = (
        LocalGenerator(workshop.export_of("bart") / "m/1"),
        TorchRunner(task.load, None, "fp32", "cpu"),
    )
    prompts = [example.prompt[:60] for example in task.sample_examples()[:2]]
    # Random weights seldom choose the real end token, so some of their favourites end a text.
    common = Counter(
        t for made in local.generate(prompts, task.settings) for t in made.tokens[2:-1]
    )
    facts = local._engine._facts = replace(task.facts, end_ids=[2, *list(common)[1::3]])
    runner.module.generation_config.eos_token_id = list(facts.end_ids)
    lengths = set()
    for prompt, early, penalty, beams in itertools.product(
        prompts, (True, False, "never"), (0.0, 1.0, 2.0), (1, 4)
    ):
        settings = replace(
            task.settings,
            early_stopping=early,
            length_penalty=penalty,
            num_beams=beams,
            repetition_penalty=1.2,
            min_new_tokens=2,
        )
        rules = torch_generator.DecodingRules(facts, settings, tuple(vars(settings)))
        source = task.source_inputs(task.encode(prompt))
        [tokens] = torch_generator.generate(runner, rules, source, lambda _: False)["tokens"]
        assert local.generate([prompt], settings)[0].tokens == tokens[tokens >= 0].tolist()
        lengths.add(int((tokens >= 0).sum()))
    assert len(lengths) > 2


@pytest.mark.slow
def test_streams_seeds_and_bad_requests_over_both_protocols(workshop):
    task = open_task(load_spec(workshop.tiny("gpt2"), {}))
    sampled = Settings(max_new_tokens=12, min_new_tokens=12, temperature=1.0, seed=7)
    texts = set()
    with tritonproof.serve(repository=workshop.export_of("gpt2")) as running:
        for url in (f"grpc://{running.grpc_address}", f"http://{running.http_address}"):
            with attach(url, ServerSpec()) as server:
                generator = deployment_on(server, "m", None).connect_text(task.defaults).generator
                with pytest.raises(RequestFailed, match="do not fit in 400"):
                    generator.generate(["word " * 500], sampled)
                first, second = generator.generate(['東京 "x"'] * 2, replace(sampled, stream=True))
                [alone] = generator.generate(['東京 "x"'], sampled)
                assert (len(first.arrivals), len(alone.arrivals)) == (12, 1)
                assert alone.text == first.text != second.text
                texts.add(alone.text)
    assert len(texts) == 1


def test_characters_that_are_spelt_in_bytes_survive_either_edge():
    import tokenizers

    vocabulary = {f"<0x{number:02X}>": number for number in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    text_of = Speller(tokenizer, Facts(256, 99, [])).text_of

    assert text_of("鑫淼焱".encode(), "垚犇".encode()) == "垚犇"
    assert text_of(b"a", "\n😀垚".encode()[:-1]) == "\n😀\ufffd"


def test_rouge_reads_any_script_and_is_the_usual_one_on_english():
    from rouge_score.rouge_scorer import RougeScorer

    assert likeness("今天天气很好", "今天天气不好") == pytest.approx(5 / 6)
    assert likeness("Привет, мир", "привет друг") == pytest.approx(1 / 2)
    assert (likeness("\n\n", "\n\n"), likeness("", "!")) == (1, 0)
    pair = ("The bees were dancing, in 1931's hive.", "A bee dances in the hives")
    usual = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(*pair)
    assert rouge(*pair) == {name: score.fmeasure for name, score in usual.items()}


def test_reference_does_not_warn_of_the_limits_that_a_request_overrides(workshop, caplog):
    task = open_task(load_spec(workshop.tiny("bart"), {}))
    runner = TorchRunner(task.load, None, "fp32", "cpu")
    rules = torch_generator.DecodingRules(task.facts, task.settings, ("min_new_tokens",))
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        torch_generator.generate(runner, rules, task.source_inputs([5, 6]), lambda _: False)
    finally:
        logger.removeHandler(caplog.handler)
    assert "max_length" not in caplog.text
