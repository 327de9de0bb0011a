"""Scoring the canonical solutions, against the `human-eval` package with as many workers."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.common import alternating, public, speed_ratio
from tritonproof.data.json_files import read_json

WORKERS = 2
PEER = (
    "import sys; from human_eval.evaluation import evaluate_functional_correctness as score; "
    "assert score(sys.argv[1], [1], int(sys.argv[3]), 3.0, sys.argv[2])['pass@1'] == 1"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with human-eval")
    peer, problems = parser.parse_args().peer_python, public("HumanEval.jsonl.gz")
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/samples.jsonl", "w") as file:  # noqa: PTH123
            for row in (record.fields for record in read_json(problems)):
                print(
                    json.dumps(
                        {"task_id": row["task_id"], "completion": row["canonical_solution"]}
                    ),
                    file=file,
                )
        ours = [
            sys.executable,
            "-m",
            "tritonproof",
            "score",
            path,
            "--data",
            problems,
            "--run-code",
        ]
        commands = {
            "ours": [*ours, "--workers", str(WORKERS)],
            "human-eval": [peer, "-c", PEER, path, problems, str(WORKERS)],
        }
        run = partial(subprocess.run, check=True, capture_output=True, text=True)
        assert run(commands["ours"]).stdout.startswith("pass@1 1.000")
        seconds = alternating({name: partial(run, words) for name, words in commands.items()}, 3)
    print(seconds, f"{speed_ratio(seconds, 'ours', 'human-eval'):.2f}x as fast")


if __name__ == "__main__":
    main()
