"""Time a validation of three replicas against that of one, with a fourth as the reference."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

from tests.support import deployments as deploy
from tests.support.models import Workshop
from tests.support.stock import stock_triton
from tests.support.upgrade import token_requests

ROUNDS = 5
REQUESTS = 200


def seconds(reference, urls):
    """Return how long the whole command takes."""
    command = [sys.executable, "-m", "tritonproof", "validate", "qa", "--data", "requests.json"]
    command += ["--reference", reference, *(word for url in urls for word in ("--url", url))]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ExitStack() as stack:
        root = Path(scratch, "models")
        deploy.onnx_model(root, Workshop(scratch).graph())
        token_requests("requests.json", REQUESTS)
        reference, *replicas = (stack.enter_context(stock_triton(root)).url for _ in range(4))
        ratios = [
            seconds(reference, replicas) / seconds(reference, replicas[:1]) for _ in range(ROUNDS)
        ]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Three replicas take {statistics.median(ratios):.2f} times as long as one ({spread}).")


if __name__ == "__main__":
    main()
