"""What several benchmarks share."""

import os
import statistics
import time
from pathlib import Path

import psutil

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"


def public(name):
    folder = os.environ.get("TRITONPROOF_PUBLIC_DATA", Path(__file__).parents[2] / "shared/data")
    return Path(folder).absolute() / name


def xquad():
    return public("xquad.en.json")


def busy_seconds():
    """Return how long all cores have worked, which includes a server's processes."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def alternating(calls, rounds):
    """Seconds of each call in each round. Taking turns spreads a machine's moods evenly."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return seconds


def speed_ratio(seconds, name, baseline):
    return statistics.median(b / a for a, b in zip(seconds[name], seconds[baseline], strict=True))
