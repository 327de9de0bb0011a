"""Marian's tokenizer as a server has it, and the data and scores of translation and fill-mask."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritonproof import InputError
from tritonproof.core.generation import Generation
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.sample_text import sample_text


@pytest.fixture(scope="module")
def marian(workshop):
    return open_task(load_spec(workshop.tiny("marian"), {}))


WORDS = st.sampled_from([*sample_text().split()[:200], "ﬁne", "naïve", "東京", "\t", "\n", ""])


@given(st.lists(WORDS, max_size=12), st.sampled_from(["", ">>fr<< "]))
def test_server_tokenises_as_marian_does(marian, words, code):
    text = code + " ".join(words)
    assert marian.served_tokenizer.encode(text).ids == marian.tokenizer(text)["input_ids"]


def test_pairs_are_read_by_language_and_scored(workshop, marian, tmp_path):
    path = tmp_path / "pairs.jsonl"
    pair = {"fr": "Le chat est sur la table", "en": "The cat is on the table"}
    path.write_text(json.dumps({"translation": pair}))
    [example] = load_examples(marian, load_spec(None, {"data": path}))
    assert (example.prompt, example.target) == (pair["en"], pair["fr"])
    scores = marian.pooled_metrics([example], [Generation(pair["fr"])])
    assert scores == pytest.approx({"chrf": 1, "bleu": 1})
    assert 0 < marian.score(example, Generation("Le chien"))["chrf"] < 0.5
    path.write_text(json.dumps({"translation": {"de": "a", "it": "b"}}))
    with pytest.raises(InputError, match="source_language"):
        load_examples(marian, load_spec(None, {"data": path}))


def test_text_with_no_mask_gets_one_and_the_hidden_word_as_its_label(workshop, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\nOne two three,\nA [MASK] here,word\n")
    spec = load_spec(workshop.tiny("masked"), {"data": tmp_path / "texts.csv"})
    task = open_task(spec)
    examples = load_examples(task, spec)
    assert [example.label for example in examples] == ["two", "word"]
    rows = task.own_codec(examples).encode(examples)
    assert [row.arrays["input_ids"].tolist().count(499) for row in rows] == [1, 1]
