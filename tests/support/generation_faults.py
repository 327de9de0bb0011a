"""Faults and honest variants of a generating model. Each edits the folder of a copied export."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support import surgery


def unsealed(workshop, root, kind="gpt2", **options):
    """With no manifest, so that no hash gives a fault away."""
    shutil.copytree(workshop.export_of(kind, **options), root, dirs_exist_ok=True)
    (root / "m/1/manifest.json").unlink()
    return root / "m", {"reference": workshop.tiny(kind), "precision": options.get("precision")}


def rewrite(file, old, new):
    def plant(folder):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))

    return plant


def graph(change):
    return lambda folder: surgery.edit_file(folder / "1/decoder-1.onnx", change)


def _frozen_table(table):
    table[256:] = table[255]
    return table


def _doubled_start(folder):
    path = folder / "1/tokenizer.json"
    tokenizer = json.loads(path.read_text())
    template = tokenizer["post_processor"]["single"]
    template.insert(0, template[0])
    path.write_text(json.dumps(tokenizer))


def _leaking_cache(folder):
    """A cache of prompts whose key is only their length and first token."""
    rewrite(
        "1/decoding/graphs.py",
        "        self._prompts, self._real = ids, real\n",
        (
            "        kept = vars(graphs).setdefault('kept', {})\n"
            "        self._prompts, self._real = kept.setdefault((ids.shape, *ids[:, 0]), (ids, "
            "real))\n"
        ),
    )(folder)


@dataclass(frozen=True)
class Fault:
    plant: Callable
    stage: str
    # A check that must fail, and what the report must say.
    check: str
    sign: str
    kind: str = "gpt2"


_LOOP = "1/decoding/graphs.py"
GENERATION_FAULTS = {
    "position_ids_dropped": Fault(
        rewrite(
            _LOOP,
            "np.maximum(self._mask.cumsum(axis=1) - 1, 0)",
            "(self._mask * 0 + 1).cumsum(axis=1).__sub__(1)",
        ),
        "serving",
        "padding",
        "Only in a batch of unequal prompts",
    ),
    "cache_off_by_one": Fault(
        rewrite(
            _LOOP,
            '"position_ids": positions}',
            '"position_ids": positions - (1 == ids.shape[1] < self._mask.shape[1])}',
        ),
        "serving",
        "decode",
        "Only in cached steps",
    ),
    "position_table_frozen": Fault(
        graph(lambda g: surgery.change_tensor(g, "wpe.weight", _frozen_table)),
        "export",
        "long-decode",
        "Only in long sequences",
    ),
    "start_token_doubled": Fault(
        _doubled_start, "export", "prompt-ids", "It starts in tokenising", "llama"
    ),
    "penalty_on_one_side": Fault(
        rewrite(
            "config.pbtxt", 'string_value: "{}"', r'string_value: "{\"repetition_penalty\": 1.3}"'
        ),
        "config",
        "text",
        "the choice of tokens is not",
    ),
    "cache_leaks_between_requests": Fault(_leaking_cache, "serving", "repeats", "earlier request"),
    "stop_strings_ignored": Fault(
        rewrite("1/decoding/engine.py", "before_stop(row.text, row.settings.stop)", "None"),
        "serving",
        "stops",
        "past an end token, a stop string",
    ),
    "top_k_ignored": Fault(
        rewrite("1/decoding/choosing.py", "settings.top_k or len(scores)", "len(scores)"),
        "serving",
        "sampling",
        "the generation config rules out",
    ),
    "temperature_ignored": Fault(
        rewrite("1/decoding/choosing.py", "if not settings.temperature:", "if True:"),
        "serving",
        "sampling",
        "the best token every time",
    ),
    "one_changed_weight": Fault(
        graph(
            lambda g: surgery.change_tensor(
                g, "h.1.mlp.c_proj.weight", surgery.added(np.s_[3, 5], 0.02)
            )
        ),
        "export",
        "prefill",
        "logprobs differ",
    ),
}
HONEST_GENERATION = {
    "gpt2": {},
    "llama": {"kind": "llama"},
    "llama_in_two_stages": {"kind": "llama", "stages": 2},
    "gpt2_fp16": {"precision": "fp16"},
    "llama_fp16": {"kind": "llama", "precision": "fp16"},
    "llama_int8": {"kind": "llama", "precision": "int8"},
    "t5": {"kind": "t5"},
    "bart": {"kind": "bart"},
}
