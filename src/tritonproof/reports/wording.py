"""Word numbers and sentences so that they read the same in every form of a report."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

GATE_WORDS = {"pass": "Met", "fail": "Missed", "inconclusive": "Unsettled"}

_SHOWN_CHANGES = 6
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_METRIC_LABELS = {
    "exact_match": "EM",
    "f1": "F1",
    "wer": "WER",
    "map": "mAP",
    "map50": "mAP50",
    "map75": "mAP75",
    "roc_auc": "ROC AUC",
    "r2": "R²",
    "mae": "MAE",
    "rmse": "RMSE",
    "mean_iou": "mean IoU",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
}


def brief(number: float | None) -> str:
    """Format a number to about two digits, such as 2.8, 0.015 or 4e-4."""
    if number is None:
        return "n/a"
    if number == 0 or 0.01 <= abs(number) < 10:
        return f"{number:.2g}"
    if abs(number) >= 10:
        return f"{number:,.0f}"
    return re.sub(r"(\.0)?e-0?", "e-", f"{number:.1e}")


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, in the plural where needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Replace the characters with which a user's text could drive a terminal or break XML."""
    return _CONTROLS.sub("\ufffd", text)


def metric_label(name: str) -> str:
    """Return the name under which a metric is shown to people."""
    return _METRIC_LABELS.get(name, name.replace("_", " "))


def title(report: Mapping[str, Any]) -> str:
    """Return the model's name, with its version if that is known."""
    return report["name"] + (f" v{report['version']}" if report["version"] else "")


def headroom(tolerance: Mapping[str, Any]) -> str:
    """Say how far an output's error stayed inside its tolerance, or how far it went past it."""
    error = tolerance["error"]
    allowed = tolerance["allowed"]
    if not error or allowed is None:
        return ""
    if error <= allowed:
        return f"margin {brief(allowed / error)}x"
    excess = brief(error / allowed) if allowed else "1"
    return "over the tolerance" if excess == "1" else f"{excess}x the tolerance"


def replica_lines(replicas: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a line for each server, if there are several."""
    if len(replicas) < 2:
        return
    for replica in replicas:
        version = f" v{replica['version']}" if replica["version"] else ""
        yield f"Replica {replica['url']}{version}: {replica['verdict']} · {replica['summary']}"
    for replica in replicas:
        if replica.get("odd_one_out"):
            yield f"Odd one out: {replica['url']}. {replica['odd_one_out']}"


def change_lines(changes: Mapping[str, Sequence[Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a line for each part in which a deployment differs from the one before it."""
    for part, rows in changes.items():
        shown = [
            f"{row['key']} {row['reference'] or 'unset'} -> {row['served'] or 'unset'}"
            for row in rows[:_SHOWN_CHANGES]
        ]
        if len(rows) > len(shown):
            shown.append(f"{len(rows) - len(shown)} more")
        if rows:
            yield f"Changed in the {part}: {'; '.join(shown)}"


def findings_of(report: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return a report's findings. One that 0.1.0 wrote has only its diagnosis."""
    return report.get("findings") or ([report["diagnosis"]] if report["diagnosis"] else [])


def diagnosis_lines(diagnosis: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that explain a failure, from its trigger to the command that replays it."""
    if diagnosis.get("trigger"):
        yield diagnosis["trigger"]
    if diagnosis.get("input"):
        yield f"Smallest failing input: {diagnosis['input']}"
    yield f"Stage: {diagnosis['stage']}. {diagnosis['reason']}"
    yield from diagnosis.get("hints", [])
    if diagnosis.get("pipeline_stage"):
        yield f"First wrong stage: {diagnosis['pipeline_stage']} ({diagnosis['stage_model']})"
    elif diagnosis.get("step"):
        yield f"First wrong step: {diagnosis['step']}"
    if diagnosis.get("module"):
        yield f"First wrong module: {diagnosis['module']}"
    if diagnosis.get("replay"):
        yield f"Replay: {diagnosis['replay']}"


def server_line(server: Mapping[str, Any]) -> str:
    """Return the line that says which server answered, with its backends and device."""
    if "triton" not in server:
        return f"Served by {server['software']} at {server['url']}"
    where = server["url"] if server["launcher"] == "remote" else server["launcher"]
    parts = [f"Triton {server['triton']} ({where})", *server["backends"]]
    return f"Served by {', '.join(parts)}, on {server['device']}"


def details_of(model: Mapping[str, Any]) -> list[str]:
    """Return the first finding of an entry of a report's `models`, and what has changed."""
    lines = [model["summary"]]
    if change := model["change"]:
        lines.append("It is new." if change == "new" else f"Changed: {change}")
    return lines + [f"May break clients: {each}" for each in model["breaking"]]


def seconds_of(model: Mapping[str, Any]) -> str:
    """Return how long that model took, if it was run."""
    return "" if model["seconds"] is None else f"{model['seconds']:g} s"
