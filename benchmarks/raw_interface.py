"""The throughput of a sentiment model that takes raw text, against that of its tensor export."""

import statistics
import tempfile
from contextlib import chdir

import tritonproof

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROUNDS = 5


def throughput(name, address, clients):
    settings = {"clients": clients, "request_types": "sync", "window": 0.5, "max_windows": 3}
    options = {"url": address, "repository": "model_repository", "benchmark": settings}
    return tritonproof.bench(name, benchmark_only=True, **options).benchmark[0]["throughput"]


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for interface in ("tensors", "raw"):
            tritonproof.export(MODEL, name=interface, interface=interface)
        with tritonproof.serve() as server:
            address = server.grpc_address
            for clients in (1, 8):
                ratios = [
                    throughput("raw", address, clients) / throughput("tensors", address, clients)
                    for _ in range(ROUNDS)
                ]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"{clients} clients: {statistics.median(ratios):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
