"""DistilBERT-SQuAD on XQuAD: the data pass against the usual way, probes, and serving overhead."""

import argparse
import shutil
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import tritonclient.grpc as triton
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import tritonproof
from benchmarks.common import DISTILBERT, xquad
from tritonproof.data.json_files import read_json
from tritonproof.references import judges
from tritonproof.tasks.text.question_answering.examples import read_questions
from tritonproof.validation.tensors import modality


def infer(client, arrays):
    inputs = [triton.InferInput(name, array.shape, "INT64") for name, array in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return client.infer("qa", inputs).as_numpy("start_logits")


def usual_way(client, count):
    """Pad to 384, batches of 32, reference then server. It is spared decoding and scoring."""
    questions = read_questions(read_json(xquad()))[:count]
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    model = AutoModelForQuestionAnswering.from_pretrained(DISTILBERT)
    started = time.perf_counter()
    features = tokenizer(
        [question.question for question in questions],
        [question.context for question in questions],
        truncation="only_second",
        max_length=384,
        stride=128,
        padding="max_length",
        return_overflowing_tokens=True,
        return_tensors="np",
    )
    for start in range(0, len(features["input_ids"]), 32):
        batch = {n: features[n][start : start + 32] for n in ("input_ids", "attention_mask")}
        with torch.inference_mode():
            expected = model(**{name: torch.tensor(array) for name, array in batch.items()})
        assert np.allclose(infer(client, batch), expected.start_logits, atol=1e-2)
    return time.perf_counter() - started


@contextmanager
def timing(owner, name, seconds):
    """Time one step inside the real `validate`."""
    real = getattr(owner, name)

    def timed(*arguments):
        started = time.perf_counter()
        result = real(*arguments)
        seconds[name] = time.perf_counter() - started
        return result

    setattr(owner, name, timed)
    yield
    setattr(owner, name, real)


def our_way(repository, count):
    seconds = {}
    with timing(modality, "calibrate", seconds):
        report = tritonproof.validate("qa", repository=repository, data=xquad(), limit=count)
    report.assert_passed()
    by_check = {check["name"]: check.get("seconds", 0) for check in report.checks}
    seconds["data"] = by_check.pop("data")
    seconds["probes"] = sum(by_check.values()) - by_check["integrity"]
    return seconds


def serving_overhead(client, path, rounds=40, requests=8):
    """Served over in-process throughput at 1 x 128, as the median of alternating rounds."""
    session = onnxruntime.InferenceSession(path)
    row = {"input_ids": np.arange(1000, 1128)[None], "attention_mask": np.ones((1, 128), np.int64)}

    def rate(call):
        call()
        started = time.perf_counter()
        for _ in range(requests):
            call()
        return requests / (time.perf_counter() - started)

    pairs = [
        (rate(lambda: infer(client, row)), rate(lambda: session.run(None, row)))
        for _ in range(rounds)
    ]
    served, local = (statistics.median(side) for side in zip(*pairs, strict=True))
    return served, local, statistics.median(a / b for a, b in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=300)
    count = parser.parse_args().questions
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache of reference outputs, with the runtime left where it is.
        judges.cache_folder = lambda _: Path(folder)
        ours, usual = Path(folder, "ours"), Path(folder, "usual")
        version = tritonproof.export(DISTILBERT, name="qa", repository=ours).path
        shutil.copytree(ours, usual)
        tritonproof.export(
            DISTILBERT, name="qa", repository=usual, triton_config={"max_batch_size": 32}
        )
        with tritonproof.serve(repository=usual) as server:
            client = triton.InferenceServerClient(server.grpc_address)
            served, local, ratio = serving_overhead(client, version / "model.onnx")
            print(
                f"1 x 128: served {served:.1f}/s, in process {local:.1f}/s, ratio {ratio:.3f}",
                flush=True,
            )
            baseline = usual_way(client, count)
        cold, cached = our_way(ours, count), our_way(ours, count)
    print(f"{count} questions, the usual way: {baseline:.1f} s")
    for label, seconds in (("data pass", cold), ("with the reference cached", cached)):
        print(f"{label}: {seconds['data']:.1f} s, {baseline / seconds['data']:.1f}x as fast")
    probes = cold["calibrate"] + cold["probes"]
    print(f"calibration and probes: {probes:.1f} s, {probes / cold['data']:.2f} of the data pass")


if __name__ == "__main__":
    main()
