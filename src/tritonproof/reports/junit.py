"""Render a report as JUnit XML, with a test case for each check and each replica."""

from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tritonproof.reports import terminal
from tritonproof.reports.wording import details_of, printable

# Inconclusive is a failure here, since JUnit has no other way to keep a build from going green.
_TAGS = {"fail": "failure", "inconclusive": "failure", "error": "error", "skipped": "skipped"}


def render(report: Mapping[str, Any]) -> str:
    """Return the XML for a report, given as the contents of report.json."""
    checks = list(report["checks"])
    if len(report["replicas"]) > 1:
        checks += [
            {"name": f"replica {each['url']}", "status": each["verdict"], "detail": each["summary"]}
            for each in report["replicas"]
        ]
    if report["verdict"] in _TAGS and all(c["status"] != report["verdict"] for c in checks):
        checks.append({"name": "run", "status": report["verdict"], "detail": report["summary"]})
    return _xml(report["name"], checks, terminal.render(report))


def render_models(report: Mapping[str, Any]) -> str:
    """Return the XML for the report of a repository, with one test case for each model."""
    cases = [
        {
            "name": model["name"],
            "status": model["verdict"]
            if model["exit_code"] or model["verdict"] == "pass"
            else "skipped",
            "detail": " ".join(details_of(model)),
            "seconds": model["seconds"] or 0,
        }
        for model in report["models"]
    ]
    return _xml(report["name"], cases, None)


def _xml(title: str, checks: Sequence[Mapping[str, Any]], text: str | None) -> str:
    """`text` is what each failure holds."""
    tags = [_TAGS.get(check["status"]) for check in checks]
    root = Element("testsuites")
    name = printable(title)
    suite = SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(checks)),
        failures=str(tags.count("failure")),
        errors=str(tags.count("error")),
        skipped=str(tags.count("skipped")),
    )
    for check, tag in zip(checks, tags, strict=True):
        seconds = f"{check.get('seconds', 0):.3f}"
        case = SubElement(
            suite, "testcase", classname=name, name=printable(check["name"]), time=seconds
        )
        if tag:
            outcome = SubElement(case, tag, message=printable(check["detail"]))
            outcome.text = None if tag == "skipped" else text
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
