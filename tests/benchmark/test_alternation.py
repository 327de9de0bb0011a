import json
from itertools import groupby
from pathlib import Path

import pytest

from tests.support import deployments as deploy
from tests.support.stock import secured_triton
from tritonproof.benchmark.alternation import ROUNDS, ratio_figures
from tritonproof.reports import speed

# Both servers write to one file: whose turn it is, and how many requests were waiting together.
NOTING = """
def answer_all(self, feeds):
    time.sleep({seconds})
    with open({log!r}, "a") as file:
        print({side!r}, len(feeds), file=file)
    return [{{"y": feed[{name!r}]}} for feed in feeds]
"""


@pytest.mark.slow
def test_sides_take_turns_under_their_own_headers_and_the_slower_is_named(tmp_path, cli):
    log = tmp_path / "turns"
    for side, name, seconds in (("old", "values", 0), ("new", "x", 0.05)):
        answer = NOTING.format(side=side, name=name, seconds=seconds, log=str(log))
        inputs = deploy.entries([name], "FP32", [2])
        deploy.identity_model(tmp_path / side, answer, name="m", input=inputs)
    Path("r.json").write_text(json.dumps({"data": [{"x": [n, 1]} for n in range(4)]}))
    locked = "--grpc-restricted-protocol=inference:token="
    with (
        secured_triton(tmp_path / "old", f"{locked}old-secret") as old,
        secured_triton(tmp_path / "new", f"{locked}new-secret") as new,
    ):
        result = cli(
            *("validate", "m", "--data", "r.json", "--report-dir", "out"),
            *("--url", f"grpc://127.0.0.1:{new.grpc}"),
            *("--header", "triton-grpc-protocol-token: new-secret"),
            *("--reference", f"grpc://127.0.0.1:{old.grpc}"),
            *("--reference-header", "triton-grpc-protocol-token: old-secret"),
            *("--compare-speed", "--window", 0.2),
        )
    assert result.code == 0, result.out + result.err
    alone, together = json.loads(Path("out/report.json").read_text())["speed"]
    assert (alone["clients"], together["clients"], alone["faster"]) == (1, 4, "reference")
    assert alone["served"]["throughput"] <= 1 / 0.05
    assert alone["served"]["latency_ms"]["p50"] >= 50
    assert not any(level[side]["errors"] for level in (alone, together) for side in speed.SIDES)
    for text in (result.out, Path("out/report.html").read_text()):
        assert (f"slower: {alone['ratio']:.2f}×" in text, "secret" in text) == (True, False)

    batches = [line.split() for line in log.read_text().splitlines()]
    assert max(int(size) for _, size in batches) <= 4
    # The last level's requests come last, and each side has two rounds in a row.
    sent = together["served"]["requests"] + together["reference"]["requests"]
    sides = [side for side, size in batches for _ in range(int(size))][-sent:]
    assert [side for side, _ in groupby(sides)] == (["old", "new"] * ROUNDS)[: ROUNDS + 1]


@pytest.mark.parametrize(
    ("rates", "errors", "faster", "words"),
    [
        ([120, 150, 110], 0, "served", "faster: 1.20× (1.10 to 1.50)"),
        ([50, 90, 80], 0, "reference", "slower: 0.80× (0.50 to 0.90)"),
        ([150, 99, 140], 0, None, "no clear difference: 1.40× (0.99 to 1.50)"),
        ([101, 102, 103], 0, None, "no clear difference: 1.02× (1.01 to 1.03)"),
        ([200, 0, 200], 1, None, "not compared, since requests failed"),
    ],
)
def test_side_is_named_only_if_it_clearly_wins_every_round(rates, errors, faster, words):
    plain = {"throughput": 100, "latency_ms": {"p50": 1, "p99": 2}}
    sides = {
        "reference": plain | {"rounds": [100] * 3, "errors": 0},
        "served": plain | {"rounds": rates, "errors": errors},
    }
    level = {"clients": 1, **sides, **ratio_figures(**sides)}
    assert (level["faster"], speed.rows([level])[1][-1]) == (faster, words)


@pytest.mark.parametrize(("bound", "faster"), [("served", "served"), ("reference", None)])
def test_side_that_the_client_held_back_is_not_called_slower(bound, faster):
    plain = {"throughput": 100, "latency_ms": {"p50": 1, "p99": 2}, "errors": 0}
    sides = {"reference": plain | {"rounds": [100] * 3}, "served": plain | {"rounds": [150] * 3}}
    sides[bound]["client_bound"] = True
    level = {"clients": 1, **sides, **ratio_figures(**sides)}
    marked = [row[0] for row in speed.rows([level]) if "client is the bottleneck" in row[-1]]
    assert (level["faster"], marked) == (faster, [bound])


def test_speed_is_compared_only_with_a_deployment(root, cli):
    deploy.identity_model(root)
    Path("f.py").write_text("def build():\n    return lambda x: x\n")
    for command in (["validate", "--reference", "f.py:build"], ["bench"]):
        result = cli(*command, "identity", "--compare-speed")
        assert (result.code, "--reference URL" in result.err) == (2, True)
