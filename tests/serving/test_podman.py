"""The Docker launcher on a real engine, with an image whose Python has only NumPy."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import deployments as deployed
from tests.support import stranger
from tests.support.podman import running_podman, write_small_system
from tests.support.stock import wait_until
from tests.support.upgrade import script, vectors
from tritonproof.serving.packages import embedded_pins
from tritonproof.serving.script_lines import PATH_FILE

IMAGE = "localhost/triton:1"
# Lifting that limit takes a capability that CI machines lack. test_container.py sees it asked for.
WITHOUT_LOCKED_MEMORY = """
from tritonproof.cli.main import main
from tritonproof.serving import container

real = container._command
container._command = lambda image, folder, settings: real(image, folder, settings | {"ulimits": []})
main()
"""
AS_AN_OLD_RELEASE = """
from tritonproof.cli.main import main
from tritonproof.serving import container

container.lacking_flags = lambda _: {"--grpc-restricted-protocol", "--http-restricted-api"}
main()
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    with running_podman() as engine:
        with tempfile.TemporaryDirectory() as root:
            write_small_system(Path(root))
            engine.import_image(IMAGE, root)
        yield engine


@pytest.fixture
def podman(engine):
    yield engine
    assert engine.containers() == []


def finish(podman, *arguments):
    with podman.beside(sys.executable, "-m", "tritonproof", *arguments) as process:
        text = "".join(process.communicate(timeout=280))
    assert "Traceback" not in text
    return process.returncode, text


@contextmanager
def serving(podman, *flags, program=("-m", "tritonproof")):
    with podman.beside(sys.executable, *program, "serve", "--image", IMAGE, *flags) as process:
        try:
            assert process.stdout.readline().startswith("Serving"), process.communicate()
            yield process
        finally:
            process.terminate()


def allowed_to_a_stranger(podman, container):
    if published := container["HostConfig"]["PortBindings"]:
        ports = [published[f"{port}/tcp"][0]["HostPort"] for port in (8001, 8000)]
    else:
        flags = dict(word.partition("=")[::2] for word in container["Args"])
        ports = [flags["--grpc-port"], flags["--http-port"]]
    arguments = (container["State"]["Pid"], *ports, "identity")
    with podman.beside(sys.executable, stranger.__file__, *arguments) as client:
        return json.loads(client.communicate(timeout=120)[0])


def test_check_passes_in_a_container(podman, workshop, exported):
    code, text = finish(podman, "check", workshop.model(), "--name", "qa", "--image", IMAGE)
    assert (code, f"docker {IMAGE}" in text) == (0, True), text


def test_generating_model_passes_on_a_python_with_only_numpy(podman, deploy):
    deploy("gpt2")
    question = "import importlib.metadata as m; print(*(each.name for each in m.distributions()))"
    installed = podman.run("run", "--rm", "--network=none", IMAGE, "python3", "-c", question)
    assert installed.split() == ["numpy"]
    code, text = finish(podman, "validate", "m", "--image", IMAGE)
    assert code == 0, text


def test_failed_load_is_the_models_failure_with_tritons_reason(podman, root):
    deployed.identity_model(root, "raise ValueError('no weights today')")
    code, text = finish(podman, "serve", "identity", "--image", IMAGE)
    assert (code, "no weights today" in text) == (1, True), text


def test_missing_image_is_an_environment_problem(podman, root):
    deployed.identity_model(root)
    code, text = finish(podman, "serve", "--image", "localhost/absent:1")
    assert (code, "cannot provide localhost/absent:1" in text) == (3, True), text


def test_container_is_confined_and_ctrl_c_removes_it(podman, root):
    deployed.identity_model(root)
    with serving(podman) as process:
        [container] = podman.containers()
        assert allowed_to_a_stranger(podman, container) == stranger.READING
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    host = container["HostConfig"]
    mounts = {Path(each["Source"]).name: each["RW"] for each in container["Mounts"]}
    assert mounts == dict.fromkeys([root.name, "polled", "lines", "coverage", PATH_FILE], False)
    assert {binding["HostIp"] for [binding] in host["PortBindings"].values()} == {"127.0.0.1"}
    assert host["ShmSize"] == 1 << 30


def test_old_triton_in_a_container_takes_models_from_us_alone(podman, root):
    deployed.identity_model(root)
    with serving(podman, program=("-c", AS_AN_OLD_RELEASE)):
        allowed = allowed_to_a_stranger(podman, *podman.containers())
    assert "grpc metadata" in allowed
    assert not [call for call in allowed if "load" in call]


def test_container_is_removed_after_sigkill_and_only_our_orphans_are_swept(podman, root, tmp_path):
    deployed.identity_model(root)
    for name, folder in (("orphan", tmp_path / "gone"), ("foreign", "/no/such/cache/run")):
        labels = [f"tritonproof.host={socket.gethostname()}", f"tritonproof.folder={folder}"]
        flags = [f"--name={name}", "--network=none", *(f"--label={each}" for each in labels)]
        podman.run("create", *flags, IMAGE, "sh")
    with serving(podman) as process:
        assert len(podman.containers()) == 2
        process.kill()
    wait_until(lambda: [each["Name"] for each in podman.containers()] == ["/foreign"])
    podman.run("rm", "foreign")


def test_runtime_package_reaches_the_containers_python(podman, root, monkeypatch):
    deployed.identity_model(root, "import six")
    code, text = finish(podman, "serve", "identity", "--image", IMAGE)
    assert (code, "--runtime-package" in text) == (3, True), text
    # The engine's network has no index, so the wheels are fetched beforehand.
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest=wheels"]
    subprocess.run([*pip, "six", embedded_pins()["numpy"].split()[0]], check=True)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "wheels")
    monkeypatch.setenv("TRITONPROOF_CACHE", "cache")
    with serving(podman, "identity", "--runtime-package", "six"):
        assert len(podman.containers()) == 1


def test_container_for_ipus_shares_the_network_but_listens_on_loopback(podman, root, tmp_path):
    deployed.identity_model(root)
    (tmp_path / "sdk/poplar-1/lib").mkdir(parents=True)
    (tmp_path / "sdk/libtriton_poplar.so").touch()
    with serving(podman, "--poplar-sdk", "sdk", program=("-c", WITHOUT_LOCKED_MEMORY)):
        [container] = podman.containers()
        with podman.beside("ss", "--listening", "--tcp", "--numeric", "--no-header") as listing:
            addresses = [line.split()[3] for line in listing.stdout]
        assert allowed_to_a_stranger(podman, container) == stranger.READING
        for kind in ("net", "ipc"):
            inside = Path(f"/proc/{container['State']['Pid']}/ns/{kind}")
            assert inside.samefile(f"/proc/{podman.service.pid}/ns/{kind}")
    assert addresses
    assert all("127.0.0.1" in address for address in addresses)


def test_lines_of_a_script_are_counted_in_a_container(podman, root):
    script("m", "x", "def unused(self):\n    return 'never'")(root)
    Path("judge.py").write_text("def build():\n    return lambda x: x")
    flags = ("--reference", "judge.py:build", "--data", vectors("x.npz"), "--image", IMAGE)
    code, text = finish(podman, "validate", "m", *flags, "--report-dir", "out")
    line = (root / "m/1/model.py").read_text().splitlines().index("        return 'never'") + 1
    assert code == 0, text
    report = json.loads(Path("out/report.json").read_text())
    assert report["coverage"]["scripts"]["m/1/model.py"][-1] == line
