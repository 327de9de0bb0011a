"""Format benchmark results as rows of text, and as perf_analyzer's CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

Results = Sequence[Mapping[str, Any]]

_PERCENTILES = ("p50", "p90", "p95", "p99")
LEGEND = "Times are in ms. 'merged' is the mean batch size that the model ran."
CLIENT_BOUND_REMARK = "client is the bottleneck"
CLIENT_BOUND_NOTE = (
    "Where a row says that the client is the bottleneck, its figures are not the model's: the "
    "server can do more."
)
_SERVER_COLUMNS = {
    "Server Queue": "queue_ms",
    "Server Compute Input": "compute_input_ms",
    "Server Compute Infer": "compute_infer_ms",
    "Server Compute Output": "compute_output_ms",
}


def load_label(result: Mapping[str, Any]) -> str:
    """Return a short name for a level of load, such as "4 sync" or "10/s poisson"."""
    if result["rate"]:
        return f"{result['rate']:g}/s poisson"
    return f"{result['clients']} {result['request_type']}"


def headings(results: Results) -> list[str]:
    """Return the headings of the performance table's columns."""
    return [
        "load",
        "batch",
        "samples/s",
        *_step_or_token_columns(results[0]),
        *_PERCENTILES,
        "queue",
        "compute",
        "merged",
        "errors",
        "",
    ]


def _step_or_token_columns(result: Mapping[str, Any]) -> dict[str, float | None]:
    if "steps" in result:
        return {"steps/s": result["steps_per_second"]}
    if "tokens_per_second" not in result:
        return {}
    medians = {"first token": "first_token_ms", "next token": "between_tokens_ms"}
    return {"tokens/s": result["tokens_per_second"]} | {
        label: result[key]["p50"] for label, key in medians.items()
    }


def rows(results: Results) -> list[list[str]]:
    """Return the cells of the performance table, with one row for each level of load."""
    return [
        [
            load_label(result),
            str(result["batch_size"]),
            figure(result["throughput"]),
            *map(figure, _step_or_token_columns(result).values()),
            *(figure(result["latency_ms"][name]) for name in _PERCENTILES),
            *(figure(result[key]) for key in ("queue_ms", "compute_ms", "mean_batch_size")),
            str(result["errors"]),
            _remarks(result),
        ]
        for result in results
    ]


def table(results: Results) -> list[str]:
    """Return the performance table as aligned lines of text, followed by its legend."""
    return [*aligned([headings(results), *rows(results)]), LEGEND]


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's rows as lines, with the columns of figures set to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        [first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]
        for first, *middle, last in cells
    )
    return ["  ".join(line).rstrip() for line in lines]


def render_csv(results: Results) -> str:
    """Return the results in perf_analyzer's CSV format, with a few more columns at the end.

    Times are in microseconds. The client's own share is not measured, so its columns stay empty.
    """
    records = [_record(result) for result in results]
    columns = list(records[0])
    if all(result["rate"] for result in results):
        # perf_analyzer starts the rows of an open loop with their rate.
        rate = columns.index("Request Rate")
        columns[0], columns[rate] = columns[rate], columns[0]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _record(result: Mapping[str, Any]) -> dict[str, Any]:
    def microseconds(milliseconds: float | None) -> int | None:
        return None if milliseconds is None else round(1000 * milliseconds)

    latency = result["latency_ms"]
    outside = None
    if latency["mean"] is not None and result["compute_ms"] is not None:
        # The server counts each step of a sequence as a request.
        each = latency["mean"] / result.get("steps", 1)
        outside = max(each - result["queue_ms"] - result["compute_ms"], 0)
    return {
        "Concurrency": result["clients"],
        "Inferences/Second": round(result["throughput"], 2),
        "Client Send": None,
        "Network+Server Send/Recv": microseconds(outside),
        **{column: microseconds(result[key]) for column, key in _SERVER_COLUMNS.items()},
        "Client Recv": None,
        **{f"{name} latency": microseconds(latency[name]) for name in _PERCENTILES},
        "Request Rate": result["rate"] and result["rate"] / result["batch_size"],
        "Request Type": result["request_type"],
        "Batch Size": result["batch_size"],
        "Errors": result["errors"],
        "Stable": result["stable"],
        **_step_or_token_columns(result),
        "Client Bound": result["client_bound"],
    }


def figure(value: float | None) -> str:
    """Return a number with about three digits, or a dash for none."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _remarks(result: Mapping[str, Any]) -> str:
    remarks = {
        "cannot keep up": result["saturated"],
        "unstable": not result["stable"] and not result["saturated"],
        CLIENT_BOUND_REMARK: result["client_bound"],
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)
