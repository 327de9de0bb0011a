"""A report folder holds one run's files, whole, beside whatever the user keeps there."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from tritonproof import EnvironmentProblem
from tritonproof.core.results import CheckResult
from tritonproof.reports.building import Draft
from tritonproof.spec import Spec
from tritonproof.workflows.reporting import deliver

REPORTS = {"report.json", "report.html", "junit.xml"}
PASSED = Draft("m", [CheckResult("data", "pass", "all is well", compared=1, examples=1)])
FAILED = Draft("m", [CheckResult("data", "fail", "wrong", compared=1)])


def names(folder="out"):
    return {path.name for path in Path(folder).iterdir()}


def into(folder):
    return Spec(report_dir=Path(folder).absolute())


@contextmanager
def files_limited_to(size):
    """The kernel then fails a longer write half way, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_pass_removes_an_earlier_failures_evidence_unless_it_is_in_use(workshop, cli):
    wrong = ("--reference", workshop.model(seed=1))
    assert cli("check", workshop.model(), "--name", "m", *wrong, "--report-dir", "out").code == 1
    evidence = {"case-1.npz", "rejected-repository"}
    Path("out/metrics.json").write_text("mine")
    assert names() == {*REPORTS, *evidence, "metrics.json"}

    assert cli("validate", "mistyped", "--report-dir", "out").code == 2
    on_rejected = ("--repository", "out/rejected-repository", "--reference", workshop.model())
    assert cli("validate", "m", *on_rejected, "--report-dir", "out").code == 0
    assert evidence <= names()

    deliver(PASSED, into("out"))
    assert names() == {*REPORTS, "metrics.json"}


def test_earlier_texts_and_rejected_candidates_are_removed():
    deliver(FAILED, into("out/rejected-1"))
    deliver(FAILED, into("out/rejected-2"))
    Path("out/rejected-2/notes.txt").write_text("mine")
    with_text = PASSED.adding(CheckResult("text", "pass", "", 1, files={"served.txt": "Hello"}))
    deliver(with_text, into("out"))
    assert Path("out/served.txt").read_text() == "Hello"
    deliver(PASSED, into("out"))
    assert (names(), names("out/rejected-2")) == ({*REPORTS, "rejected-2"}, {"notes.txt"})


@pytest.mark.parametrize("room", [0, 2000])
def test_pass_whose_reports_do_not_fit_is_an_error_and_leaves_no_part(room):
    with pytest.raises(EnvironmentProblem, match="PASS  m"), files_limited_to(room):
        deliver(PASSED, into("out"))
    assert names() == set()


def test_failure_whose_reports_do_not_fit_is_still_a_failure():
    with files_limited_to(0):
        report = deliver(FAILED, into("out")).report
    assert (report.exit_code, report.report_dir, names()) == (1, None, set())


def test_spec_that_does_not_fit_leaves_no_part(workshop, cli):
    model = workshop.model()
    Path("out").mkdir()
    with files_limited_to(100):
        result = cli("init", model, "--output", "out/spec.yaml")
    assert ("Cannot write" in result.err, names()) == (True, set())
