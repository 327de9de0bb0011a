"""A model is refused where a part that its answers need would be random, or left out."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

import tritonproof
from tests.support.models import word_tokenizer
from tritonproof import InputError


def test_pooler_that_feeds_a_head_may_not_be_missing():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "pooler_hidden_size": 8, "vocab_size": 2000}
    config = transformers.DebertaV2Config(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    weights = load_file("model/model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if "pooler" not in name}
    save_file(kept, "model/model.safetensors")
    with pytest.raises(InputError, match="no fitting weights for pooler"):
        tritonproof.export("./model")


def test_head_that_transformers_does_not_have_is_not_dropped(workshop):
    path = shutil.copytree(workshop.model(), Path("model")) / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"architectures": ["BertForRanking"]})
    )
    with pytest.raises(InputError, match="its head would be left out"):
        tritonproof.export("./model")
