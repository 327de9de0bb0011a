"""DistilBERT-SQuAD whole and in stages: the same answers, and the throughput of each."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial

import numpy as np

import tritonproof
from benchmarks.common import DISTILBERT, alternating, speed_ratio, xquad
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


def send(model, clients):
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(model.run, [ROW] * 12))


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
                seconds = alternating({n: partial(send, m, clients) for n, m in models.items()}, 9)
                ratios = {name: round(speed_ratio(seconds, name, "whole"), 3) for name in LAYOUTS}
                print(f"{clients} clients, throughput over the whole model's: {ratios}", flush=True)


if __name__ == "__main__":
    main()
