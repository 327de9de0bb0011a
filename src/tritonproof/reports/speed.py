"""Format the speed of a deployment and of its reference server as rows of text."""

from collections.abc import Mapping
from typing import Any

from tritonproof.reports.performance import Results, aligned, figure

SIDES = ("reference", "served")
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
            _comparison(level) if side == "served" else "",
        ]
        for level in levels
        for side in SIDES
    ]


def table(levels: Results) -> list[str]:
    """Return the table as aligned lines of text, followed by its legend. No levels give none."""
    return [*aligned([HEADINGS, *rows(levels)]), LEGEND] if levels else []


def _comparison(level: Mapping[str, Any]) -> str:
    if level["ratio"] is None:
        return "not compared, since requests failed"
    words = {"served": "faster", "reference": "slower", None: "no clear difference"}
    low, high = level["ratio_range"]
    return f"{words[level['faster']]}: {level['ratio']:.2f}× ({low:.2f} to {high:.2f})"
