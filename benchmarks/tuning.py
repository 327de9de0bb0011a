"""What `tune` finds on a small model with many clients, and in what time, against a full grid."""

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import torch

import tritonproof
from tritonproof.model_repository.config import read as read_config
from tritonproof.serving.access import EXPLICIT
from tritonproof.serving.launch import LOOPBACK, Ports
from tritonproof.serving.launchers import launcher_for
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec.loading import load_spec

BOUND_MS = 100
CLIENTS = (1, 2, 4, 8, 16, 32, 64)
WINDOWS = {"request_types": "async", "window": 0.15, "max_windows": 3}
# Two copies of one config can differ by 8% over seven rounds of such short windows.
FINAL_WINDOWS = WINDOWS | {"window": 0.4}
ROUNDS = 21


def grid():
    """Yield every config in the space that `tune` searches."""
    cores = len(os.sched_getaffinity(0))
    batching = [{"dynamic_batching": None}] + [
        {"max_batch_size": limit, "dynamic_batching": {"max_queue_delay_microseconds": delay}}
        for limit, delay in itertools.product((16, 32, 64), (0, 20 * BOUND_MS, 100 * BOUND_MS))
    ]
    for own, (count, threads) in itertools.product(batching, [(1, cores), (1, 1), (cores, 1)]):
        threading = {"parameters": {"intra_op_thread_count": str(threads)}}
        yield own | threading | {"instance_group": [{"count": count}]}


def export(name, config):
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model, rows = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 8)), torch.randn(32, 1024)
    tritonproof.export(model, name=name, example_inputs=rows, triton_config=config)
    return model, rows


def best_level(name, clients, windows, **options):
    """Return the highest throughput that keeps the bound, and its number of clients."""
    settings = windows | {"clients": clients}
    levels = tritonproof.bench(name, benchmark_only=True, benchmark=settings, **options).benchmark
    kept = [each for each in levels if each["latency_ms"]["p99"] <= BOUND_MS]
    return max(((each["throughput"], each["clients"]) for each in kept), default=(0, 1))


def analyzer_choice(program, name):
    """Return the config that Model Analyzer's quick search likes best, and its clients."""
    model = {"cpu_only": True, "constraints": {"perf_latency_p99": {"max": BOUND_MS}}}
    spec = load_spec(None, {"server": {"unrestricted": True}}).server
    # It needs Triton's metrics, which a managed server turns off.
    port = Ports.choose(spec).http
    flags = ("--allow-metrics=true", f"--metrics-address={LOOPBACK}", f"--metrics-port={port}")
    root = Path("model_repository").absolute()
    with ManagedServer.start(launcher_for(spec), root, spec, EXPLICIT + flags) as server:
        settings = {
            "profile_models": {name: model},
            "run_config_search_mode": "quick",
            "run_config_search_max_concurrency": max(CLIENTS),
            "triton_launch_mode": "remote",
            "triton_grpc_endpoint": f"{LOOPBACK}:{server.ports.grpc}",
            "triton_http_endpoint": f"{LOOPBACK}:{server.ports.http}",
            "triton_metrics_url": f"http://{LOOPBACK}:{port}/metrics",
            "dcgm_disable": True,
            "skip_detailed_reports": True,
        }
        Path("analyzer.yaml").write_text(json.dumps(settings))
        subprocess.run([program, "profile", "-f", "analyzer.yaml"], check=True)
    with Path("results/metrics-model-inference.csv").open() as file:
        kept = [row for row in csv.DictReader(file) if row["Satisfies Constraints"] == "Yes"]
    best = max(kept, key=lambda row: float(row["Throughput (infer/sec)"]))
    config = read_config(Path("output_model_repository", best["Model Config Path"]))
    keys = ("max_batch_size", "dynamic_batching", "instance_group")
    return {key: config.get(key) for key in keys}, int(best["Concurrency"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-analyzer", help="the program, with perf_analyzer on PATH")
    analyzer = parser.parse_args().model_analyzer
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model, rows = export("today", {"dynamic_batching": None})
        own = {"reference": model, "example_inputs": rows}
        started = time.perf_counter()
        report = tritonproof.tune("today", latency_bound=BOUND_MS, **own)
        seconds = {"tune": time.perf_counter() - started}
        print(report, flush=True)
        export("tune", {"dynamic_batching": None} | report.best["triton_config"])
        sides = {"tune": report.best["clients"]}

        if analyzer:
            started = time.perf_counter()
            config, sides["model-analyzer"] = analyzer_choice(analyzer, "today")
            seconds["model-analyzer"] = time.perf_counter() - started
            print(f"Model Analyzer chose {config}.", flush=True)
            export("model-analyzer", config)

        configs = {f"grid-{number}": config for number, config in enumerate(grid())}
        for name, config in configs.items():
            export(name, config)
        started = time.perf_counter()
        measured = {name: best_level(name, CLIENTS, WINDOWS, **own) for name in configs}
        grid_seconds = time.perf_counter() - started
        winner = max(measured, key=measured.get)
        print(f"The grid's best is {configs[winner]}, at {measured[winner]}.", flush=True)

        sides[winner] = measured[winner][1]
        orders = (list(sides)[:: -1 if number % 2 else 1] for number in range(ROUNDS))
        rounds = [
            {name: best_level(name, sides[name], FINAL_WINDOWS, **own)[0] for name in order}
            for order in orders
        ]
    for name, took in seconds.items():
        low, share, high = statistics.quantiles(each[name] / each[winner] for each in rounds)
        print(
            f"{name} reached {share:.2f} (quartiles {low:.2f} and {high:.2f}) of the best of "
            f"{len(configs)} configs, in {took / grid_seconds:.2f} of the grid's "
            f"{grid_seconds:.0f} s."
        )


if __name__ == "__main__":
    main()
