"""Publishing to a real MinIO keeps the promises of a folder."""

import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from urllib.parse import unquote

import pytest
from obstore.store import S3Store

from tests.support import bucket_crashes
from tests.support.buckets import RESET, copy_into, model_objects, proxy, refusal
from tests.support.publishing import folder_in, publish
from tests.support.stock import added_amount, wait_until
from tritonproof import EnvironmentProblem, InputError
from tritonproof.buckets.client import Bucket
from tritonproof.model_repository.lease import Lease
from tritonproof.model_repository.writer import writing
from tritonproof.serving.access import POLLING
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.serve import host

PROJECT = Path(__file__).parents[2]


def test_every_repo_command_works_on_a_bucket(bucket, cli):
    def repo(*words):
        result = cli("repo", *words, "--repository", bucket, "--json")
        return result.code, json.loads(result.out)

    for _ in range(3):
        publish(bucket)
    assert repo("rollback", "adder")[1]["to"] == 2
    assert repo("list")[1]["models"][0]["current"] == 2
    assert repo("prune", "--keep", 0)[1]["models"][0]["removed"] == [1, 3]
    assert set(model_objects(bucket)) == {
        "adder/config.pbtxt",
        "adder/2/manifest.json",
        "adder/2/model.onnx",
    }
    assert (repo("verify")[0], repo("lint")[0], publish(bucket)) == (0, 0, 4)
    Bucket(bucket).write("adder/4/model.onnx", b"changed")
    assert (repo("verify")[0], repo("lint")[0]) == (1, 1)
    assert (
        f"{bucket} has no model 'addr'" in cli("repo", "list", "addr", "--repository", bucket).err
    )
    assert list(Path().iterdir()) == []


def test_hand_edit_is_never_lost_even_if_made_under_the_lease(bucket):
    publish(bucket), publish(bucket)
    store = Bucket(bucket)
    edited = store.read("adder/config.pbtxt")[0] + b"# tuned on Friday\n"
    folder = folder_in(bucket)
    with writing(folder, 1, overwrite_config=True) as writer:
        store.write("adder/config.pbtxt", edited)
        # This write reads the bucket again, which must not make the edit look like ours.
        writer.record(folder.manifest(2).model_copy(update={"verdict": "pass"}))
        with pytest.raises(EnvironmentProblem, match="Someone else changed"):
            writer.activate(folder.manifest(1))
    with pytest.raises(InputError, match=f"{bucket}/adder/config.pbtxt has lines"):
        publish(bucket)
    assert publish(bucket, overwrite=True) == 3
    assert b"# tuned on Friday" in store.read("adder/config.pbtxt.edited-2")[0]


def test_lease_outlasts_its_term_while_its_holder_lives(bucket, monkeypatch, caplog):
    monkeypatch.setenv("TRITONPROOF_LEASE_SECONDS", "1")
    caplog.set_level(logging.INFO, "tritonproof")
    with writing(folder_in(bucket), 1, False):
        locked = pytest.raises(EnvironmentProblem, match=f"after 3 s, by process {os.getpid()} ")
        with locked, writing(folder_in(bucket), 3, False):
            pass
        assert f"Waiting for process {os.getpid()} " in caplog.text
    assert publish(bucket) == 1


def test_takeover_from_a_writer_that_died_between_writes_touches_no_model(bucket):
    publish(bucket), publish(bucket, staged=True)
    store, key = Bucket(bucket), ".tritonproof=adder=lease"
    folder = folder_in(bucket)
    with writing(folder, 1, False) as writer:
        writer.record(folder.manifest(2).model_copy(update={"verdict": "pass"}))
        left_by_a_kill = store.read(key)[0]
    store.write(key, left_by_a_kill)
    before = model_objects(bucket)
    assert bucket_crashes.end_lease(bucket, "adder")
    with writing(folder_in(bucket), 1, False):
        assert model_objects(bucket) == before


def test_takeover_from_the_first_release_shuts_out_any_write(bucket):
    publish(bucket)
    before = model_objects(bucket)
    record = {"format_version": 1, "holder": "process 1", "seconds": -5, "settled": False}
    Bucket(bucket).write(".tritonproof=adder=lease", json.dumps(record).encode())
    with writing(folder_in(bucket), 1, False):
        changed = {key for key, etag in model_objects(bucket).items() if etag != before[key]}
    assert changed == {"adder/config.pbtxt", "adder/1/manifest.json"}


