"""Time `validate --all` against one `validate` for each model, and on a large repository."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.recordings import MEASURING
from tests.validation.test_gate import script

MODELS = 12
LARGE = 200


def run(folder, *words):
    """Return the seconds and the peak MiB of one command, whose verdict must be a pass."""
    command = [sys.executable, "-c", MEASURING, sys.executable, "-m", "tritonproof", "validate"]
    started = time.perf_counter()
    done = subprocess.run([*command, *words], cwd=folder, capture_output=True, text=True)
    assert done.stdout.startswith("PASS"), done.stdout + done.stderr
    return time.perf_counter() - started, int(done.stderr.split()[-1]) >> 10


def repository(folder, count):
    for number in range(count):
        script(folder / "model_repository", f"m{number}")
    shutil.copytree(folder / "model_repository", folder / "base")
    return folder


def main(scratch):
    small, large = repository(scratch / "small", MODELS), repository(scratch / "large", LARGE)
    against = ("--all", "--reference", "base")
    for changed in (0, 1):
        for folder in (small, large) if changed else ():
            script(folder / "model_repository", "m0", "np.tanh(x + 0)")
        few, many = (run(folder, *against) for folder in (small, large))
        print(f"{changed} changed: {few[0]:.1f} s and {few[1]} MiB for {MODELS} models;", end=" ")
        print(
            f"{many[0] / few[0]:.2f}x the time and {many[1] / few[1]:.2f}x the memory for {LARGE}"
        )

    (small / "ref.py").write_text("import numpy\ndef build():\n    return lambda x: numpy.tanh(x)")
    (small / "suite.yaml").write_text("defaults: {reference: 'ref.py:build'}")
    together = run(small, "--all", "--spec", "suite.yaml")[0]
    apart = sum(run(small, f"m{n}", "--reference", "ref.py:build")[0] for n in range(MODELS))
    print(f"{MODELS} models: {together / apart:.2f} of the time ({together:.0f} and {apart:.0f} s)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        main(Path(place))
