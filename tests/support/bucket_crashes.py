"""Break one request of publishing to a bucket, and check what is left."""

import itertools
import json
import os
import threading
from contextlib import contextmanager
from unittest.mock import patch

from tests.support import crashes
from tests.support.buckets import RESET, denied_delete, is_delete, model_objects, proxy, refusal
from tests.support.publishing import SCENARIOS as FOLDER_SCENARIOS
from tests.support.publishing import folder_in, publish
from tests.support.stock import added_amount
from tritonproof import TritonproofError
from tritonproof.buckets import client
from tritonproof.buckets.client import Bucket
from tritonproof.model_repository import bucket_storage, upkeep
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.storage import fetch, local_root, mirror_at, open_repository
from tritonproof.model_repository.writer import writing

# A "stall" holds the request while another writer takes the lease over and changes nothing, and
# then lets it through. With "overtaken", that writer also publishes.
# A "reset" ends the connection before the store has the request, and a "late reset" after.
# With "no deletes", one delete and all later ones are denied. With "kill, no deletes", the
# writer is killed. In both, the next writer may not delete either.
RESETS = ("reset", "late reset")
DENIALS = ("no deletes", "kill, no deletes")
WAYS = ("kill", "outage", "error", "lost reply", "stall", "overtaken", *RESETS, *DENIALS)
SCENARIOS = FOLDER_SCENARIOS | {"next pipeline": (1, lambda url: publish(url, staged=True))}
_CHANGE = {"first model": 1, "next version": 1, "next pipeline": 1, "rollback": -1}


def _name(scenario):
    return "other" if scenario == "second model" else "adder"


def _run(url, scenario, environment):
    os.environ.update(environment)
    bucket_storage.CLOCK_STEP_SECONDS = 0
    client.RETRIES = 1
    try:
        SCENARIOS[scenario][1](url)
    except TritonproofError as error:
        os._exit(error.exit_code)


def end_lease(url, name):
    """Cut short the lease of a writer, which saves waiting for it. Say whether there was one."""
    bucket = Bucket(url)
    key = f".tritonproof={name}=lease"
    found = bucket.read(key)
    record = json.loads(found[0]) if found else {}
    if record.get("holder"):
        bucket.write(key, json.dumps(record | {"seconds": -5}).encode())
    return bool(record.get("holder"))


def _broken_reply(how, forward):
    if how in ("lost reply", "late reset"):
        forward()
    if how in RESETS:
        return RESET
    return refusal(403 if how == "error" else 503)


def crash(minio, url, scenario, step, how, counts=lambda request: True):
    """Return False if the scenario has fewer requests that count than `step`."""
    for _ in range(SCENARIOS[scenario][0]):
        publish(url)
    numbers = itertools.count(1)
    is_killed = how.startswith("kill")
    counts = is_delete if how == "no deletes" else counts
    held = threading.Event()
    released = threading.Event()

    def meddle(request, forward):
        number = next(numbers) if counts(request) else 0
        if how == "no deletes" and number >= step:
            return denied_delete(request)
        if number < step or (number > step and not is_killed and how != "outage"):
            return forward()
        if how in ("stall", "overtaken"):
            held.set()
            released.wait()
            return forward()
        if is_killed:
            writer.kill()
        return _broken_reply(how, forward)

    after_takeover = None
    with proxy(minio, meddle) as address:
        environment = minio.environment | {"AWS_ENDPOINT_URL": address}
        writer = crashes.PROCESSES.Process(target=_run, args=(url, scenario, environment))
        writer.start()
        try:
            while writer.is_alive() and not held.wait(0.01):
                pass
            if held.is_set() and end_lease(url, _name(scenario)):
                after_takeover = _take_over(url, _name(scenario), how == "overtaken")
        finally:
            released.set()
            writer.join()
    assert writer.exitcode in (0, 2, 3, -9), "it raised an error that is not ours"
    assert writer.exitcode == 0 or how not in RESETS, "one reset threw the run away"
    if after_takeover is not None:
        assert _committed(url) == after_takeover, "it wrote after it had lost its lease"
    end_lease(url, _name(scenario))
    return next(numbers) > step


@contextmanager
def without_deletes(minio):
    def meddle(request, forward):
        return denied_delete(request) if is_delete(request) else forward()

    with proxy(minio, meddle) as address, patch.dict(os.environ, AWS_ENDPOINT_URL=address):
        yield


def assert_works_without_deletes(minio, url, scenario):
    """A role that may not delete can still publish and roll back, whatever was left."""
    with without_deletes(minio):
        folder = folder_in(url, _name(scenario))
        before = folder.current_version()
        assert publish(url, folder.name) == folder.current_version()
        if before:
            assert upkeep.roll_back(folder, before, 30, False)["to"] == folder.current_version()
        assert upkeep.verify(folder)["problems"] == []


def _take_over(url, name, and_publish):
    if and_publish:
        publish(url, name)
    else:
        with writing(folder_in(url, name), 30, False):
            pass
    return _committed(url)


def _committed(url):
    """Return every object of a model but the placeholders, which serve nothing."""
    unfinished = mirror_at(open_repository(url)).unfinished
    placeholders = {f"{name}/config.pbtxt" for name in unfinished}
    return {key: etag for key, etag in model_objects(url).items() if key not in placeholders}


def assert_sound(url, scenario, how):
    root = open_repository(url)
    for folder in upkeep.folders(root, None):
        assert upkeep.verify(folder)["problems"] == []
        assert lint(fetch(folder)) == []
    before = SCENARIOS[scenario][0]
    served = ModelFolder(root, "adder").current_version() or 0
    if how == "overtaken":
        assert served >= before + min(_CHANGE.get(scenario, 0), 0)
    else:
        assert served in (before, before + _CHANGE.get(scenario, 0))


def state_of(url):
    """Return all that decides what Triton makes of the bucket."""
    mirror = mirror_at(open_repository(url))
    served = [(each.name, each.current_version()) for each in upkeep.folders(mirror.root, None)]
    return tuple(model_objects(url)), tuple(served), tuple(sorted(mirror.unfinished))


def assert_served(minio, url):
    """Start a Triton on the bucket. Return False if a new model's placeholder needed a flag."""
    root = open_repository(url)
    new_models = [key for key in mirror_at(root).unfinished if "/" not in key]
    if not Bucket(url).objects():
        return True
    with minio.triton(url, *["--exit-on-error=false"] * bool(new_models)) as server:
        for folder in upkeep.folders(root, None):
            assert added_amount(server.client, folder.name) == folder.current_version()
        assert not any(server.ready_versions(name) for name in new_models)
    return not new_models


def assert_next_run_recovers(url, scenario):
    folder = folder_in(url, _name(scenario))
    present = folder.versions()
    version = publish(url, folder.name)
    assert version > max(present, default=0)
    assert folder.current_version() == version
    assert not mirror_at(local_root(url)).unfinished
    assert set(folder.stages().values()) <= set(folder.versions())
    assert upkeep.verify(folder)["problems"] == []
    files = ("model.onnx", "manifest.json")
    assert {key for key in model_objects(url) if key.startswith(f"{folder.name}/")} == {
        f"{folder.name}/config.pbtxt",
        *(f"{folder.name}/{each}/{file}" for each in folder.versions() for file in files),
    }
