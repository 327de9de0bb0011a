"""Every pair of features meets in some run, which must pass a right model and fail a wrong one."""

import itertools
import json
import random
from pathlib import Path

import pytest

import tritonproof
from tests.support.modules import statuses
from tritonproof.files import cache_folder

CACHE = str(cache_folder("runtimes").parent)
FEATURES = {
    "precision": ("fp32", "fp16", "int8"),
    "interface": ("tensors", "raw"),
    "stages": ("whole", "staged"),
    "golden": ("plain", "golden"),
    "front": ("validate", "tune", "pytest"),
}
# A tiny int8 model cannot keep much of its quality on a few examples.
LENIENT = {"margin": 0.5, "data": "generated", "limit": 48, "limits": {"max_length": 32}}
TESTS = """
import json, pathlib

def test_right(served_model):
    report = served_model.validate()
    report.assert_passed()
    pathlib.Path("seen.json").write_text(json.dumps(report.to_dict()))
"""


def covering_runs(seed):
    """Choose runs greedily, until each two values of two features have met."""
    runs = list(itertools.product(*FEATURES.values()))
    random.Random(seed).shuffle(runs)
    unmet = {pair for run in runs for pair in itertools.combinations(run, 2)}
    while unmet:
        best = max(runs, key=lambda run: len(unmet.intersection(itertools.combinations(run, 2))))
        unmet -= set(itertools.combinations(best, 2))
        yield best


def through_pytest(pytester, monkeypatch, root, options):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    spec = pytester.makefile(".yaml", m=json.dumps({"name": "m", **options}))
    pytester.makepyfile(TESTS)
    flags = ("--triton-spec", spec, "--triton-repository", root)
    pytester.runpytest_inprocess(*flags).assert_outcomes(passed=1)
    seen = json.loads(Path("seen.json").read_text())
    return seen["verdict"], seen["precision"], {c["name"]: c["status"] for c in seen["checks"]}


@pytest.mark.slow
@pytest.mark.parametrize(tuple(FEATURES), list(covering_runs(seed=0)))
def test_features_work_together(
    workshop, root, tmp_path, pytester, monkeypatch, precision, interface, stages, golden, front
):
    # pytester moves the home folder, and with it the runtime.
    monkeypatch.setenv("TRITONPROOF_CACHE", CACHE)
    options = LENIENT.copy()
    if golden == "golden":
        options["golden"] = str(tmp_path / "golden-{precision}.json")
    built = {"precision": precision, "interface": interface}
    if stages == "staged":
        built["stages"] = "1,0"
    place = {"repository": root, **options}

    model = workshop.tiny("sentiment")
    report = tritonproof.check(model, name="m", update_golden=golden == "golden", **built, **place)
    assert (report.verdict, report.published) == ("pass", True), str(report)
    recorded = [path.name for path in tmp_path.glob("golden-*")]
    assert recorded == ([f"golden-{precision}.json"] if golden == "golden" else [])

    if front == "pytest":
        seen = through_pytest(pytester, monkeypatch, root, options)
    else:
        quick = {"latency_bound": 2000, "budget": 0.01, "benchmark": {"clients": 1, "window": 0.05}}
        report = getattr(tritonproof, front)("m", **place, **(quick if front == "tune" else {}))
        seen = (report.verdict, report.precision, statuses(report))
    assert seen[:2] == ("pass", precision)
    assert seen[2].get("golden") == ("pass" if golden == "golden" else None)

    other = workshop.tiny("sentiment", seed=1)
    assert tritonproof.validate("m", reference=other, **place).verdict == "fail"
