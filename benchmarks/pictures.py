"""Peak memory of validating the example's detector, on some pictures and on ten times as many."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.recordings import MEASURING
from tests.support import detectors
from tritonproof.serving.launchers import open_server
from tritonproof.spec import Spec


def peak_megabytes(folder, url, count):
    """Of the validating process alone, since the server's share would only hide its growth."""
    command = [sys.executable, "-c", MEASURING, sys.executable, "-m", "tritonproof", "validate"]
    command += ["detector", "--url", url, "--reference", detectors.REFERENCE, "--json"]
    command += ["--task", "object-detection", "--data", f"{count}/instances.json"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads(run.stdout)["examples"] == count
    return int(run.stderr.split()[-1]) >> 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=300)
    counts = [parser.parse_args().pictures * times for times in (1, 10)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = detectors.mended(folder / "models")
        for count in counts:
            command = [
                sys.executable,
                detectors.EXAMPLE / "build.py",
                models,
                str(count),
                str(count),
            ]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with open_server(Spec(), models) as server:
            server.load("detector")
            few, many = (peak_megabytes(folder, server.url, count) for count in counts)
    print(f"{counts[0]:,} pictures: {few} MiB. {counts[1]:,}: {many} MiB. Ratio: {many / few:.2f}")


if __name__ == "__main__":
    main()
