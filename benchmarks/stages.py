"""DistilBERT-SQuAD whole and in stages: the same answers, and the throughput of each."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial

import numpy as np

import tritonproof
from benchmarks.common import DISTILBERT, alternating, busy_seconds, speed_ratio, xquad
from tritonproof.serving.server import attach
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.triton.model import TritonModel
from tritonproof.validation.tensors.data import predict_alone

ONE_THREAD = {"parameters": {"intra_op_thread_count": "1"}}
LAYOUTS = {
    "whole": {},
    "in-3-3": {"stages": "3,3"},
    "in-2-2-2": {"stages": "2,2,2"},
    "in-3-3-one-thread": {"stages": "3,3", "triton_config": ONE_THREAD},
}
ROW = {"input_ids": np.arange(1000, 1128)[None], "attention_mask": np.ones((1, 128), np.int64)}
# With fewer, much of a round would go to filling and draining the pipeline.
REQUESTS_PER_CLIENT = 12


def send(model, clients, work):
    """Send one round, and add the CPU time that it took to `work`."""
    before = busy_seconds()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(model.run, [ROW] * REQUESTS_PER_CLIENT * clients))
    work.append(busy_seconds() - before)


def compare(models, clients):
    work = {name: [] for name in models}
    seconds = alternating({n: partial(send, m, clients, work[n]) for n, m in models.items()}, 9)
    for name in models:
        cores = statistics.median(w / s for w, s in zip(work[name], seconds[name], strict=True))
        print(
            f"{clients} clients, {name}: {speed_ratio(seconds, name, 'whole'):.2f} of the whole "
            f"model's throughput, with {cores:.2f} cores busy and "
            f"{speed_ratio(work, 'whole', name):.2f} of its CPU time",
            flush=True,
        )


def main():
    spec = load_spec(DISTILBERT, {"data": xquad(), "limit": 40})
    task = open_task(spec)
    examples, codec = load_examples(task, spec), task.own_codec(())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, options in LAYOUTS.items():
            tritonproof.export(DISTILBERT, name=name, **options)
        with tritonproof.serve() as running, attach(running.grpc_address, ServerSpec()) as server:
            models = {name: TritonModel(server.client, name) for name in LAYOUTS}
            answers = {
                n: [predict_alone(codec, m, e)[0] for e in examples] for n, m in models.items()
            }
            print(
                "the same answers:",
                {name: each == answers["whole"] for name, each in answers.items()},
            )
            for clients in (1, 4):
                compare(models, clients)


if __name__ == "__main__":
    main()