@pytest.mark.parametrize("header", ["if-match", "if-none-match"])
def test_store_that_ignores_a_condition_is_not_written_to(minio, bucket, monkeypatch, header):
    def ignoring(request, forward):
        if request.command == "PUT" and header in request.headers:
            return 200, [("ETag", '"1"'), ("Content-Length", "0")], b""
        return forward()

    with proxy(minio, ignoring) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(EnvironmentProblem, match="ignores conditions"):
            publish(bucket)
        assert Bucket(bucket).objects() == {}


def test_failed_first_upload_leaves_no_model_behind(minio, bucket, monkeypatch):
    def denying(request, forward):
        is_denied = request.command == "PUT" and request.path.endswith("manifest.json")
        return refusal(403) if is_denied else forward()

    with proxy(minio, denying) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(InputError, match="denied"):
            publish(bucket)
        assert model_objects(bucket) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "how"), [("first model", "kill"), ("rollback", "stall")])
def test_broken_request_loses_nothing(minio, bucket, scenario, how):
    # benchmarks/crashes.py breaks every request of every scenario, with a real Triton.
    for step in itertools.count(2, 4):
        url = minio.new_url()
        if not bucket_crashes.crash(minio, url, scenario, step, how):
            break
        bucket_crashes.assert_sound(url, scenario, how)
        bucket_crashes.assert_next_run_recovers(url, scenario)
    assert step > 12


def test_read_that_gets_no_answer_is_tried_again(minio, bucket, monkeypatch):
    Bucket(bucket).write("key", b"content")
    numbers, done = itertools.count(), threading.Event()

    def silent_once(_request, forward):
        if next(numbers) == 0:
            done.wait(30)
        return forward()

    with proxy(minio, silent_once) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        monkeypatch.setattr("tritonproof.buckets.client.REQUEST_SECONDS", 2)
        assert Bucket(bucket).read("key")[0] == b"content"
        done.set()
    assert next(numbers) > 1


def test_stage_whose_config_arrives_after_a_takeover_is_taken_back(minio, bucket):
    def writes_config(request):
        return request.command == "PUT" and request.path.endswith("stage1/config.pbtxt")

    # The first such write is the placeholder.
    assert bucket_crashes.crash(minio, bucket, "next pipeline", 2, "stall", writes_config)
    assert not any("stage" in key for key in model_objects(bucket))


