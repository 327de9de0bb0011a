"""The driver's memory and Ray's overhead, on some rows of a tiny model and on ten times as many."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet

import tritonproof
from tests.support import zoo
from tests.support.cluster import two_nodes
from tests.support.models import vocabulary

SHARD_ROWS = 10_000
TIMES = {
    "seconds": "Time of the data check",
    "driver_seconds": "CPU time of the driver",
    "total_seconds": "CPU time of all processes",
}


@dataclass
class Run:
    """The times of one validation, and the peak memory of its driver."""

    seconds: float
    megabytes: int
    driver_seconds: float
    total_seconds: float
    metrics: dict


def write_shards(folder, rows):
    folder.mkdir()
    random = np.random.default_rng(0)
    words = list(vocabulary())[4:]
    for start in range(0, rows, SHARD_ROWS):
        count = min(SHARD_ROWS, rows - start)
        texts = [" ".join(row) for row in random.choice(words, (count, 10))]
        table = pyarrow.table({"text": texts, "label": random.integers(2, size=count)})
        pyarrow.parquet.write_table(table, folder / f"part-{start:09}.parquet")
    return folder


def note_cpu_times(times):
    """Note the CPU time of every process that this one has started, the cluster's included."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            times[process.pid] = sum(process.cpu_times()[:2])
    return times


def validate(folder, data, *flags):
    command = [sys.executable, "-m", "tritonproof", "validate", "m", "--data", data, "--no-cache"]
    command += ["--report-dir", "out", *flags]
    times = note_cpu_times({})
    before = sum(times.values())
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    # The kernel keeps the peak, so no sample can miss it.
    while process.poll() is None:
        with suppress(TypeError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
        note_cpu_times(times)
        time.sleep(0.5)
    assert process.returncode == 0
    report = json.loads((folder / "out/report.json").read_text())
    [check] = [check for check in report["checks"] if check["name"] == "data"]
    total = sum(times.values()) - before
    return Run(check["seconds"], peak >> 10, times[process.pid], total, report["metrics"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    few = parser.parse_args().rows
    many = 10 * few
    with tempfile.TemporaryDirectory() as name, two_nodes() as cluster:
        folder = Path(name)
        zoo.save(folder / "model", "sentiment", 0)
        settings = {"repository": folder / "model_repository", "name": "m"}
        tritonproof.export(folder / "model", triton_config={"max_batch_size": 64}, **settings)
        # With one worker, whatever Ray takes beyond the local time is overhead.
        ways = {"local": (), "Ray": ("--ray", cluster.address, "--ray-workers", "1")}
        runs = {}
        for rows in (few, many):
            data = write_shards(folder / f"data-{rows}", rows)
            for way, flags in ways.items():
                runs[way, rows] = validate(folder, data, *flags)
                print(f"{way}, {rows} rows: {runs[way, rows]}", flush=True)
            assert runs["Ray", rows].metrics == runs["local", rows].metrics
    for way in ways:
        small, large = runs[way, few], runs[way, many]
        print(
            f"{way}: the driver took {small.megabytes} MiB on {few} rows and {large.megabytes} MiB "
            f"on {many}: {large.megabytes / small.megabytes:.2f}x"
        )
        for name, label in TIMES.items():
            first, second = getattr(small, name), getattr(large, name)
            each_row = (second - first) / (many - few)
            print(
                f"  {label}: {first:.1f} s and {second:.1f} s, which is "
                f"{first - few * each_row:.1f} s and {each_row * 1000:.3f} ms a row"
            )


if __name__ == "__main__":
    main()
