import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tritonproof import CheckResult, Report
from tritonproof.reports import folder
from tritonproof.reports.wording import brief

NASTY = '<script>alert("x")</script> & \x1b[31m\x00 {{ 7 * 7 }}'


def test_users_text_stays_text_and_json_stays_json():
    report = Report(
        NASTY, "fail", NASTY, examples=1, checks=[CheckResult("data", "fail", NASTY).to_dict()]
    )
    report.differences = [{"id": NASTY, "input": NASTY, "reference": NASTY, "served": None}]
    report.observations = [
        {"check": "data", "rows": 1, "length": 3, "ratio": float("inf"), "passed": False}
    ]
    folder.write(report, Path("out").absolute())

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page := Path("out/report.html").read_text())
    assert not {"script", "link", "img", "src", "href"} & set(tags)
    assert ("circle" in tags, "{{ 7 * 7 }}" in page) == (True, True)
    failure = ElementTree.parse("out/junit.xml").find(".//failure")
    assert failure.get("message").startswith('<script>alert("x")</script> & ')
    assert json.loads(Path("out/report.json").read_text())["observations"][0]["ratio"] is None
    assert "\x1b" not in str(report)


@pytest.mark.parametrize(
    ("verdict", "tag"), [("inconclusive", "failure"), ("error", "error"), ("fail", "failure")]
)
def test_only_a_pass_is_green_in_junit(verdict, tag):
    checks = [{"name": "quality", "status": verdict, "detail": "why"}] * (verdict == "inconclusive")
    folder.write(Report("qa", verdict, "why", checks=checks), Path("out").absolute())
    assert ElementTree.parse("out/junit.xml").find(f".//{tag}") is not None
    with pytest.raises(AssertionError, match="why"):
        Report("qa", verdict, "why").assert_passed()


def test_numbers_have_two_digits():
    assert [brief(n) for n in (0, 4e-4, 3.14e-5, 0.0151, 2.84, 9.99, 1234.5)] == [
        *("0", "4e-4", "3.1e-5", "0.015", "2.8", "10", "1,234")
    ]
