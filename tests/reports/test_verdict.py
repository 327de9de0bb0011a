from dataclasses import FrozenInstanceError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritonproof import CheckResult
from tritonproof.core.results import Diagnosis, decide
from tritonproof.reports.building import Draft

RESULTS = st.lists(
    st.builds(
        CheckResult,
        st.just("check"),
        st.sampled_from(["pass", "fail", "inconclusive", "skipped"]),
        st.just("seen"),
        st.integers(0, 2),
        st.integers(0, 1),
    ),
    max_size=5,
)


@given(RESULTS)
def test_a_pass_needs_compared_examples_and_no_doubt_in_any_order(results):
    verdict = decide(results)
    assert verdict == decide(results[::-1]) == Draft("m", results).build().verdict
    assert (verdict == "fail") == any(each.status == "fail" for each in results)
    if verdict == "pass":
        assert any(each.status == "pass" and each.compared and each.examples for each in results)
        assert all(each.status in ("pass", "skipped") for each in results)


def test_only_answers_to_examples_earn_a_pass():
    loaded = CheckResult("load", "pass", "ready", compared=1)
    assert decide([]) == decide([loaded]) == "inconclusive"
    assert decide([loaded], measuring_only=True) == "unchecked"
    assert decide([loaded, CheckResult("data", "pass", "", compared=0, examples=3)]) != "pass"
    assert decide([loaded, CheckResult("data", "pass", "", compared=1, examples=3)]) == "pass"


def test_result_is_frozen_and_its_status_is_a_known_one():
    with pytest.raises(FrozenInstanceError):
        CheckResult("data", "fail", "").status = "pass"
    with pytest.raises(ValueError, match="'failed' is not one of"):
        CheckResult("data", "failed", "")


def test_later_diagnosis_leads_and_a_passing_checks_is_ignored():
    def result(name, status):
        return CheckResult(name, status, f"{name} detail", 1, diagnosis=Diagnosis(name, "why"))

    report = Draft("m", [result("a", "fail"), result("b", "fail"), result("c", "pass")]).build()
    assert (report.summary, report.diagnosis["stage"]) == ("b detail", "b")
    assert [each["summary"] for each in report.findings[1:]] == ["a detail"]
