"""Peak memory of `validate` between two servers, on some requests and on ten times as many."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import deployments as deploy
from tests.support.stock import stock_triton

WIDTH = 64
_PORTS = (("input", "x"), ("output", "y"))
_ANSWER = "def answer(self, feed): return {'y': np.tanh(feed['x'])}"
# The kernel gives a child its parent's peak to start from, so a small process stands in between.
MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def write_perf_analyzer(path, rows):
    with path.open("w") as file:
        file.write('{"data": [\n')
        for number, row in enumerate(rows):
            file.write(",\n" * bool(number) + json.dumps({"x": row.tolist()}))
        file.write("\n]}\n")


def write_kserve(path, rows):
    with path.open("w") as file:
        for row in rows:
            tensor = {"name": "x", "shape": [1, WIDTH], "datatype": "FP32", "data": row.tolist()}
            print(json.dumps({"inputs": [tensor]}), file=file)


FORMATS = {
    "json": write_perf_analyzer,
    "jsonl": write_kserve,
    "npz": lambda path, rows: np.savez(path, x=rows),
}


def peak_megabytes(urls, folder, suffix, count):
    """Of the validating process alone, since the servers' share would only hide its growth."""
    path = folder / f"requests.{suffix}"
    FORMATS[suffix](path, np.random.default_rng(0).normal(size=(count, WIDTH)).astype(np.float32))
    command = [sys.executable, "-c", MEASURING, sys.executable, "-m", "tritonproof", "validate"]
    command += ["m", "--url", urls[0], "--reference", urls[1], "--data", path, "--json"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads(run.stdout)["examples"] == count
    return int(run.stderr.split()[-1]) >> 10, path.stat().st_size >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--format", choices=FORMATS, action="append")
    options = parser.parse_args()
    count = options.requests
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        root = folder / "models"
        ports = {side: deploy.entries(name, "FP32", [WIDTH]) for side, name in _PORTS}
        deploy.identity_model(root, _ANSWER, name="m", max_batch_size=64, **ports)
        with stock_triton(root) as one, stock_triton(root) as other:
            for suffix in options.format or FORMATS:
                (few, _), (many, size) = (
                    peak_megabytes((one.url, other.url), folder, suffix, requests)
                    for requests in (count, 10 * count)
                )
                print(
                    f"{suffix}: {few} MiB on {count:,} requests, {many} MiB on {10 * count:,} "
                    f"(a file of {size} MiB): {many / few:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
