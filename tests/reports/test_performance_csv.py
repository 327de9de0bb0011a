"""The columns follow ReportWriter::GenerateReport, in perf_analyzer's report_writer.cc."""

import csv

from tritonproof.reports.performance import render_csv

AFTER_THE_FIRST = [
    "Inferences/Second",
    "Client Send",
    "Network+Server Send/Recv",
    "Server Queue",
    "Server Compute Input",
    "Server Compute Infer",
    "Server Compute Output",
    "Client Recv",
]
TIMES = ("queue", "compute", "compute_input", "compute_infer", "compute_output")
CLOSED = {f"{name}_ms": 1.0 for name in TIMES} | {
    "clients": 4,
    "rate": None,
    "request_type": "sync",
    "batch_size": 2,
    "throughput": 20.0,
    "latency_ms": dict.fromkeys(("p50", "p90", "p95", "p99", "mean"), 3.0),
    "errors": 0,
    "stable": True,
    "client_bound": False,
}
OPEN = CLOSED | {"clients": None, "rate": 20.0, "request_type": "poisson"}


def test_first_column_is_the_one_that_set_the_load():
    closed, open_loop = (list(csv.reader(render_csv([r]).splitlines())) for r in (CLOSED, OPEN))
    assert (closed[0][:9], closed[1][0]) == (["Concurrency", *AFTER_THE_FIRST], "4")
    assert (open_loop[0][:9], open_loop[1][0]) == (["Request Rate", *AFTER_THE_FIRST], "10.0")
    assert sorted(open_loop[0]) == sorted(closed[0])


def test_both_kinds_of_load_share_one_table():
    rows = list(csv.DictReader(render_csv([CLOSED, OPEN]).splitlines()))
    assert next(iter(rows[0])) == "Concurrency"
    assert [(r["Concurrency"], r["Request Rate"]) for r in rows] == [("4", ""), ("", "10.0")]
