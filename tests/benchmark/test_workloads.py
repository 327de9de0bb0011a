"""What `bench` sends to models that take more than a task's tensors."""

import json
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support import sequences
from tests.support.ensembles import correct
from tests.support.modules import failed, statuses
from tests.support.stock import stock_triton
from tritonproof import InputError

pytestmark = pytest.mark.slow

QUICK = {"clients": 2, "request_types": "sync", "window": 0.05, "max_windows": 3}
# It answers only what was recorded, and keeps each batch that it is sent.
CHOOSY = """
def answer(self, feed):
    assert set(feed["x"].ravel()) <= {3, 5, 7}
    with open(HERE / "seen", "a") as file:
        print(feed["x"].tolist(), file=file)
    return {"y": feed["x"]}
"""
# It refuses a step with no start, and writes down the length of each sequence that ends.
COUNTING = """
def forget(self, key):
    with open(HERE / "lengths", "a") as file:
        print(self.state.pop(key)[-1], file=file)
"""


@pytest.fixture(scope="module")
def served(workshop, tmp_path_factory):
    """A repository, and the URL of a Triton that serves it."""
    root = tmp_path_factory.mktemp("workloads")
    deploy.identity_model(root, CHOOSY, name="choosy")
    files = deploy.entries("x", "STRING", [1])
    deploy.identity_model(root, "def answer(self, feed): int(feed['x'].item())", input=files)
    sequences.in_script(COUNTING)(workshop, root, "counting")
    sequences.STATE_FAULTS["config_crosses_states"](workshop, root, "crossed")
    correct.build(workshop, "reviews")[0].write(root)
    with stock_triton(root) as server:
        yield root, server.url


def recorded(entries):
    Path("requests.json").write_text(json.dumps({"data": entries}))
    return "requests.json"


def taken(path):
    lines = set(path.read_text().splitlines())
    path.unlink()
    return lines


def test_recorded_requests_are_sent_with_or_without_a_reference(served):
    root, url = served
    options = {"url": url, "data": recorded([{"x": [3]}, {"x": [5]}, {"x": [7, 7]}])}
    report = tritonproof.bench("choosy", benchmark=QUICK | {"batch_sizes": 2}, **options)
    assert (report.verdict, report.benchmark[0]["errors"]) == ("unchecked", 0)
    assert not any("made up" in note for note in report.notes)
    batches = [sorted(json.loads(line)) for line in taken(root / "choosy/1/seen")]
    # The row alone is the first request, which shows what the model answers with.
    assert all(batch in ([[3]], [[3], [5]], [[7, 7], [7, 7]]) for batch in batches)
    assert [[3], [5]] in batches

    wrong = tritonproof.bench("choosy", reference=lambda x: x + 1, benchmark=QUICK, **options)
    assert {"at-rest", "under-load"} <= failed(wrong)
    with pytest.raises(InputError, match="--length"):
        tritonproof.bench("choosy", benchmark=QUICK | {"length": 4}, **options)


def test_model_is_not_blamed_for_refusing_made_up_text(served):
    with pytest.raises(InputError, match=r"refuses made-up text: .*some text.* --data"):
        tritonproof.bench("identity", url=served[1], benchmark=QUICK)


def test_stateful_model_gets_whole_sequences_of_the_length_asked_or_recorded(served):
    root, url = served
    made_up = tritonproof.bench("counting", url=url, benchmark=QUICK | {"clients": 6, "length": 5})
    [row] = made_up.benchmark
    assert (made_up.verdict, row["errors"], row["steps"]) == ("unchecked", 0, 5)
    assert row["steps_per_second"] == pytest.approx(5 * row["throughput"])
    assert "steps/s" in str(made_up)
    assert taken(root / "counting/1/lengths") == {"5"}

    steps = [{"reading": row} for row in np.eye(sequences.WIDTH).tolist()]
    report = tritonproof.bench(
        "counting", url=url, data=recorded([steps, steps[:2]]), benchmark=QUICK
    )
    assert (report.verdict, report.benchmark[0]["errors"]) == ("unchecked", 0)
    assert taken(root / "counting/1/lengths") == {"2", "4"}


def test_sequences_under_load_are_held_to_the_reference(served, workshop, root):
    options = sequences.OPTIONS | {"benchmark": QUICK | {"length": 3}, "concurrency": 2}
    assert "under-load" in failed(tritonproof.bench("crossed", url=served[1], **options))
    sequences.in_triton()(workshop, root, "m")
    report = tritonproof.bench("m", **options)
    assert (report.verdict, statuses(report)["under-load"]) == ("pass", "pass"), report.summary


def test_ensemble_that_takes_raw_text_is_measured_and_checked(served, workshop):
    reference = correct.build(workshop, "reviews")[1]
    settings = QUICK | {"batch_sizes": 2}
    report = tritonproof.bench("reviews", url=served[1], reference=reference, benchmark=settings)
    assert (report.verdict, statuses(report)["under-load"]) == ("pass", "pass"), report.summary
    assert report.benchmark[0]["requests"] > 0 == report.benchmark[0]["errors"]
