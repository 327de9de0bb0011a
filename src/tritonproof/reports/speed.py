"""Format the speed of a deployment and of its reference server as rows of text."""

from collections.abc import Mapping
from typing import Any

from tritonproof.reports.performance import CLIENT_BOUND_REMARK, Results, aligned, figure

SIDES = ("reference", "served")
FASTER_WORDS = {"served": "faster", "reference": "slower", None: "no clear difference"}
HEADINGS = ["speed", "in flight", "samples/s", "p50", "p99", "errors", ""]
LEGEND = "Times are in ms. The sides took turns, and the brackets hold the range of the rounds."


def rows(levels: Results) -> list[list[str]]:
    """Return the cells of the table, with a row for each side at each load."""
    return [
        [
            side,
            str(level["clients"]),
            figure(level[side]["throughput"]),
            *(figure(level[side]["latency_ms"][name]) for name in ("p50", "p99")),
            str(level[side]["errors"]),
            _remarks(level, side),
        ]
        for level in levels
        for side in SIDES
    ]


def table(levels: Results) -> list[str]:
    """Return the table as aligned lines of text, followed by its legend. No levels give none."""
    return [*aligned([HEADINGS, *rows(levels)]), LEGEND] if levels else []


def _remarks(level: Mapping[str, Any], side: str) -> str:
    remarks = [_comparison(level)] if side == "served" else []
    if level[side].get("client_bound"):
        remarks.append(CLIENT_BOUND_REMARK)
    return ", ".join(remarks)


def _comparison(level: Mapping[str, Any]) -> str:
    if level["ratio"] is None:
        return "not compared, since requests failed"
    low, high = level["ratio_range"]
    return f"{FASTER_WORDS[level['faster']]}: {level['ratio']:.2f}× ({low:.2f} to {high:.2f})"
