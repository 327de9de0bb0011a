"""The data check on a real Ray cluster gives the report of a local run."""

import json
import os
import socket
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tritonproof
from tests.support import deployments
from tests.support.buckets import copy_into
from tests.support.models import vocabulary
from tests.support.modules import normal, script
from tests.support.stock import stock_triton
from tritonproof.cluster import reading
from tritonproof.cluster.shipping import ShippedPlan
from tritonproof.validation import session
from tritonproof.validation.request_log import RequestLog

WORDS = list(vocabulary())[4:200]
MARK = WORDS[10], WORDS[50], WORDS[90], WORDS[30]

WRONG_AT_THE_MARK = f"""
def answer(self, feed):
    outputs = self.infer(feed)
    for row, ids in enumerate(feed["input_ids"]):
        if np.array({[vocabulary()[word] for word in MARK]}).tobytes() in ids.tobytes():
            outputs["start_logits"][row] += 1
    return outputs
"""
COUNTING = """
def answer_all(self, feeds):
    time.sleep(0.02)
    with open(HERE.parents[2] / "waiting", "a") as file:
        print(len(feeds), file=file)
    return [self.answer(feed) for feed in feeds]
"""


@pytest.fixture(scope="module")
def cluster(minio):
    from tests.support.cluster import two_nodes

    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio.environment.items():
            patch.setenv(name, value)
        with two_nodes() as nodes:
            yield nodes


def write_shards(folder, counts, marked=None):
    """Write questions with no ids, in Parquet and JSON Lines by turns."""
    random = np.random.default_rng(0)
    rows = [
        {"question": " ".join(words[:4]), "context": " ".join(words[4:]), "answer": words[-1]}
        for words in (random.choice(WORDS, 8 + n % 20).tolist() for n in range(sum(counts)))
    ]
    if marked is not None:
        rows[marked]["question"] = " ".join(MARK)
    Path(folder).mkdir()
    for number, count in enumerate(counts):
        part, rows = rows[:count], rows[count:]
        path = Path(folder, f"part-{number}.{'jsonl' if number % 2 else 'parquet'}")
        if number % 2:
            path.write_text("".join(json.dumps(row) + "\n" for row in part))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), path)


def comparable(report):
    """Return all of a report but its timings, its paths, and what the batcher's timing decides."""
    data = report.to_dict()
    data["checks"] = [(c["name"], c["status"], c["compared"]) for c in data["checks"]]
    data["observations"] = [(o["check"], o["rows"], o["length"]) for o in data["observations"]]
    data["diagnosis"] = data["diagnosis"] and data["diagnosis"] | {"replay": None}
    data["findings"] = [finding | {"replay": None} for finding in data["findings"]]
    # The lines that ran on the workers' own servers are not counted.
    gaps = [gap for gap in data["coverage"]["untested"] if not gap.startswith("line")]
    data["coverage"] |= {"scripts": None, "untested": gaps}
    return data | dict.fromkeys(["server", "report_dir", "tolerances"])


def after_first_chunk(monkeypatch, action):
    actions = [action]
    merge = RequestLog.merge

    def merging(log, later):
        while actions:
            actions.pop()()
        merge(log, later)

    monkeypatch.setattr(RequestLog, "merge", merging)


@pytest.mark.big
def test_fault_in_one_row_of_a_bucket_of_shards_is_found_and_replays(
    cluster, workshop, root, bucket, monkeypatch
):
    monkeypatch.setattr(session, "CHUNK_EXAMPLES", 8)
    monkeypatch.setattr(reading, "MIN_TEXT_ROWS", 40)
    deployments.python_model(root, workshop.graph(), WRONG_AT_THE_MARK)
    write_shards("shards", [50, 21, 70], marked=101)
    copy_into(bucket, "shards")
    options = {"reference": workshop.model(), "limits": {"max_length": 64}}
    local = tritonproof.validate("qa", data="shards", **options)
    # A node goes for good, with its worker and the chunks that it held.
    after_first_chunk(monkeypatch, cluster.remove_second_node)
    options |= {"ray": cluster.address, "report_dir": "out"}
    try:
        spread = tritonproof.validate("qa", data=bucket, **options)
    finally:
        cluster.replace_second_node()
    failed = [check for check in spread.checks if check["status"] == "fail"]
    assert [(check["name"], check["failed"]) for check in failed] == [("data", 1)]
    assert comparable(spread) == comparable(local)
    assert tritonproof.replay("out/case-1.npz").verdict == "fail"
    deployments.python_model(root, workshop.graph())
    assert tritonproof.replay("out/case-1.npz").verdict == "pass"


