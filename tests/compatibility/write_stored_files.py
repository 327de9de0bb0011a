"""Have a release write one of each file that users keep, and pack them for test_stored_files.py.

Run it from a checkout of that release, with its `src` and its root on PYTHONPATH:

    python write_stored_files.py EMPTY_FOLDER stored-0.1.0-5c94867.tar.xz

It needs MinIO on PATH. stored-0.1.0.tar.xz is from an earlier build of 0.1.0, which wrote version 1
of each format, and holds only what `run_release` writes.

The files are changed only to take this machine's paths and name out. PLACEHOLDER stands for the
folder in which they were written. The PopEF executable, which comes from that release's stand-in
for the Poplar SDK, loses its debug records, and its manifest gets the new hash.
"""

import hashlib
import io
import json
import os
import shutil
import socket
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

PLACEHOLDER = "/STORED"

SPEC = """\
spec_version: 1
name: classifier
model: ./weights
data: {source: reviews.csv, columns: {text: review}}
golden: classifier-golden.json
margin: 0.98
limits: {max_length: 24, padding: [right, left]}
triton_release: 24.10
triton_config: {max_batch_size: 4}
benchmark: {clients: 1, request_types: sync, window: 0.1, max_windows: 3}
"""
SUITE = """\
defaults: {limit: 2}
models:
  - classifier.yaml
  - model: ./language-model
    name: generator
    tags: [nightly]
"""
REVIEWS = "review,label\nThe bakery opens at six.,POSITIVE\nIt rained all day.,NEGATIVE\n"
FORECASTER = """\
import torch


class Forecaster(torch.nn.Module):
    def forward(self, reading, level):
        next_level = 0.75 * level + 0.25 * reading.tanh()
        return {"forecast": 2 * next_level, "next_level": next_level}


def build():
    readings = torch.linspace(-2, 2, 8).reshape(4, 2)
    return Forecaster(), {"reading": readings, "level": torch.zeros(4, 2)}
"""
FORECASTER_SPEC = """\
name: forecaster
model: forecaster.py:build
repository: more_models
state: {level: next_level}
limits: {max_length: 8}
"""


def unpack(archive, folder):
    """Put an archive's files in a folder, as if they had been written there."""
    with tarfile.open(archive) as tar:
        for entry in tar:
            path = folder / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar.extractfile(entry).read())
    replace_in_files(folder, PLACEHOLDER, str(folder))


def replace_in_files(folder, old, new):
    """Replace a path in the JSON files under `folder`, and in the index of each saved case."""
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    for path in folder.rglob("*.npz"):
        with np.load(path) as case:
            entries = dict(case)
        index = entries["index"]
        if old in str(index):
            np.savez(path, **entries | {"index": np.array(str(index).replace(old, new))})


def save_models(here):
    from tests.support import zoo

    zoo.KINDS["sentiment"][1].update(hidden_size=8, intermediate_size=8, num_hidden_layers=2)
    zoo.KINDS["gpt2"][1].update(n_embd=8, n_layer=1, n_positions=128)
    zoo.VOCABULARY_SIZE = 270
    zoo.save(here / "weights", "sentiment", seed=0)
    zoo.save(here / "retrained", "sentiment", seed=1)
    zoo.save(here / "language-model", "gpt2", seed=0)
    zoo.save(here / "other-language-model", "gpt2", seed=1)


def carry_no_wheels(cache):
    """A generating version would carry 59 MB of them. Where pip finds none, it carries none."""
    from tritonproof.files import cache_folder

    (cache / "runtimes").symlink_to(cache_folder("runtimes"))
    os.environ.update(TRITONPROOF_CACHE=str(cache), PIP_NO_INDEX="1", PIP_FIND_LINKS=str(cache))


