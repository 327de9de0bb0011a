"""Work out queue time, compute time and batch size from Triton's own counters."""

from collections import Counter

from tritonproof.errors import RequestFailed
from tritonproof.triton.model import TritonModel

_PHASES = ("queue", "compute_input", "compute_infer", "compute_output")


def read_counters(model: TritonModel) -> Counter[str]:
    """Return a model's counters, summed over an ensemble's steps, or none if it gives none."""
    totals: Counter[str] = Counter()
    try:
        for name in {config["name"] for config in model.member_configs()}:
            for entry in model.client.model_statistics(name):
                totals["rows"] += int(entry.get("inference_count", 0))
                totals["executions"] += int(entry.get("execution_count", 0))
                for phase in _PHASES:
                    totals[phase] += int(
                        entry.get("inference_stats", {}).get(phase, {}).get("ns", 0)
                    )
        for entry in model.client.model_statistics(model.name):
            totals["requests"] += int(
                entry.get("inference_stats", {}).get("success", {}).get("count", 0)
            )
    except RequestFailed:
        return Counter()
    return totals


def averages(before: Counter[str], after: Counter[str]) -> dict[str, float | None]:
    """Return the mean times of a request, and the mean batch size, between two readings.

    Every figure is None if the server counted no request in between.
    """
    change = after - before
    known = change["requests"] and change["executions"]
    times = {phase: change[phase] / 1e6 / max(change["requests"], 1) for phase in _PHASES}
    figures = {f"{phase}_ms": time for phase, time in times.items()} | {
        "compute_ms": sum(times.values()) - times["queue"],
        "mean_batch_size": change["rows"] / max(change["executions"], 1),
    }
    return {name: value if known else None for name, value in figures.items()}
