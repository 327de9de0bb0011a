"""Render a report as one HTML page, with no script and no outside resource."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tritonproof.reports import performance, plots, speed, tuning, wording
from tritonproof.reports.plots import Plot, Point, scatter
from tritonproof.reports.wording import brief

# An exact match has no place on a logarithmic axis, so it is drawn here.
_SMALLEST_SHARE = 1e-3
_SHARE = "error ÷ allowed"


@cache
def template(name: str) -> Template:
    """Return one of our pages, which escapes all that it is given."""
    environment = Environment(
        loader=PackageLoader("tritonproof.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "brief": brief,
        "metric": wording.metric_label,
        "headroom": wording.headroom,
    }
    return environment.get_template(name)


def render(report: Mapping[str, Any]) -> str:
    """Return the page for a report, given as the contents of report.json."""
    page = template("report.html.j2").render(
        report=report,
        title=wording.title(report),
        findings=wording.findings_of(report),
        lines_of=wording.diagnosis_lines,
        plots=list(_plots(report)),
        frame=plots,
        performance=performance,
        speed=speed,
        tuning=tuning,
    )
    return wording.printable(page)


def _plots(report: Mapping[str, Any]) -> Iterator[Plot]:
    if measured := [result for result in report["benchmark"] if result["requests"]]:
        points = [
            Point(
                r["throughput"], r["latency_ms"][name], f"{name}, {performance.load_label(r)}", name
            )
            for r in measured
            for name in ("p50", "p99")
        ]
        labels = ("samples a second", "latency in ms (p50 blue, p99 orange)")
        yield scatter("Latency against throughput", labels, points, None)
    if timed := [each for each in report.get("candidates", []) if each["throughput"]]:
        points = [
            Point(each["throughput"], each["latency_ms"]["p99"], each["label"], each["verdict"])
            for each in timed
        ]
        labels = ("samples a second", "p99 in ms (passed green, rejected red)")
        yield scatter("Each candidate's latency against its throughput", labels, points, None)
    seen = report["observations"]
    if not seen:
        return
    # A request that gave no numbers is drawn above the worst that did.
    top = max([10, *(entry["ratio"] or 0 for entry in seen)])
    for key, label in (("length", "length"), ("rows", "batch size")):
        points = [
            Point(
                entry[key],
                top if entry["ratio"] is None else max(entry["ratio"], _SMALLEST_SHARE),
                f"{entry['check']}: {entry['rows']} × {entry['length']}",
                "pass" if entry["passed"] else "fail",
            )
            for entry in seen
        ]
        yield scatter(f"Error against {label}", (label, _SHARE), points, 2, limit=1)
    if layers := (report["diagnosis"] or {}).get("layers"):
        top = max([10, *(layer["ratio"] or 0 for layer in layers)])
        points = [
            Point(
                number,
                top if layer["ratio"] is None else max(layer["ratio"], _SMALLEST_SHARE),
                layer["module"],
                "pass" if layer["passed"] else "fail",
            )
            for number, layer in enumerate(layers, 1)
        ]
        yield scatter("Error by layer", ("module, in running order", _SHARE), points, None, limit=1)
