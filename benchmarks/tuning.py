"""What `tune` finds on a small model with many clients, and in what time, against a full grid."""

import itertools
import os
import statistics
import tempfile
import time
from contextlib import chdir

import torch

import tritonproof

BOUND_MS = 100
CLIENTS = (1, 2, 4, 8, 16, 32, 64)
WINDOWS = {"request_types": "async", "window": 0.15, "max_windows": 3}
ROUNDS = 7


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


def best_level(name, clients, **options):
    """Return the highest throughput that keeps the bound, and its number of clients."""
    settings = WINDOWS | {"clients": clients}
    levels = tritonproof.bench(name, benchmark_only=True, benchmark=settings, **options).benchmark
    kept = [each for each in levels if each["latency_ms"]["p99"] <= BOUND_MS]
    return max(((each["throughput"], each["clients"]) for each in kept), default=(0, 1))


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model, rows = export("today", {"dynamic_batching": None})
        own = {"reference": model, "example_inputs": rows}
        started = time.perf_counter()
        report = tritonproof.tune("today", latency_bound=BOUND_MS, **own)
        tune_seconds = time.perf_counter() - started
        print(report, flush=True)

        configs = {f"grid-{number}": config for number, config in enumerate(grid())}
        for name, config in configs.items():
            export(name, config)
        started = time.perf_counter()
        measured = {name: best_level(name, CLIENTS, **own) for name in configs}
        grid_seconds = time.perf_counter() - started
        winner = max(measured, key=measured.get)
        print(f"The grid's best is {configs[winner]}, at {measured[winner]}.", flush=True)

        export("tuned", {"dynamic_batching": None} | report.best["triton_config"])
        sides = {"tuned": report.best["clients"], winner: measured[winner][1]}
        rounds = [[best_level(*side, **own)[0] for side in sides.items()] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"tune reached {ours / theirs:.2f} of the best of {len(configs)} configs, in "
        f"{tune_seconds / grid_seconds:.2f} of the grid's {grid_seconds:.0f} s."
    )


if __name__ == "__main__":
    main()
