"""Data that is many files, in a folder or a bucket."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.buckets import copy_into
from tritonproof import InputError
from tritonproof.data.shards import find_shards, read_source
from tritonproof.disk_lists import Selection, Spool
from tritonproof.spec import DataSpec


def write(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(json.dumps({"review": name}) + "\n")


def texts(source, **part):
    data = DataSpec(source=source, **part, columns={"text": "review"})
    return [(each.fields["text"], each.where) for each in read_source(source, data, ["text"])]


def test_shards_are_read_in_order_from_a_folder_or_a_bucket(bucket):
    write("b.jsonl", "a/z.jsonl", "_SUCCESS", ".b.jsonl.crc")
    copy_into(bucket, "set")
    for place in ("set", bucket):
        assert texts(place) == [(name, f"{place}/{name}:1") for name in ("a/z.jsonl", "b.jsonl")]
    assert texts(f"{bucket}/b.jsonl") == [("b.jsonl", f"{bucket}/b.jsonl:1")]
    with pytest.raises(InputError, match="holds no Parquet or JSON Lines"):
        texts(f"{bucket}/c.jsonl")


@pytest.mark.parametrize(
    ("layout", "split", "held_out"),
    [
        ("data/{}-00000-of-00001.jsonl", "validation", "validation"),
        ("data/{}-00000-of-00001.jsonl", "holdout", "holdout"),
        ("{}/part-0.jsonl", None, "dev"),
        ("{}.jsonl", "test", "test"),
    ],
)
def test_bucket_gives_the_split_that_a_folder_does(bucket, layout, split, held_out):
    write(layout.format("train"), layout.format(held_out))
    copy_into(bucket, "set")
    for place in ("set", bucket):
        assert [text for text, _ in texts(place, split=split)] == [layout.format(held_out)]


def test_config_or_split_is_never_passed_over_in_a_bucket(bucket):
    write("en/train.jsonl", "en/test.jsonl", "de/test.jsonl")
    copy_into(bucket, "set")
    assert [text for text, _ in texts(bucket, config="en", split="test")] == ["en/test.jsonl"]
    for split in (None, "test[:1]"):
        with pytest.raises(InputError, match="one of: train, test"):
            texts(bucket, split=split)
    with pytest.raises(InputError, match="is a file, so it has no config or split"):
        texts(f"{bucket}/en/train.jsonl", split="test")


@pytest.mark.parametrize("other", ["train-0.jsonl", "README.md"])
def test_folder_with_splits_or_a_card_is_left_to_datasets(other):
    write("validation-0.jsonl")
    assert len(find_shards(DataSpec(source="set"))) == 1
    write(other)
    assert find_shards(DataSpec(source="set")) == []


@given(st.lists(st.integers(0, 600), max_size=4), st.slices(700))
def test_spool_reads_like_the_list_that_it_stands_for(sizes, part):
    spool, plain = Spool(), []
    for size in sizes:
        spool.extend(range(len(plain), len(plain) + size))
        plain.extend(range(len(plain), len(plain) + size))
        assert spool[-1:] == plain[-1:]
    assert (list(spool), spool[part]) == (plain, plain[part])
    assert list(Selection(spool, plain[::3])[part]) == plain[::3][part]
