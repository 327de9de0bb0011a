"""The check and the reference in docs/reference/extending.md, installed as a package."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tritonproof
from tritonproof import EnvironmentProblem, InputError
from tritonproof.serving import launchers
from tritonproof.serving.managed import ManagedServer

PAGE = (Path(__file__).parents[2] / "docs/reference/extending.md").read_text()
CHECK, REFERENCE = re.findall(r"```python\n(.*?)```", PAGE, re.S)
MORE = """
class Idle(tritonproof.Check):
    def run(self, context):
        return tritonproof.CheckResult(self.name, "pass", "all is well")

class ForText(Idle):
    needs = ("generation",)

class Again(tritonproof.Check):
    def run(self, context):
        return context.compare(self.name, "once more", context.requests_for(context.examples))
"""


@pytest.fixture
def install(tmp_path, monkeypatch, deploy, in_process):
    deploy("sentiment")
    (tmp_path / "release_checks.py").write_text(CHECK + REFERENCE + MORE)
    (info := tmp_path / "release_checks-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: release_checks\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "release_checks", raising=False)

    def install(group, **classes):
        lines = (f"{n.replace('_', '-')} = release_checks:{c}" for n, c in classes.items())
        (info / "entry_points.txt").write_text("\n".join([f"[tritonproof.{group}]", *lines]))

    return install


def entries(report):
    return {check["name"]: check for check in report.checks}


def test_outside_check_runs_fails_and_shows_in_every_report(install):
    assert len(CHECK.splitlines()) <= 30
    install("checks", known_answer="KnownAnswer")
    report = tritonproof.validate("m", report_dir="out")
    assert (report.verdict, entries(report)["data"]["status"]) == ("fail", "pass")
    assert report.summary.startswith("positive scores")
    saved = json.loads(Path("out/report.json").read_text())["checks"]
    assert [check["name"] for check in saved if check["status"] == "fail"] == ["known-answer"]
    assert "known-answer" in Path("out/report.html").read_text()
    junit = ElementTree.parse("out/junit.xml")
    assert junit.find(".//testcase[@name='known-answer']/failure") is not None


def test_check_that_compared_nothing_cannot_pass_and_unmet_needs_skip(install):
    install("checks", idle="Idle", for_text="ForText", again="Again")
    report = tritonproof.validate("m")
    found = entries(report)
    assert (report.exit_code, report.summary) == (4, "nothing was compared (all is well)")
    assert found["for-text"]["status"] == "skipped"
    assert found["for-text"]["detail"] == "the model does not generate text"
    assert (found["again"]["status"], found["again"]["compared"] > 0) == ("pass", True)


def test_outside_check_cannot_take_one_of_our_names(install):
    install("checks", data="Idle")
    with pytest.raises(EnvironmentProblem, match="takes the name of our 'data'"):
        tritonproof.validate("m")


def test_outside_reference_is_used_by_a_whole_validation(install, workshop):
    assert len(REFERENCE.splitlines()) <= 30
    install("references", averaged="Averaged")
    report = tritonproof.validate("m", reference_runtime="averaged")
    assert (report.verdict, report.reference["runtime"]) == ("pass", "averaged"), str(report)
    assert "floor" in report.tolerances["logits"]["reason"]
    other = workshop.tiny("sentiment", seed=1)
    report = tritonproof.validate("m", reference_runtime="averaged", reference=other)
    assert (report.verdict, report.diagnosis["stage"]) == ("fail", "export")
    assert tritonproof.replay("tritonproof-reports/m/case-1.npz").verdict == "fail"
    with pytest.raises(InputError, match="Did you mean 'averaged'"):
        tritonproof.validate("m", reference_runtime="average")


@pytest.mark.slow
def test_bench_keeps_a_reference_whose_name_holds_poptorch(install, monkeypatch):
    # Load needs a real server.
    monkeypatch.setattr(launchers, "ManagedServer", ManagedServer)
    install("references", not_poptorch="Averaged")
    load = {"clients": 1, "request_types": "sync", "window": 0.05}
    report = tritonproof.bench("m", reference_runtime="not-poptorch", benchmark=load)
    assert (report.verdict, report.reference["runtime"]) == ("pass", "not-poptorch"), str(report)
