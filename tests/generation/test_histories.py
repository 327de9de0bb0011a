"""Faults of an engine that need a shared prefix, or an answer that ends on a second end token."""

import json
import shutil

import pytest

import tritonproof
from tests.support.openai_engines import Vllm, serving

pytestmark = pytest.mark.slow


def validate(engine, reference):
    with serving(engine) as options:
        options["task_options"] = {"max_new_tokens": 8, "probed_token_ids": 0}
        return tritonproof.validate("m", reference=reference, **options)


class CarelessCache(Vllm):
    """Takes a prompt for an earlier one with which it shares a whole block."""

    block = 64

    def decode(self, ids, request):
        cache = vars(self).setdefault("cache", {})
        if len(ids) > self.block and not request.get("echo"):
            ids = cache.setdefault(tuple(ids[: self.block]), ids)
        return super().decode(ids, request)


def test_cache_that_confuses_prompts_with_a_long_shared_start_fails(workshop):
    folder = workshop.tiny("gpt2")
    report = validate(CarelessCache(folder), folder)
    assert [each["name"] for each in report.checks if each["status"] == "fail"] == ["prefixes"]


class TwoEnds(Vllm):
    ends = ()

    def decode(self, ids, request):
        for token, logits in super().decode(ids, request):
            yield token, logits
            if token in self.ends:
                return


def test_each_end_token_is_reached_on_purpose(workshop, tmp_path):
    import torch

    folder = shutil.copytree(workshop.tiny("gpt2"), tmp_path / "model")
    engine = TwoEnds(folder)
    words = engine.tokenizer.encode("the old tram left the harbour at nine and came back by noon")
    torch.manual_seed(0)
    likeliest = engine.logits(torch.randint(3, max(words), (300,)).tolist()).argmax(1)
    second = int(likeliest[likeliest > 2].mode().values)
    config = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(
        json.dumps(config | {"eos_token_id": [2, second]})
    )

    report = validate(engine, folder)
    assert {each["name"]: each["status"] for each in report.checks}["end-tokens"] == "fail"
