"""The few lines that a person reads first."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten
from typing import Any

from tritonproof.reports import performance, speed, tuning, wording
from tritonproof.reports.wording import brief

_INDENT = " " * 6
_LONGEST_FINDING = 240


def render(report: Mapping[str, Any]) -> str:
    """Return the verdict's line, and below it the diagnosis, figures and notes."""
    head = f"{report['verdict'].upper()}  {wording.title(report)} · {report['summary']}"
    return wording.printable("\n".join([head, *_body(report)]).replace("\n", f"\n{_INDENT}"))


def _body(report: Mapping[str, Any]) -> Iterator[str]:
    yield from _model_lines(report.get("models", ()))
    yield from _finding_lines(report)
    yield from wording.replica_lines(report["replicas"])
    yield from wording.change_lines(report.get("changes", {}))
    for side, scores in (report["metrics"] | {"between": report["agreement"]}).items():
        if scores:
            figures = (
                f"{wording.metric_label(name)} {v:.{3 if name.startswith('pass@') else 2}f}"
                for name, v in scores.items()
            )
            yield f"{side.capitalize():<10} {'  '.join(figures)}"
    if report["quality"] and report["quality"]["detail"] != report["summary"]:
        yield report["quality"]["detail"]
    if report["generation"]:
        yield f"Both sides: {', '.join(f'{k} {v!r}' for k, v in report['generation'].items())}"
    yield from _benchmark_lines(report)
    yield from tuning.lines(report)
    yield from _tolerance_lines(report["tolerances"])
    yield from _scope_lines(report)
    if report["server"].get("launcher"):
        yield wording.server_line(report["server"])
    yield from (f"Note: {note}" for note in report["notes"])
    if report["published"] is not None:
        yield (
            f"Published as version {report['version']}" if report["published"] else "Not published"
        )
    yield from [report["serving"]["detail"]] if report.get("serving") else []
    if report["report_dir"]:
        yield f"Reports: {report['report_dir']}"


def _model_lines(models: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    changed = [model for model in models if model["verdict"] != "unchanged"]
    width = max((len(model["name"]) for model in changed), default=0)
    for model in changed:
        start = f"{model['name']:<{width}}  {model['verdict']:<12}  {wording.seconds_of(model):>7}"
        for line in wording.details_of(model):
            yield f"{start}  {shorten(line, _LONGEST_FINDING, placeholder='…')}"
            start = " " * len(start)
    if names := [model["name"] for model in models if model["verdict"] == "unchanged"]:
        yield shorten(
            f"Unchanged, and not run: {', '.join(names)}", 2 * _LONGEST_FINDING, placeholder="…"
        )


def _finding_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for number, finding in enumerate(wording.findings_of(report)):
        if number:
            yield f"Also: {finding['summary']}"
        lines = list(wording.diagnosis_lines(finding))
        if finding.get("traceback"):
            lines += ["The server's traceback:", *finding["traceback"].splitlines()]
        yield from (f"  {line}" if number else line for line in lines)


def _scope_lines(report: Mapping[str, Any]) -> Iterator[str]:
    if report["limits"]:
        limits = (
            f"{key} {(', '.join(value) or 'none') if isinstance(value, list) else value}"
            for key, value in report["limits"].items()
        )
        yield f"Probed only within the declared limits: {'; '.join(limits)}"
    if report.get("ignored"):
        yield f"Ignored: {', '.join(report['ignored'])}"
    if report["verdict"] == "pass" and report["coverage"]:
        yield f"Not tested: {'; '.join(report['coverage']['untested'])}"


def _benchmark_lines(report: Mapping[str, Any]) -> Iterator[str]:
    if report["benchmark"]:
        yield from performance.table(report["benchmark"])
    yield from speed.table(report.get("speed", []))
    for check in report["checks"]:
        if check.get("gate") and check["detail"] != report["summary"]:
            yield f"{wording.GATE_WORDS[check['status']]}: {check['detail']}"


def _tolerance_lines(tolerances: Mapping[str, Any]) -> Iterator[str]:
    for output, tolerance in tolerances.items():
        if tolerance["error"] is not None:
            left = f", {room}" if (room := wording.headroom(tolerance)) else ""
            yield (
                f"{output}: error {brief(tolerance['error'])}, "
                f"allowed {brief(tolerance['allowed'])} ({tolerance['reason']}){left}"
            )
