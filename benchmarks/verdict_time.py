"""Time `check` and a failing `validate`, against an earlier commit's, in alternating rounds."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import DISTILBERT
from tests.support import zoo

PROJECT = Path(__file__).parents[1]
VIT = "google/vit-base-patch16-224"
SLOW_CONFIG = """
backend: "python"
max_batch_size: 16
dynamic_batching {}
input [
  {name: "input_ids" data_type: TYPE_INT64 dims: [-1]},
  {name: "attention_mask" data_type: TYPE_INT64 dims: [-1]},
  {name: "token_type_ids" data_type: TYPE_INT64 dims: [-1]}
]
output [{name: "logits" data_type: TYPE_FP32 dims: [%d]}]
"""
SLOW_SCRIPT = """
import time
import numpy as np
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        time.sleep(0.3)
        ids = triton.get_input_tensor_by_name(request, "input_ids").as_numpy()
        logits = np.sin(ids.sum(axis=1, keepdims=True) + np.arange(%d)).astype(np.float32)
        return triton.InferenceResponse([triton.Tensor("logits", logits)])
"""


def run(source, folder, *arguments, code=0):
    """Return a command's seconds, with that source and a cache in `folder`."""
    settings = {"PYTHONPATH": str(source), "TRITONPROOF_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "tritonproof", *arguments]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True)
    assert done.returncode == code, done.stdout + done.stderr
    return time.perf_counter() - started


def start_afresh(folder):
    for left_over in ("model_repository", "cache/reference", "cache/passes"):
        shutil.rmtree(folder / left_over, ignore_errors=True)


def checks(model, labels, source, folder):
    start_afresh(folder)
    return {label: run(source, folder, "check", model) for label in labels}


def slow_script(source, folder):
    """It takes 0.3 s for each request, and is wrong on all of them."""
    import transformers

    start_afresh(folder)
    model = folder / "sentiment"
    if not model.exists():
        zoo.save(model, "sentiment", 0)
    classes = transformers.AutoConfig.from_pretrained(model).num_labels
    served = folder / "model_repository/slow"
    (served / "1").mkdir(parents=True)
    (served / "config.pbtxt").write_text(SLOW_CONFIG % classes)
    (served / "1/model.py").write_text(SLOW_SCRIPT % classes)
    seconds = run(source, folder, "validate", "slow", "--reference", model, code=1)
    return {"Failing a slow script": seconds}


TRIALS = {
    "distilbert": partial(checks, DISTILBERT, ["DistilBERT, first", "DistilBERT, unchanged"]),
    "vit": partial(checks, VIT, ["ViT-base, first"]),
    "script": slow_script,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="5c94867", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=TRIALS, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        then, now = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        archive = subprocess.check_output(["git", "archive", arguments.against, "src"], cwd=PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=then, check=True)
        # A copy, so that work on the checkout does not count as a change between two checks.
        shutil.copytree(PROJECT / "src", now / "src")
        sides = [(then / "src", then), (now / "src", now)]
        for source, folder in sides:
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
            run(source, folder, "provision")
        for name in arguments.only or TRIALS:
            rounds = [[TRIALS[name](*side) for side in sides] for _ in range(arguments.rounds)]
            for label in rounds[0][0]:
                pairs = [(old[label], new[label]) for old, new in rounds]
                ratio = statistics.median(old / new for old, new in pairs)
                seconds = ", ".join(f"{new:.1f} s against {old:.1f} s" for old, new in pairs)
                print(f"{label}: {ratio:.2f} times as fast: {seconds}.", flush=True)


if __name__ == "__main__":
    main()
