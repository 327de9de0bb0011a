"""Throughput from `bench` against perf_analyzer's, on one server, in alternating rounds."""

import argparse
import csv
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import tritonproof
from benchmarks.common import DISTILBERT
from tests.support.deployments import identity_model


def analyzer_rate(program, address, name, clients, arguments, folder):
    table = folder / "analyzer.csv"
    command = [program, "-m", name, "-i", "grpc", "-u", address, "-f", table, *arguments]
    command += [f"--concurrency-range={clients}", "--measurement-interval=1500", "--max-trials=30"]
    subprocess.run(command, check=True, capture_output=True)
    with table.open() as file:
        return float(next(csv.DictReader(file))["Inferences/Second"])


def our_rate(address, name, clients, length, repository):
    settings = {"clients": clients, "request_types": "sync", "length": length, "window": 1.5}
    options = {"url": address, "repository": repository, "benchmark": settings}
    return tritonproof.bench(name, benchmark_only=True, **options).benchmark[0]["throughput"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("perf_analyzer", help="the program; docs/status.md says where to get it")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        root, data = folder / "repository", folder / "row.json"
        tritonproof.export(DISTILBERT, name="qa", repository=root)
        identity_model(root, dynamic_batching=None)
        row = {"input_ids": list(range(1000, 1128)), "attention_mask": [1] * 128}
        data.write_text(
            json.dumps({"data": [{k: {"content": v, "shape": [128]} for k, v in row.items()}]})
        )
        cases = [("identity", clients, 16, ["--shape=x:16"]) for clients in (1, 8)]
        cases += [("qa", clients, 128, [f"--input-data={data}"]) for clients in (1, 8)]
        print("| Model | Clients | perf_analyzer | bench | Ratio |\n" + "|---" * 5 + "|")
        with tritonproof.serve(repository=root) as server:
            address = server.grpc_address
            for name, clients, length, flags in cases:
                pairs = [
                    (
                        analyzer_rate(
                            arguments.perf_analyzer, address, name, clients, flags, folder
                        ),
                        our_rate(address, name, clients, length, root),
                    )
                    for _ in range(arguments.rounds)
                ]
                theirs, ours = (statistics.median(side) for side in zip(*pairs, strict=True))
                ratios = sorted(b / a for a, b in pairs)
                print(
                    f"| {name} | {clients} | {theirs:,.1f} | {ours:,.1f} | "
                    f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
