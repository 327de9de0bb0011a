"""Peak memory of `validate`, with its server, on some questions and on ten times as many."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import tritonproof
from benchmarks.common import DISTILBERT, xquad


def peak_megabytes(repository, questions):
    """Of the whole process tree, sampled; and the same from the start of the data pass on."""
    command = [sys.executable, "-m", "tritonproof", "validate", "qa", "--repository", repository]
    command += ["--data", xquad(), "--limit", str(questions), "--no-cache"]
    with tempfile.NamedTemporaryFile("r") as log:
        process = subprocess.Popen(command, stderr=log, stdout=subprocess.DEVNULL)
        top, whole, data = psutil.Process(process.pid), 0, 0
        while process.poll() is None:
            with suppress(psutil.Error):
                now = sum(each.memory_info().rss for each in [top, *top.children(recursive=True)])
                whole = max(whole, now)
                data = max(data, now) if "Comparing" in Path(log.name).read_text() else 0
            time.sleep(0.1)
    assert process.returncode == 0
    return whole >> 20, data >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=100)
    count = parser.parse_args().questions
    with tempfile.TemporaryDirectory() as repository:
        tritonproof.export(DISTILBERT, name="qa", repository=repository)
        few, many = (peak_megabytes(repository, questions) for questions in (count, 10 * count))
    for label, small, large in zip(("whole run", "data pass"), few, many, strict=True):
        print(f"{label}: {small} MiB on {count}, {large} MiB on {10 * count}: {large / small:.2f}x")


if __name__ == "__main__":
    main()