def run_release(here):
    import tritonproof
    from tests.exporters.test_popef import STAND_INS, script

    Path("classifier.yaml").write_text(SPEC)
    Path("suite.yaml").write_text(SUITE)
    Path("reviews.csv").write_text(REVIEWS)
    tritonproof.check("classifier.yaml", update_golden=True).assert_passed()
    tritonproof.validate("classifier.yaml", report_dir="passed").assert_passed()
    tritonproof.bench("classifier.yaml", report_dir="baseline").assert_passed()
    tritonproof.export("./retrained", name="classifier", triton_config={"max_batch_size": 8})
    assert tritonproof.validate("classifier.yaml", report_dir="failed").verdict == "fail"
    tritonproof.export("./weights", name="staged", stages=2, limits={"max_length": 24})

    options = {"name": "generator", "limit": 2, "task_options": {"max_new_tokens": 4}}
    options |= {"golden": "generator-golden.json", "update_golden": True, "report_dir": "generated"}
    tritonproof.check("./language-model", **options).assert_passed()

    python = script(here / "python", {"PYTHONPATH": STAND_INS}, sys.executable)
    options = {"format": "popef", "poplar_python": python, "stages": 2, "sequence_length": 16}
    tritonproof.export("./weights", name="compiled", repository="ipu_repository", **options)
    python.unlink()


def run_later_features():
    import tritonproof

    more = {"repository": "more_models"}
    raw = {"name": "raw", "interface": "raw", "limits": {"max_length": 24}, "limit": 2}
    tritonproof.check("./weights", **raw, **more).assert_passed()
    Path("forecaster.py").write_text(FORECASTER)
    Path("forecaster.yaml").write_text(FORECASTER_SPEC)
    tritonproof.check("forecaster.yaml").assert_passed()

    options = {"limit": 2, "task_options": {"max_new_tokens": 4}, **more}
    tritonproof.export("./other-language-model", name="generator", **options)
    options |= {"reference": "./language-model", "report_dir": "misgenerated"}
    assert tritonproof.validate("generator", **options).verdict == "fail"
    shutil.rmtree("other-language-model")


def write_to_a_bucket(here):
    """Keep a bucket's objects after two exports, and its lease as it is while a writer holds it."""
    import tritonproof
    from tests.support.buckets import running_minio
    from tritonproof.buckets.client import Bucket
    from tritonproof.model_repository.layout import ModelFolder
    from tritonproof.model_repository.lease import Lease

    with running_minio() as minio:
        os.environ.update(minio.environment)
        url = minio.new_url()
        for model in ("./weights", "./retrained"):
            tritonproof.export(model, name="classifier", repository=url)
        bucket = Bucket(url)
        for key in bucket.objects():
            (here / "bucket" / key).parent.mkdir(parents=True, exist_ok=True)
            (here / "bucket" / key).write_bytes(bucket.read(key)[0])
        with Lease(bucket, ModelFolder(here / "bucket", "classifier")).held(1):
            held = bucket.read(".tritonproof=classifier=lease")[0].decode()
    (here / "held-lease.json").write_text(held.replace(socket.gethostname(), "build-host"))


def remove_what_nothing_reads(here):
    for folder in ("passed", "baseline", "failed", "generated", "misgenerated"):
        for path in Path(folder).iterdir():
            if path.name not in ("report.json", "case-1.npz", "benchmark.csv"):
                path.unlink()
    for cache in list(here.rglob("__pycache__")):
        shutil.rmtree(cache)


def strip_executable(version):
    executable = version / "executable.popef"
    old = executable.read_bytes()
    mark, facts, graph = old.split(b"\n", 2)
    facts = json.loads(facts)
    facts["options"]["cache"] = PLACEHOLDER
    stripped = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(graph)) as source, zipfile.ZipFile(stripped, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))
    new = b"\n".join([mark, json.dumps(facts).encode(), stripped.getvalue()])
    executable.write_bytes(new)
    manifest = version / "manifest.json"
    hashes = (hashlib.sha256(content).hexdigest() for content in (old, new))
    manifest.write_text(manifest.read_text().replace(*hashes))


def pack(here, archive):
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(path for path in here.rglob("*") if path.is_file()):
            entry = tarfile.TarInfo(str(path.relative_to(here)))
            entry.size = path.stat().st_size
            tar.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    here, archive = (Path(word).absolute() for word in sys.argv[1:])
    os.chdir(here)
    save_models(here)
    with tempfile.TemporaryDirectory() as cache:
        carry_no_wheels(Path(cache))
        run_release(here)
        run_later_features()
        write_to_a_bucket(here)
        replace_in_files(here, cache, "/CACHE")
    remove_what_nothing_reads(here)
    strip_executable(here / "ipu_repository/compiled/1")
    replace_in_files(here, str(here), PLACEHOLDER)
    pack(here, archive)
