"""An export follows a model's generation config as `generate` does, or is refused by the key."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import tritonproof
from tritonproof.formats.onnx.decoder import LocalGenerator
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

PROMPTS = ["a", "The cat sat on the", "one two three one two three one", "Hello there, you"]
LONGEST = 14


def settings_from(made, end, random):
    """Return a value of every setting that we follow, aimed at tokens that the model chooses."""

    def run(size):
        start = random.integers(len(made) - size)
        return made[start : start + size]

    return {
        "min_length": 9,
        "min_new_tokens": 5,
        "forced_bos_token_id": 11,
        "forced_eos_token_id": end,
        "eos_token_id": [end, *run(1)],
        "suppress_tokens": run(2),
        "begin_suppress_tokens": made[:2],
        "sequence_bias": [[run(1), -3.0], [[*run(1), 7], 9.0], [[end], 2.0]],
        "bad_words_ids": [run(1), run(2), [end]],
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": 2,
        "encoder_repetition_penalty": 3.0,
        "encoder_no_repeat_ngram_size": 1,
        "exponential_decay_length_penalty": [3, 1.6],
        "renormalize_logits": True,
        "remove_invalid_values": True,
        "num_beams": 3,
        "max_new_tokens": 9,
    }


def with_settings(source, folder, settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def library_tokens(folder, auto_class):
    model = getattr(transformers, auto_class).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = []
    for prompt in PROMPTS:
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer)
        rows.append(made[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist())
    return rows


@pytest.mark.parametrize(
    ("kind", "auto_class"), [("gpt2", "AutoModelForCausalLM"), ("bart", "AutoModelForSeq2SeqLM")]
)
def test_each_setting_alone_and_in_seeded_sets_gives_the_librarys_tokens(
    workshop, tmp_path, kind, auto_class
):
    base = {"max_new_tokens": LONGEST, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}
    source = with_settings(workshop.tiny(kind), tmp_path / "source", base)
    version = shutil.copytree(workshop.export_of(kind) / "m/1", tmp_path / "version")
    plain = library_tokens(source, auto_class)
    task = open_task(load_spec(source, {}))
    random = np.random.default_rng(0)
    known = settings_from([token for row in plain for token in row], task.facts.end_ids[0], random)
    texts = [task.tokenizer.decode(row[at : at + 2]) for row in plain for at in range(2, 8)]
    known["stop_strings"] = [text[1:] for text in texts if text[2:] and text.isascii()][::3]
    trials = [[key] for key in known] + [random.choice(list(known), 5).tolist() for _ in range(10)]

    changed = set()
    for keys in trials:
        folder = with_settings(source, tmp_path / "model", {key: known[key] for key in keys})
        right = library_tokens(folder, auto_class)
        task = open_task(load_spec(folder, {}))
        task.facts.write(version)
        served = LocalGenerator(version).generate(PROMPTS, task.served_settings)
        assert [each.tokens for each in served] == right, keys
        changed |= set(keys) if right != plain and len(keys) == 1 else set()
    assert changed >= {"suppress_tokens", "sequence_bias", "bad_words_ids", "stop_strings"}


@pytest.mark.slow
def test_export_that_drops_a_setting_fails_and_one_that_follows_it_passes(workshop, tmp_path, root):
    source = with_settings(workshop.tiny("gpt2"), tmp_path / "source", {"max_new_tokens": LONGEST})
    made = library_tokens(source, "AutoModelForCausalLM")[1]
    settings = {"bad_words_ids": [made[:1]], "min_length": 9, "stop_strings": ["e", "t a"]}
    folder = with_settings(source, tmp_path / "model", settings)
    report = tritonproof.check(folder, name="m", repository=root)
    assert report.verdict == "pass", str(report)

    plain = {"repository": workshop.export_of("gpt2"), "reference": folder}
    report = tritonproof.validate("m", **plain)
    assert report.verdict == "fail", str(report)
    report = tritonproof.validate("m", **plain, ignore=[*settings, "max_new_tokens"])
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(
    "setting",
    [{"guidance_scale": 1.5}, {"max_time": 2.0}, {"token_healing": True}, {"dola_layers": "low"}],
    ids=str,
)
def test_setting_that_cannot_be_followed_is_refused_until_it_is_ignored(
    workshop, tmp_path, setting
):
    [key] = setting
    folder = with_settings(workshop.tiny("gpt2"), tmp_path / "model", setting)
    with pytest.raises(tritonproof.InputError, match=f"give --ignore {key}"):
        open_task(load_spec(folder, {}))
    task = open_task(load_spec(folder, {"ignore": [key]}))
    assert getattr(task.load().generation_config, key) is None


def test_stale_settings_for_a_task_give_only_their_prefix(workshop, tmp_path):
    folder = with_settings(
        workshop.tiny("bart"), tmp_path / "m", {"max_length": 12, "num_beams": 2}
    )
    stale = {"summarization": {"max_length": 99, "num_beams": 4, "prefix": "sum: "}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"task_specific_params": stale}))
    task = open_task(load_spec(folder, {}))
    assert (task.settings.max_new_tokens, task.settings.num_beams) == (11, 2)
    assert task.facts.prefix == "sum: "


def test_long_default_is_served_and_not_waited_for(workshop, tmp_path):
    folder = with_settings(workshop.tiny("gpt2"), tmp_path / "m", {"max_new_tokens": 150})
    task = open_task(load_spec(folder, {}))
    assert (task.served_settings.max_new_tokens, task.settings.max_new_tokens) == (150, 32)
