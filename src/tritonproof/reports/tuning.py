"""Format the candidates of a search as rows of text, and its best as a spec's lines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from tritonproof.reports.performance import CLIENT_BOUND_REMARK, aligned, figure
from tritonproof.reports.speed import FASTER_WORDS

HEADINGS = ["candidate", "in flight", "samples/s", "p99", "verdict", ""]
LEGEND = "Times are in ms. Only the winners were validated, and only finalists have a gain."


def describe_changes(precision: str | None, changes: Mapping[str, Mapping[str, Any]]) -> str:
    """Say in a few words how a candidate differs from the served config, step by step."""
    steps = []
    for key, own in changes.items():
        words = ", ".join(_words(own))
        steps.append(f"{key}: {words}" if key else words)
    described = "; ".join(steps) or "today's config"
    return f"{precision}, {described}" if precision else described


def _words(change: Mapping[str, Any]) -> Iterator[str]:
    if "dynamic_batching" in change:
        batching = change["dynamic_batching"]
        delay = (batching or {}).get("max_queue_delay_microseconds")
        if delay is not None:
            yield f"delay {delay / 1000:g} ms"
        else:
            yield "no merging" if batching is None else "merging"
    if "max_batch_size" in change:
        yield f"limit {change['max_batch_size']}"
    if "instance_group" in change:
        yield f"instances {change['instance_group'][0]['count']}"
    for value in change.get("parameters", {}).values():
        yield f"threads {value['string_value']}"


def rows(report: Mapping[str, Any]) -> list[list[str]]:
    """Return the cells of the table, with the fastest candidate first."""
    return [
        [
            each["label"],
            str(each["clients"]),
            figure(each["throughput"]),
            figure(each["latency_ms"].get("p99")),
            "" if each["verdict"] == "unchecked" else each["verdict"],
            _remarks(each, is_best=each == report["best"]),
        ]
        for each in report["candidates"]
    ]


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield the table, why any winner was rejected, and what to paste into the spec."""
    if report.get("candidates"):
        yield from (*aligned([HEADINGS, *rows(report)]), LEGEND, *rejections(report["candidates"]))
    if text := to_paste(report):
        yield from ("For the spec:", *(f"  {line}" for line in text.splitlines()))


def rejections(candidates: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a line for each candidate that was validated and did not pass."""
    for each in candidates:
        if each["verdict"] in ("fail", "inconclusive"):
            found = each["diagnosis"] or {}
            why = " ".join(filter(None, [found.get("trigger"), found.get("reason")]))
            yield f"Rejected ({each['label']}): {each['summary']}. {why}".rstrip()
            if found.get("replay"):
                yield f"Replay: {found['replay']}"


def to_paste(report: Mapping[str, Any]) -> str:
    """Return the best candidate as YAML, or nothing if it is what is being served."""
    best = report.get("best")
    if not best or best["today"]:
        return ""
    keys = {key: best[key] for key in ("precision", "triton_config") if best[key]}
    return str(yaml.safe_dump(keys, sort_keys=False, default_flow_style=None))


def _remarks(candidate: Mapping[str, Any], is_best: bool) -> str:
    remarks = ["best"] if is_best else []
    if gain := candidate["gain"]:
        remarks.append(f"{FASTER_WORDS[gain['faster']]}: {gain['ratio']:.2f}× today's")
    if not remarks and candidate["problem"]:
        remarks.append(candidate["problem"])
    if candidate.get("client_bound"):
        remarks.append(CLIENT_BOUND_REMARK)
    return ", ".join(remarks)
