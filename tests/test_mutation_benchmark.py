"""The mutation benchmark's own parts: its generator, its ground truth and its counting."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from benchmarks.mutation.corpus import Corpus, Entry, MutantSeries
from benchmarks.mutation.ground_truth import BrokenGraph, GroundTruth
from benchmarks.mutation.mutations import KINDS, mutate
from benchmarks.mutation.scores import Scores
from tests.support import surgery
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint

GRAPH = """
<ir_version: 9, opset_import: ["" : 20]>
scorer (int64[batch] ids) => (float[batch, 3] scores) {
    rows = Gather(table, ids)
    mixed = Gemm(rows, weight)
    active = Relu(mixed)
    scores = Mul(active, gain)
}
"""
ROWS = 2048
SAMPLE = [{"ids": ids} for ids in np.arange(ROWS).reshape(-1, 64)]
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "table": RANDOM.normal(size=(ROWS, 8)).astype(np.float32),
    "weight": RANDOM.normal(size=(8, 3)).astype(np.float32),
    "gain": np.array(0.5, np.float32),
}


def graph():
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in WEIGHTS.items())
    return model


@pytest.fixture
def truth():
    exact = np.maximum(WEIGHTS["table"].astype(np.float64) @ WEIGHTS["weight"], 0) * 0.5
    return GroundTruth(graph(), "fp32", SAMPLE, exact)


def test_a_seed_decides_the_mutant_and_leaves_the_honest_graph_alone():
    honest = graph()
    first = [mutate(honest, seed, SAMPLE) for seed in range(40)]
    assert [mutate(honest, seed, SAMPLE) for seed in range(40)] == first
    assert len({description for _, _, description in first}) > 30
    assert honest == graph()


def test_every_kind_of_mutation_gives_a_true_mutant(truth):
    drawn = [mutate(graph(), seed, SAMPLE) for seed in range(80)]
    assert {kind for mutant, kind, _ in drawn if truth.measure(mutant).is_wrong} == set(KINDS)


def test_ground_truth_rejects_a_no_op_and_a_change_within_rounding(truth):
    assert not truth.measure(graph()).is_wrong
    nudged = surgery.change_tensor(graph(), "gain", lambda gain: np.array(gain + 6e-8))
    deviation = truth.measure(nudged)
    assert deviation.largest > 0
    assert not deviation.is_wrong


@pytest.mark.parametrize("amount", [5, np.nan])
def test_ground_truth_accepts_a_fault_in_one_row_of_a_table(truth, amount):
    deviation = truth.measure(surgery.change_tensor(graph(), "table", surgery.added(77, amount)))
    assert deviation.is_wrong
    assert deviation.share == 1 / ROWS


def test_graph_that_does_not_run_is_no_mutant(truth):
    with pytest.raises(BrokenGraph):
        truth.measure(surgery.change_tensor(graph(), "table", lambda table: table[:5]))


@pytest.mark.slow
def test_deployed_model_has_every_file_that_its_config_names(tmp_path):
    corpus = Corpus(tmp_path, 0)
    [control] = MutantSeries(corpus, "fp32", "text").first(0)
    folder = ModelFolder(corpus.repository, control.id)
    assert folder.config()["output"][0]["label_filename"]
    assert lint(folder) == []


def test_only_a_failure_is_a_catch_and_a_false_alarm_earns_nothing():
    verdicts = {"control": "pass", "a": "fail", "b": "inconclusive", "c": "error", "d": "pass"}
    entries = [Entry("control", "fp32", "text")]
    entries += [Entry(name, "fp32", "text", "operator", f"swap {name}") for name in "abcd"]
    peers = {name: {"optimum": True, "polygraphy": name in ("a", "b")} for name in verdicts}
    text = Scores(entries, verdicts, peers).markdown()
    assert "| **All fp32** | 4 | 1 of 4 | 1 | 1 | 1 | false alarm | 2 of 4 |" in text
    misses = [line.partition(".")[0] for line in text.splitlines() if line.startswith("- ")]
    assert misses == ["- b (inconclusive): swap b", "- c (error): swap c", "- d (pass): swap d"]
