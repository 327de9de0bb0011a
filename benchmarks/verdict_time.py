"""Time a first and a repeated `check` of DistilBERT-SQuAD, against an earlier commit's."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import DISTILBERT, busy_seconds

PROJECT = Path(__file__).parents[1]


def run(source, folder, *arguments):
    """Return a command's seconds and its CPU time, with that source and a cache in `folder`."""
    settings = {"PYTHONPATH": str(source), "TRITONPROOF_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "tritonproof", *arguments]
    started = time.perf_counter()
    busy_before = busy_seconds()
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, capture_output=True)
    return time.perf_counter() - started, busy_seconds() - busy_before


def first_and_repeat(source, folder):
    for left_over in ("model_repository", "cache/reference"):
        shutil.rmtree(folder / left_over, ignore_errors=True)
    return [run(source, folder, "check", DISTILBERT) for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="c352ea9", help="by default, the first release")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        then, now = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        archive = subprocess.check_output(["git", "archive", arguments.against, "src"], cwd=PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=then, check=True)
        sides = [(then / "src", then), (PROJECT / "src", now)]
        for source, folder in sides:
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
            run(source, folder, "provision")
        rounds = [[first_and_repeat(*side) for side in sides] for _ in range(arguments.rounds)]
    for place, name in enumerate(("first", "repeated")):
        pairs = [(old[place][0], new[place][0]) for old, new in rounds]
        ratio = statistics.median(old / new for old, new in pairs)
        seconds = ", ".join(f"{new:.1f} s against {old:.1f} s" for old, new in pairs)
        print(f"A {name} check is {ratio:.2f} times as fast: {seconds}.")
        cores = os.cpu_count()
        bound = statistics.median(old[place][0] * cores / new[place][1] for old, new in rounds)
        print(f"If its work kept all {cores} cores busy, it would be {bound:.2f} times as fast.")


if __name__ == "__main__":
    main()
