"""Another user of the machine can read from a server that we start, and cannot control it."""

import os
import shlex
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.podman import embedded_runtime
from tests.support.publishing import publish
from tests.support.stock import added_amount
from tests.support.stranger import READING, allowed_on
from tritonproof import Spec
from tritonproof.errors import LoadRefused
from tritonproof.files import cache_folder
from tritonproof.serving import embedded
from tritonproof.serving.inside.supervisor import socket_folder
from tritonproof.serving.launchers import open_server
from tritonproof.serving.managed import ManagedServer
from tritonproof.triton.model import TritonModel
from tritonproof.workflows.serve import host

pytestmark = pytest.mark.slow
as_another_user = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become `nobody`")

SESSION = """
from tests.support.stranger import allowed_on

def test_stranger(served_model, triton_server):
    assert allowed_on(triton_server._server, "adder") == ["grpc metadata"]
"""


def installed_triton(folder, hidden_flags="no-such-flag"):
    """Return the settings for the real Triton as a binary, whose usage leaves some flags out."""
    runtime = embedded_runtime()
    embedded.write_backends(runtime, folder / "backends")
    variables = (f"{name}={runtime.environment()[name]}" for name in ("PATH", "LD_LIBRARY_PATH"))
    triton = shlex.join(["env", *variables, str(runtime.binary)])
    (folder / "tritonserver").write_text(
        "#!/bin/sh\n"
        f'[ "$1" = --help ] && {{ {triton} --help 2>&1 | grep -v {hidden_flags}; exit; }}\n'
        f'exec {triton} "$@"\n'
    )
    (folder / "tritonserver").chmod(0o755)
    return {"binary": folder / "tritonserver", "backend_directory": folder / "backends"}


@as_another_user
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_server_of_check(workshop, monkeypatch, protocol):
    seen, load = [], ManagedServer.load

    def load_and_visit(server, name, version):
        load(server, name, version)
        seen.append(allowed_on(server, name))

    monkeypatch.setattr(ManagedServer, "load", load_and_visit)
    report = tritonproof.check(workshop.model(), server={"protocol": protocol})
    assert (seen, report.verdict) == ([[f"{protocol} metadata"]], "pass")


@as_another_user
def test_server_of_a_pytest_session(pytester, monkeypatch, cache):
    monkeypatch.setenv("TRITONPROOF_CACHE", cache)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    publish(pytester.path / "model_repository")
    pytester.makepyfile(SESSION)
    spec = pytester.makefile(".yaml", spec="name: adder")
    pytester.runpytest_subprocess(f"--triton-spec={spec}", timeout=300).assert_outcomes(passed=1)


@pytest.fixture(scope="module")
def cache():
    """pytester moves the home folder, and with it the runtime."""
    return str(cache_folder("runtimes").parent)


@pytest.mark.parametrize(("binary", "poll"), [(False, False), (False, True), (True, False)])
def test_server_of_serve(root, tmp_path, binary, poll):
    publish(root)
    spec = Spec(repository=root, server=installed_triton(tmp_path) if binary else {})
    with host(spec, (), poll) as (running, server):
        assert allowed_on(server, "adder") == READING
        assert (running.models, added_amount(server.client)) == (("adder",), 1)


def test_unrestricted_server_allows_every_call_of_the_same_client(root):
    publish(root)
    with host(Spec(repository=root, server={"unrestricted": True}), (), False) as (_, server):
        allowed = allowed_on(server, "adder")
    calls = ("metadata", "load", "upload", "unload", "trace", "logging", "memory")
    assert allowed == [f"{protocol} {call}" for protocol in ("grpc", "http") for call in calls]


def test_triton_that_cannot_close_apis_takes_models_from_us_alone(root, tmp_path, caplog):
    publish(root), publish(root)
    deploy.identity_model(root, "raise ValueError('no weights here')", name="broken")
    with open_server(Spec(server=installed_triton(tmp_path, "restricted")), root) as server:
        server.load("adder")
        assert not [call for call in allowed_on(server, "adder") if "load" in call]
        assert added_amount(server.client) == 2
        with pytest.raises(LoadRefused, match="no weights here"):
            server.load("broken")
        (root / "broken/config.pbtxt").write_text("max_batch_size: many")
        with pytest.raises(LoadRefused, match="many"):
            server.load("broken")
        server.load("adder", 1)
        assert added_amount(server.client) == 1
        server.unload("adder")
        assert server.ready_versions("adder") == []
    assert "cannot close its shared-memory" in caplog.text
    assert sorted(path.name for path in (root / "adder").glob("[0-9]")) == ["1", "2"]


