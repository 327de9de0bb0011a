"""Models that compute differently past a length that their config names."""

import pytest
import torch
import transformers

import tritonproof
from tests.support import zoo
from tests.support.generation_faults import rewrite
from tests.support.openai_engines import Vllm, serving
from tritonproof.workflows.applicable import applicable_checks

pytestmark = pytest.mark.slow

SWITCH = 2100
TRIGGER = f"Only past {SWITCH:,} tokens"
QUICK = {"max_new_tokens": 4, "probed_token_ids": 0}
LONG_ROPE = {
    "original_max_position_embeddings": SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}


def save_phi3(folder, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 2 * SWITCH, "vocab_size": 500}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.Phi3Config(initializer_range=0.3, **sizes, **ids, **settings)
    transformers.Phi3ForCausalLM(config).save_pretrained(folder)
    zoo.byte_tokenizer("<s> $A").save_pretrained(folder)
    return folder


def failed(report):
    return [check["name"] for check in report.checks if check["status"] == "fail"]


def test_export_follows_the_rope_switch_and_fails_if_its_loop_does_not(tmp_path, root):
    model = save_phi3(tmp_path / "m", **LONG_ROPE)
    report = tritonproof.check(model, stages=2, task_options=QUICK)
    assert report.verdict == "pass", str(report)
    names = {check["name"] for check in report.checks}
    assert "thresholds" in names
    assert names <= set(applicable_checks("m", tritonproof.Spec(model=str(model)))), (
        "pytest has no item for a check"
    )

    (root / "m/1/manifest.json").unlink()
    rewrite("1/generation.json", f'"rope_switch": {SWITCH}', '"rope_switch": null')(root / "m")
    report = tritonproof.validate("m", reference=model, task_options=QUICK)
    assert failed(report) == ["thresholds"]
    assert TRIGGER in str(report)


def test_engine_that_follows_the_rope_switch_passes_and_one_with_a_stale_cache_fails(tmp_path):
    class StaleCache(Vllm):
        def decode(self, ids, request):
            self.prompt = ids
            return super().decode(ids, request)

        def logits(self, ids):
            if not len(self.prompt) <= SWITCH < len(ids):
                return super().logits(ids)
            cache = transformers.DynamicCache()
            with torch.no_grad():
                for part in (ids[:SWITCH], ids[SWITCH:]):
                    logits = self.model(torch.tensor([part]), cache=cache, use_cache=True).logits
            return logits[0]

    model = save_phi3(tmp_path / "m", **LONG_ROPE)
    reports = []
    for kind in (Vllm, StaleCache):
        with serving(kind(model, max_model_len=2 * SWITCH)) as options:
            reports.append(
                tritonproof.validate("m", reference=model, task_options=QUICK, **options)
            )
    assert [failed(report) for report in reports] == [[], ["thresholds"]], str(reports[0])
    assert "first at decoded token 6" in str(reports[1])


def test_ignored_window_fails_and_a_run_that_stops_short_of_it_says_so(tmp_path):
    reference = save_phi3(tmp_path / "m", sliding_window=SWITCH)
    with serving(Vllm(save_phi3(tmp_path / "no-window"), max_model_len=2 * SWITCH)) as options:
        whole, short = (
            tritonproof.validate("m", reference=reference, task_options=QUICK | more, **options)
            for more in ({}, {"long_prompt_tokens": 100})
        )
    assert failed(whole) == ["thresholds"]
    assert TRIGGER in str(whole)
    assert short.verdict == "pass"
    assert f"differently past {SWITCH:,} tokens, and no probe went that far" in str(short)