@pytest.mark.slow
@pytest.mark.parametrize("taken_over", [True, False])
def test_writer_that_is_stopped_past_its_lease_commits_nothing(bucket, taken_over):
    publish(bucket)
    script = (
        "import os, signal, sys\n"
        "from tests.support.publishing import publish\n"
        "from tritonproof.model_repository.bucket_storage import BucketStorage\n"
        "from tritonproof.spec.locations import BucketUrl\n"
        "add = BucketStorage.add_folder\n"
        "def add_and_stop(*arguments):\n"
        "    add(*arguments); print(flush=True); os.kill(os.getpid(), signal.SIGSTOP)\n"
        "BucketStorage.add_folder = add_and_stop\n"
        "publish(BucketUrl(sys.argv[1]))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, bucket],
        cwd=PROJECT,
        env=os.environ | {"TRITONPROOF_LEASE_SECONDS": "2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as stopped:
        stopped.stdout.readline()
        try:
            if taken_over:
                assert publish(bucket) == 3
            else:
                threading.Event().wait(2.5)
            before = model_objects(bucket)
        finally:
            stopped.send_signal(signal.SIGCONT)
        assert "The lease on 'adder'" in stopped.communicate()[1]
    assert model_objects(bucket) == before
    assert folder_in(bucket).current_version() == (3 if taken_over else 1)


@pytest.mark.slow
def test_polling_triton_stays_ready_and_loads_no_half_of_a_new_model(minio, bucket, monkeypatch):
    publish(bucket)
    seen = []

    def pausing(request, forward):
        # The model's file is there by now, and would load.
        if request.command == "PUT" and request.path.endswith("other/1/manifest.json"):
            wait_until(lambda: "".join(server.log.lines()).count("unfinished") > 2)
            ready = f"http://127.0.0.1:{server.ports.http}/v2/health/ready"
            seen.append((server.ready_versions("other"), urllib.request.urlopen(ready).status))
        return forward()

    with minio.triton(bucket, *POLLING) as server, proxy(minio, pausing) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        publish(bucket, "other")
        assert seen == [([], 200)]
        wait_until(lambda: server.ready_versions("other") == [1])
        assert added_amount(server.client, "other") == 1


@pytest.mark.slow
def test_serve_follows_the_bucket_when_it_polls(bucket):
    publish(bucket)
    script = (
        "from tests.support.publishing import publish\n"
        "from tritonproof.spec.locations import BucketUrl\n"
        f"publish(BucketUrl('{bucket}')), publish(BucketUrl('{bucket}'), 'other')"
    )
    with host(load_spec(None, {"repository": bucket}), (), poll=True) as (_, server):
        assert added_amount(server.client) == 1
        subprocess.run([sys.executable, "-c", script], cwd=PROJECT, check=True)
        wait_until(lambda: [server.ready_versions(n) for n in ("adder", "other")] == [[2], [1]])
        assert (added_amount(server.client), added_amount(server.client, "other")) == (2, 1)


def test_denied_prune_loses_nothing_and_blocks_nothing(minio, bucket, cli):
    publish(bucket), publish(bucket)
    before = model_objects(bucket)
    with bucket_crashes.without_deletes(minio):
        denied = cli("repo", "prune", "--keep", 0, "--repository", bucket)
        assert (denied.code, "s3:DeleteObject" in denied.err) == (2, True)
        assert model_objects(bucket) == before
        assert cli("repo", "rollback", "adder", "--repository", bucket).code == 0
        assert publish(bucket) == 3
    assert (publish(bucket), folder_in(bucket).versions()) == (4, [1, 2, 3, 4])


@pytest.mark.parametrize("scenario", ["first model", "next version", "next pipeline"])
def test_leftovers_that_may_not_be_deleted_wait_for_a_writer_that_may(minio, bucket, scenario):
    def uploads_manifest(request):
        return request.command == "PUT" and request.path.endswith("manifest.json")

    assert bucket_crashes.crash(minio, bucket, scenario, 1, "kill", uploads_manifest)
    bucket_crashes.assert_works_without_deletes(minio, bucket, scenario)
    # Triton would not start beside a placeholder.
    configs = [key for key in model_objects(bucket) if key.endswith("config.pbtxt")]
    assert not any(b"unfinished" in Bucket(bucket).read(key)[0] for key in configs)
    bucket_crashes.assert_next_run_recovers(bucket, scenario)


@pytest.mark.parametrize("how", bucket_crashes.RESETS)
@pytest.mark.parametrize("ending", ["=lease", "config.pbtxt"])
def test_reset_of_a_conditional_write_costs_no_run(minio, bucket, ending, how):
    def counts(request):
        return request.command == "PUT" and unquote(request.path).endswith(ending)

    assert bucket_crashes.crash(minio, bucket, "rollback", 1, how, counts)
    assert folder_in(bucket).current_version() == 1


def test_lease_outlasts_a_renewal_of_which_no_reply_came(minio, bucket, monkeypatch):
    monkeypatch.setattr("tritonproof.buckets.client.RETRIES", 0)
    cut_off = threading.Event()

    def losing_replies(_request, forward):
        reply = forward()
        return RESET if cut_off.is_set() else reply

    with proxy(minio, losing_replies) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        lease = Lease(Bucket(bucket), folder_in(bucket))
        with lease.held(0):
            cut_off.set()
            with pytest.raises(EnvironmentProblem, match="no answer"):
                lease.renew()
            cut_off.clear()
            lease.renew()
        assert not bucket_crashes.end_lease(bucket, "adder")


def add_markers(url):
    """Store an empty object for each folder, as the S3 console and s3fs do."""
    folders = {str(folder) for key in model_objects(url) for folder in Path(key).parents[:-1]}
    for folder in folders:
        path = f"{url.bucket}/{url.prefix}/{folder}"
        S3Store(path, client_options={"allow_http": True}).put("", b"")
    assert folders <= Bucket(url).objects().keys()


@pytest.mark.parametrize("half_pruned", [False, True])
def test_prune_deletes_folder_markers_too(bucket, cli, half_pruned):
    publish(bucket, staged=True), publish(bucket)
    store = Bucket(bucket)
    store.write("adder/1/steps/code.py", b"pass")
    files = [key for key in model_objects(bucket) if "/1/" in key or "stage" in key]
    add_markers(bucket)
    if half_pruned:
        for key in files:
            store.delete(key)
    assert cli("repo", "prune", "--keep", 0, "--repository", bucket).code == 0
    assert cli("repo", "verify", "--repository", bucket).code == 0
    assert {key for key in store.objects() if not key.startswith(".")} == {
        "adder",
        "adder/config.pbtxt",
        "adder/2",
        "adder/2/manifest.json",
        "adder/2/model.onnx",
    }


@pytest.mark.parametrize("name", ["a+b", "a@b"])
def test_name_that_triton_cannot_load_from_this_store_is_refused(bucket, root, name):
    with pytest.raises(InputError, match="--name a-b"):
        publish(bucket, name)
    assert Bucket(bucket).objects() == {}
    publish(root, name)
    copy_into(bucket, root)
    assert publish(bucket, name) == 2
