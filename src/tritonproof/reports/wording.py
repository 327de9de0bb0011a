"""Numbers and sentences that read the same in every report."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_METRIC_LABELS = {
    "exact_match": "EM",
    "f1": "F1",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
}


def brief(number: float | None) -> str:
    """Two digits: 2.8, 0.015, 4e-4."""
    if number is None:
        return "n/a"
    if number == 0 or 0.01 <= abs(number) < 10:
        return f"{number:.2g}"
    if abs(number) >= 10:
        return f"{number:,.0f}"
    return re.sub(r"(\.0)?e-0?", "e-", f"{number:.1e}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Users' text must not drive a terminal, nor break an XML file."""
    return _CONTROLS.sub("\ufffd", text)


def metric_label(name: str) -> str:
    return _METRIC_LABELS.get(name, name.replace("_", " "))


def title(report: Mapping[str, Any]) -> str:
    return report["name"] + (f" v{report['version']}" if report["version"] else "")


def diagnosis_lines(diagnosis: Mapping[str, Any]) -> Iterator[str]:
    if diagnosis.get("trigger"):
        yield diagnosis["trigger"]
    yield f"Stage: {diagnosis['stage']}. {diagnosis['reason']}"
    yield from diagnosis.get("hints", [])
    if diagnosis.get("pipeline_stage"):
        yield f"First wrong stage: {diagnosis['pipeline_stage']} ({diagnosis['stage_model']})"
    if diagnosis.get("module"):
        yield f"First wrong module: {diagnosis['module']}"
    if diagnosis.get("replay"):
        yield f"Replay: {diagnosis['replay']}"


def server_line(server: Mapping[str, Any]) -> str:
    if server.get("protocol") == "openai":
        return f"Served by the OpenAI-compatible server at {server['url']}"
    where = server["url"] if server["launcher"] == "remote" else server["launcher"]
    parts = [f"Triton {server['triton']} ({where})", *server["backends"]]
    return f"Served by {', '.join(parts)}, on {server['device']}"
