"""The driver's memory and Ray's overhead, on some rows of a tiny model and on ten times as many."""

import argparse
import json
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


@dataclass
class Run:
    """The time of the data check, and the peak memory and CPU time of the driver alone."""

    seconds: float
    megabytes: int
    cpu_seconds: float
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


def validate(folder, data, *flags):
    command = [sys.executable, "-m", "tritonproof", "validate", "m", "--data", data, "--no-cache"]
    command += ["--report-dir", "out", *flags]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    driver = psutil.Process(process.pid)
    peak = 0
    cpu_seconds = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, driver.memory_info().rss)
            cpu_seconds = sum(driver.cpu_times()[:2])
        time.sleep(0.05)
    assert process.returncode == 0
    report = json.loads((folder / "out/report.json").read_text())
    [check] = [check for check in report["checks"] if check["name"] == "data"]
    return Run(check["seconds"], peak >> 20, cpu_seconds, report["metrics"])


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
            runs |= {(way, rows): validate(folder, data, *flags) for way, flags in ways.items()}
            assert runs["Ray", rows].metrics == runs["local", rows].metrics
    for way in ways:
        small, large = runs[way, few], runs[way, many]
        each_row = (large.seconds - small.seconds) / (many - few)
        driver = (large.cpu_seconds - small.cpu_seconds) / (many - few)
        print(
            f"{way}: {small.megabytes} MiB on {few} rows and {large.megabytes} MiB on {many}: "
            f"{large.megabytes / small.megabytes:.2f}x. The data check took {small.seconds:.1f} s "
            f"and {large.seconds:.1f} s: {small.seconds - few * each_row:.1f} s, and "
            f"{each_row * 1000:.3f} ms a row. The driver's CPU time is {driver * 1000:.3f} ms a row."
        )


if __name__ == "__main__":
    main()