def test_polling_server_gets_a_broken_config_as_it_is_and_keeps_what_is_loaded(root):
    publish(root)
    with host(Spec(repository=root), (), False) as (_, server):
        server.load("adder")
        assert not [line for line in server.log.lines() if "successfully unloaded" in line]
        with (root / "adder/config.pbtxt").open("a") as config:
            config.write("\nmax_batch_sise: 3")
        with pytest.raises(tritonproof.TritonproofError, match="max_batch_sise"):
            server.load("adder")


def test_serve_keeps_its_version_through_a_later_publish(root):
    publish(root)
    with host(Spec(repository=root), (), False) as (_, server):
        publish(root)
        # Triton polls each second.
        time.sleep(2.5)
        assert added_amount(server.client) == 1


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_many_refused_loads_leave_the_server_working(root, protocol):
    publish(root)
    deploy.identity_model(root, name="broken")
    (root / "broken/config.pbtxt").write_text("max_batch_size: many")
    with open_server(Spec(server={"protocol": protocol}), root) as server:
        for _ in range(50):
            with pytest.raises(LoadRefused, match="many"):
                server.load("broken")
        server.load("adder")
        assert added_amount(server.client) == 1
        socket = socket_folder(server.log.folder.name)
        assert socket.stat().st_mode & 0o077 == 0
    assert not socket.exists()


@as_another_user
def test_triton_with_no_python_backend_starts_and_is_closed(root, tmp_path):
    publish(root)
    settings = installed_triton(tmp_path)
    (tmp_path / "backends/python").unlink()
    with open_server(Spec(server=settings), root) as server:
        assert allowed_on(server, "adder") == []
        with pytest.raises(tritonproof.EnvironmentProblem, match="cannot load 'adder'"):
            server.load("adder")


@pytest.mark.parametrize("old", [False, True])
def test_folder_of_python_environments_goes_with_its_own_server_only(root, tmp_path, old):
    # Triton unpacks a model's environment in that folder, and the model can see where.
    answer = """
    def answer(self, feed):
        (HERE / "place").write_text(os.environ["PLACE"])
        return {"y": feed["x"]}
    """
    (tmp_path / "activate").write_text("export PLACE=$BASH_SOURCE")
    with tarfile.open(tmp_path / "environment.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "activate", "bin/activate")
    path = {"string_value": str(tmp_path / "environment.tar.gz")}
    deploy.identity_model(root, answer, parameters={"EXECUTION_ENV_PATH": path})
    spec = Spec(server=installed_triton(tmp_path, "restricted") if old else {})
    with open_server(spec, root) as server:
        server.load("identity")
        TritonModel(server.client, "identity").run({"x": np.ones((1, 1), np.float32)})
        folder = Path((root / "identity/1/place").read_text()).parents[2]
        with open_server(Spec(), root):
            pass
        assert (folder.name.startswith("python_env_"), folder.exists()) == (True, True)
    assert not folder.exists()


@pytest.mark.parametrize("serves", [False, True])
def test_folder_of_the_onnx_backend_goes_too(root, serves):
    # That backend has a folder of its own, and each stub's environment says where.
    environment = root / "adder/environment.tar.gz"
    publish(root)
    (root / "activate").write_text("export PLACE=$BASH_SOURCE")
    with tarfile.open(environment, "w:gz") as archive:
        archive.add(root / "activate", "bin/activate")
    with (root / "adder/config.pbtxt").open("a") as config:
        config.write(
            f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{environment}" }} }}'
        )
    spec = Spec(repository=root)
    with host(spec, (), False) if serves else open_server(spec, root) as opened:
        (opened[1] if serves else opened).load("adder")
        children = psutil.Process().children(recursive=True)
        [place] = {child.environ().get("PLACE") for child in children} - {None}
        folder = Path(place).parents[2]
        assert (folder.name.startswith("python_env_"), folder.exists()) == (True, True)
    assert not folder.exists()
