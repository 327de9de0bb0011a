import gc
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and two test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# A shell starts a background job with Ctrl-C ignored, and the programs under test would inherit it.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# As on the command line, which says why.
gc.set_threshold(200_000)

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

pytest_plugins = ["pytester"]

PUBLIC_DATA = Path(__file__).parents[2] / "shared/data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchvision") and not find_spec("torchvision"):
        pytest.skip("needs torchvision; run scripts/test-torchvision")


@pytest.fixture(scope="session")
def workshop(tmp_path_factory, worker_id):
    from tests.support.models import Workshop

    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "workshop"
    # .ci/run names one folder for all its runs, so that each model is traced once.
    folder = Path(os.environ.get("TRITONPROOF_TEST_WORKSHOP", folder))
    folder.mkdir(exist_ok=True)
    return Workshop(folder)


@pytest.fixture(autouse=True)
def _shared_traces(request, workshop, monkeypatch):
    """Tracing takes most of an export's time, and many tests export the same tiny model."""
    from tests.support.traces import traced_once

    for exporter in () if request.node.get_closest_marker("big") else ("onnx", "generation"):
        name = f"tritonproof.exporters.{exporter}.traced"
        monkeypatch.setattr(name, partial(traced_once, workshop))


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Keep the collector from walking all of torch and transformers, many times in each test."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def kept_modules():
    modules = {}
    yield modules
    sys.modules.update(modules)


@pytest.fixture
def pytester(kept_modules, pytester):
    """Pytest's own forgets what a test imported, and torch cannot be imported a second time."""
    yield pytester
    kept_modules.update(sys.modules)


@pytest.fixture
def root(tmp_path):
    """Where the default repository is, not yet made."""
    return tmp_path / "model_repository"


@pytest.fixture
def in_process(monkeypatch):
    """For tests of the engine's logic, to which a server adds only the time that it takes."""
    from tests.support.in_process import serve_in_process

    serve_in_process(monkeypatch)


@pytest.fixture
def exported(workshop, root):
    """The default repository, with our export of the tiny BERT as 'qa'."""
    return Path(shutil.copytree(workshop.repository(), root))


@pytest.fixture
def deploy(workshop, root):
    """Puts a tiny model's export in the default repository, as 'm'."""
    return lambda kind, **options: shutil.copytree(workshop.export_of(kind, **options), root) / "m"


@pytest.fixture(scope="session")
def minio():
    from tests.support import buckets

    if not buckets.minio_program():
        pytest.skip("needs MinIO, which .ci/run installs")
    with buckets.running_minio() as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of an empty repository on MinIO, with the AWS_* variables set to reach it."""
    from tritonproof.model_repository import bucket_storage

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    # Only a Triton that polls the bucket needs this wait.
    monkeypatch.setattr(bucket_storage, "CLOCK_STEP_SECONDS", 0)
    return minio.new_url()


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("TRITONPROOF_PUBLIC_DATA", PUBLIC_DATA))
    if not folder.is_dir():
        pytest.skip("needs the public data sets; see TRITONPROOF_PUBLIC_DATA in docs/status.md")
    return folder


@dataclass
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """The real entry point, in this process, which saves importing torch each time."""
    from tritonproof.cli import main
    from tritonproof.progress import log

    def run(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["tritonproof", *map(str, arguments)])
            patch.setattr(main.signal, "signal", lambda *_: None)
            for name in ("handlers", "level", "propagate"):
                patch.setattr(log, name, [] if name == "handlers" else getattr(log, name))
            with pytest.raises(SystemExit) as ended:
                main.main()
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        return Finished(ended.value.code or 0, out, err)

    return run
