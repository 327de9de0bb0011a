"""Trials of buckets and clusters that take too long for CI. Pytest runs them."""

import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support.buckets import KEY_ID, SECRET
from tests.support.publishing import folder_in, publish
from tests.support.stock import wait_until
from tests.validation.test_cluster import after_first_chunk, comparable
from tritonproof import TritonproofError
from tritonproof.buckets.client import Bucket
from tritonproof.model_repository import bucket_storage
from tritonproof.model_repository.upkeep import roll_back
from tritonproof.serving.access import POLLING
from tritonproof.triton.client import Request
from tritonproof.triton.wire import pack, unpack
from tritonproof.validation import session

pytest_plugins = ["tests.conftest", "tests.validation.test_cluster"]


def test_racing_checks_export_once(bucket, workshop):
    command = [sys.executable, "-m", "tritonproof", "check", workshop.tiny("sentiment")]
    command += ["--name", "m", "--repository", bucket, "--limit", "2"]
    running = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    logs = "".join(process.communicate()[1] for process in running)
    assert [process.returncode for process in running] == [0] * 4, logs
    assert (logs.count("Exporting"), logs.count("Reusing")) == (1, 3)
    folder = folder_in(bucket, "m")
    assert (folder.versions(), folder.manifest(1).verdict) == ([1], "pass")
    stored = b"".join(Bucket(bucket).read(key)[0] for key in Bucket(bucket).objects())
    assert not any(word in logs or word.encode() in stored for word in (KEY_ID, SECRET))
    assert list(Path().iterdir()) == []


def test_triton_that_polls_the_bucket_answers_rightly_through_every_change(
    minio, bucket, monkeypatch
):
    monkeypatch.setattr(bucket_storage, "CLOCK_STEP_SECONDS", 1)
    publish(bucket, varying_signature=False)
    answers, problems, done = [], Counter(), threading.Event()
    request = Request("adder", "", "", (pack("x", np.full((1, 1), 100, np.float32)),))

    def ask(client):
        while not done.wait(0.01):
            try:
                response = client.infer(request)
                answers.append((int(response.version), unpack(response.outputs[0]).item()))
            except TritonproofError as error:
                problems[str(error)] += 1

    with minio.triton(bucket, *POLLING) as server:
        asker = threading.Thread(target=ask, args=[server.client])
        asker.start()
        try:
            for _ in range(10):
                version = publish(bucket, varying_signature=False)
                wait_until(lambda version=version: answers and answers[-1][0] == version)
            roll_back(folder_in(bucket), None, 30, False)
            wait_until(lambda: answers[-1][0] == 10)
        finally:
            done.set()
            asker.join()
    print(f"{len(answers)} requests")
    assert not problems
    assert all(value == 100 + version for version, value in answers)


def test_xquad_gives_the_local_report_although_a_worker_is_killed(
    cluster, exported, public_data, monkeypatch
):
    monkeypatch.setattr(session, "CHUNK_EXAMPLES", 64)
    data = public_data / "xquad.en.json"
    local = tritonproof.validate("qa", data=data)
    killed = []

    def kill_a_busy_worker():
        killed.append(wait_until(lambda: [w for w in cluster.workers() if w.children()])[0])
        killed.extend(killed[0].children(recursive=True))
        killed[0].kill()

    after_first_chunk(monkeypatch, kill_a_busy_worker)
    spread = tritonproof.validate("qa", data=data, ray=cluster.address, cache=False)
    assert (spread.verdict, spread.examples) == ("pass", 1190)
    assert comparable(spread) == comparable(local)
    assert len(killed) > 1
    wait_until(lambda: not cluster.workers())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "--capture=no", *sys.argv[1:]]))
