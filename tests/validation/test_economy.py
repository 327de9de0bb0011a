"""Requests that cannot change a verdict are not sent, and the report says so."""

import json
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support.deployments import identity_model, python_model
from tritonproof import disk_lists
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.validation.tensors import row_cost

WRONG_AND_BRITTLE = """
def answer(self, feed):
    if feed["input_ids"].shape[1] == 65:
        raise ValueError("no bucket for this length")
    wrong = np.sin(feed["input_ids"]).astype(np.float32)
    return {"start_logits": wrong, "end_logits": wrong}
"""


def sent(report):
    return sum(check.get("requests", 0) for check in report.checks)


def test_failed_run_is_cut_short_and_still_tells_two_faults_apart(workshop, root, in_process):
    python_model(root, None, WRONG_AND_BRITTLE)
    options = {"reference": workshop.model(), "data": "generated", "limit": 100}
    short = tritonproof.validate("qa", **options)
    whole = tritonproof.validate("qa", exhaustive=True, **options)
    for report in (short, whole):
        assert sorted(each["kind"] for each in report.findings) == ["error", "values"]
    assert (short.examples, whole.examples) == (32, 100)
    assert sent(short) < sent(whole) / 2
    assert (short.coverage["cut_short"]["data"], whole.coverage["cut_short"]) == (68, {})
    assert "68 examples. --exhaustive sends them all." in str(short)


def test_data_that_was_cut_short_does_not_pass(root, in_process):
    wrong_in_batches = (
        "def answer(self, feed):\n return {'y': feed['x'] + (len(feed['x']) in (2, 3))}"
    )
    identity_model(root, wrong_in_batches, max_batch_size=7)
    Path("same.py").write_text("def build():\n    return lambda x: {'y': x}\n")
    np.savez("rows.npz", x=np.random.default_rng(0).random((200, 4), np.float32))
    report = tritonproof.validate("identity", reference="same.py:build", data="rows.npz")
    [data] = [check for check in report.checks if check["name"] == "data"]
    assert (report.verdict, data["status"], data["failed"]) == ("fail", "skipped", 0)


def write_pictures_reference():
    Path("same.py").write_text(
        "import numpy as np\n"
        "def build():\n"
        "    rows = np.random.default_rng(0).random((4, 3, 16, 16), np.float32)\n"
        "    return (lambda x: {'y': x}), {'x': rows}\n"
    )
    return "same.py:build"


def picture_model(root, *methods):
    tensor = {"data_type": "TYPE_FP32", "dims": [3, 16, 16]}
    sides = {"input": [tensor | {"name": "x"}], "output": [tensor | {"name": "y"}]}
    identity_model(root, *methods, max_batch_size=16, **sides)


def rows_sent(report):
    return sum(each["rows"] for each in report.observations)


@pytest.mark.slow
def test_slow_rows_get_fewer_probes_and_still_the_largest_batch(root, monkeypatch):
    picture_model(root)
    reference = write_pictures_reference()
    full = tritonproof.validate("identity", reference=reference)
    monkeypatch.setattr(row_cost, "COSTLY_SECONDS", 0)
    frugal = tritonproof.validate("identity", reference=reference)
    asked = tritonproof.validate("identity", reference=reference, exhaustive=True)
    assert [each.verdict for each in (full, frugal, asked)] == ["pass"] * 3
    assert rows_sent(frugal) < 0.6 * rows_sent(full)
    assert rows_sent(asked) == rows_sent(full)
    assert max(frugal.coverage["exercised"]["batch_sizes"]) == 16
    assert "each row is slow" in " ".join(frugal.coverage["untested"])


@pytest.mark.parametrize(
    "wrong",
    [
        "x[-1] = x[0] if len(x) == 16 else x[-1]",
        "x[8:] = x[: max(len(x) - 8, 0)]",
        "x[:] = x[::-1].copy() if len(x) in (5, 6, 7) else x",
        "x[1:] = self.__dict__.setdefault('kept', {}).setdefault(len(x), x.copy())[1:]",
    ],
    ids=["the last of a full batch", "a second block", "a bucket", "a stale buffer"],
)
def test_fewer_probes_still_catch_faults_of_batching(root, monkeypatch, in_process, wrong):
    monkeypatch.setattr(row_cost, "COSTLY_SECONDS", 0)
    picture_model(
        root, f"def answer(self, feed):\n x = feed['x'].copy()\n {wrong}\n return dict(y=x)"
    )
    report = tritonproof.validate("identity", reference=write_pictures_reference())
    assert (report.verdict, report.findings[0]["kind"]) == ("fail", "values")


def test_many_examples_stay_on_disk_and_read_as_few_do(workshop, monkeypatch):
    # A late question with no answer makes all of them SQuAD v2.
    rows = [{"question": f"q{n}", "context": "a b", "answers": ["a"] * (n != 7)} for n in range(11)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = load_spec(workshop.model(), {"data": "rows.jsonl", "limit": 5})
    task = open_task(spec)
    monkeypatch.setattr(disk_lists, "MOST_IN_MEMORY", 3)
    examples = load_examples(task, spec)
    assert not isinstance(examples, list)
    assert [(each.id, each.question, each.version_2) for each in examples] == [
        (str(n + 1), f"q{n}", True) for n in range(5)
    ]
