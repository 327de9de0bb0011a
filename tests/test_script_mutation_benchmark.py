"""The parts of the benchmark that mutates scripts, and its honest ensembles."""

import json

import pytest

from benchmarks.script_mutants import tables, validate_all
from benchmarks.script_mutation.corpus import write_corpus
from benchmarks.script_mutation.mutations import mutations_of


def test_each_kind_of_mutation_changes_one_thing():
    sources = {
        (each.kind, each.source) for each in mutations_of("if n < 4:\n    y = x[:n].sum(axis=1)")
    }
    assert sources >= {
        ("constant", "if n < 5:\n    y = x[:n].sum(axis=1)"),
        ("comparison", "if n <= 4:\n    y = x[:n].sum(axis=1)"),
        ("axis", "if n < 4:\n    y = x[:n].sum(axis=0)"),
        ("slice", "if n < 4:\n    y = x[:n - 1].sum(axis=1)"),
        ("dropped statement", "if n < 4:\n    pass"),
    }


def test_mutant_of_an_ensemble_that_fails_by_itself_is_not_counted_as_caught():
    entries = [
        {"id": "a", "ensemble": "a", "kind": None},
        {"id": "a_1", "ensemble": "a", "kind": "slice", "change": "a cut"},
    ]
    assert "| **All** | 1 | 1 |" in tables(entries, {"a": "pass", "a_1": "fail"})
    assert "| **All** | 1 | 0 |" in tables(entries, {"a": "fail", "a_1": "fail"})


@pytest.mark.slow
def test_honest_ensemble_with_branches_passes_and_its_mutant_fails(tmp_path):
    write_corpus(tmp_path, count=1, seed=0, names=("loans",), sample_size=100)
    entries = json.loads((tmp_path / "entries.json").read_text())
    assert list(validate_all(entries, tmp_path / "repository").values()) == ["pass", "fail"]
