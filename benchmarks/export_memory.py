"""Peak memory of exporting the 8-stage BERT-large, against the size of its weights."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

SPEC = Path(__file__).parents[1] / "examples/squad-large-384.yaml"


def main():
    with tempfile.TemporaryDirectory() as repository:
        command = ["export", SPEC, "--repository", repository, *sys.argv[1:]]
        subprocess.run([sys.executable, "-m", "tritonproof", *command], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    count = sum(each.numel() for each in open_task(load_spec(SPEC, {})).skeleton().parameters())
    print(
        f"peak {peak >> 20} MiB: {peak / count / 4:.2f}x the checkpoint's weights, "
        f"{peak / count / 2:.2f}x the weights in fp16"
    )


if __name__ == "__main__":
    main()