@pytest.mark.slow
def test_workers_share_a_deployment_and_its_limit(cluster, workshop, root, monkeypatch):
    monkeypatch.setattr(session, "CHUNK_EXAMPLES", 2)
    # Its batcher waits a moment, and so would merge any two requests that were in flight.
    batching = {"max_queue_delay_microseconds": 30_000}
    deployments.python_model(root, workshop.graph(), COUNTING, dynamic_batching=batching)
    write_shards("shards", [80])
    with stock_triton(root) as server:
        report = tritonproof.validate(
            "qa",
            url=server.url,
            reference=workshop.model(),
            data="shards",
            limits={"max_length": 64},
            concurrency=1,
            ray=cluster.address,
        )
    assert (report.verdict, report.examples) == ("pass", 80)
    assert set(Path("waiting").read_text().split()) == {"1"}


@pytest.mark.slow
def test_workers_get_the_modules_that_a_factory_imports(cluster, root, monkeypatch):
    Path("project/model/layers").mkdir(parents=True)
    Path("project/scale.py").write_text("SCALE = 3")
    Path("project/model/layers/__init__.py").write_text("from scale import SCALE")
    Path("project/model/factory.py").write_text(
        "def build():\n"
        "    def reference(x):\n"
        "        import layers\n"
        "        return layers.SCALE * x\n"
        "    return reference"
    )
    script(root, "3 * x", [2])
    np.savez("project/rows.npz", x=normal(8, 2))
    monkeypatch.chdir("project")
    ship = ShippedPlan.of

    def ship_and_leave_another_copy(*arguments):
        shipped = ship(*arguments)
        Path("scale.py").write_text("SCALE = 4")
        return shipped

    monkeypatch.setattr(ShippedPlan, "of", ship_and_leave_another_copy)
    options = {"repository": root.absolute(), "ray": cluster.address, "ray_workers": 1}
    report = tritonproof.validate(
        "m", reference="model/factory.py:build", data="rows.npz", **options
    )
    assert (report.verdict, Path("scale.py").read_text()) == ("pass", "SCALE = 4"), str(report)


@pytest.mark.slow
def test_bad_row_in_a_shard_is_named(cluster, exported):
    write_shards("shards", [3, 3])
    with Path("shards/part-1.jsonl").open("a") as file:
        file.write("{not json\n")
    with pytest.raises(tritonproof.InputError, match=r"part-1\.jsonl:4:2: not valid JSON"):
        tritonproof.validate("qa", data="shards", ray=cluster.address)


@pytest.mark.slow
def test_node_with_other_libraries_is_refused(cluster, tmp_path, cli):
    record = tmp_path / "site/tokenizers-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: tokenizers\nVersion: 0.1\n")
    path = os.pathsep.join(filter(None, [str(record.parent), os.environ.get("PYTHONPATH")]))
    cluster.replace_second_node(PYTHONPATH=path)
    try:
        result = cli("check", "some/model", "--ray", cluster.address)
    finally:
        cluster.replace_second_node()
    assert (result.code, "tokenizers is 0.1 there" in result.err) == (3, True), result.err


@pytest.mark.parametrize(
    ("address", "code", "advice"),
    [
        ("", 2, "at least 1 character"),
        ("ray://127.0.0.1:{}", 2, "ray job submit"),
        ("127.0.0.1:{}", 3, "No Ray cluster answers"),
    ],
)
def test_cluster_that_cannot_be_used_is_refused_at_once(cli, address, code, advice):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = cli("check", "some/model", "--ray", address.format(closed.getsockname()[1]))
    assert (result.code, advice in result.err) == (code, True)
