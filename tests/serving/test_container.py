import json
import os
import socket
import subprocess
import sys
import tempfile

import pytest

import tritonproof
from tests.support.deployments import write_config
from tests.support.docker_engine import running_engine
from tests.support.stock import wait_until
from tritonproof.serving import container
from tritonproof.serving.launch import Launch, Ports
from tritonproof.spec import ServerSpec

IMAGE = "example/triton:1"


@pytest.fixture
def engine(monkeypatch):
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, running_engine(f"{folder}/socket") as engine:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        monkeypatch.setenv("DOCKER_CONFIG", folder)
        monkeypatch.delenv("DOCKER_TLS_VERIFY", raising=False)
        monkeypatch.delenv("DOCKER_CERT_PATH", raising=False)
        yield engine


def test_container_is_pulled_confined_used_and_removed(engine, exported, cli):
    result = cli("validate", "qa", "--image", IMAGE, "--gpus", "0,1")
    assert (result.code, f"docker {IMAGE}" in result.out) == (0, True)
    assert "2 of 2 layers" in result.err
    [host] = [settings["HostConfig"] for settings in engine.created]
    assert [(m["Source"], m["ReadOnly"]) for m in host["Mounts"]] == [(str(exported), True)]
    assert {binding["HostIp"] for [binding] in host["PortBindings"].values()} == {"127.0.0.1"}
    assert (host["ShmSize"], host["DeviceRequests"][0]["DeviceIDs"]) == (1 << 30, ["0", "1"])
    assert not engine.containers


def test_container_for_ipus_gets_the_sdks_backend(engine, root, tmp_path, monkeypatch):
    (tmp_path / "poplar-1/lib").mkdir(parents=True)
    (tmp_path / "libtriton_poplar.so").touch()
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(tmp_path / "poplar-1"))
    monkeypatch.setenv("IPUOF_VIPU_API_HOST", "pod")
    write_config(root / "m", {"backend": "poplar"})
    launcher = container.launcher(ServerSpec(image=IMAGE))
    settings = json.loads(launcher.command(Launch(root, Ports(1, 2), tmp_path, ())).words[-1])
    assert [mount["Target"].rpartition("backends/")[2] for mount in settings["mounts"][1:]] == [
        "poplar/libtriton_poplar.so",
        "poplar/lib",
    ]
    assert (settings["environment"], launcher.has_http(root)) == (
        {"IPUOF_VIPU_API_HOST": "pod"},
        False,
    )


def test_refusal_in_a_container_comes_from_its_log(engine, exported):
    (exported / "qa/config.pbtxt").write_text("max_batch_size: many")
    report = tritonproof.validate("qa", server={"image": IMAGE})
    assert (report.verdict, report.diagnosis["stage"]) == ("fail", "config")


def test_pull_that_fails_half_way_is_an_environment_problem(engine, exported, cli):
    engine.pull_error = "no space left on device"
    result = cli("serve", "--image", IMAGE)
    assert (result.code, engine.pull_error in result.err) == (3, True)


def test_no_engine_points_to_another_launcher(exported, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    result = cli("serve", "--launcher", "docker")
    assert (result.code, "--launcher embedded" in result.err) == (3, True)


def test_container_is_removed_after_sigkill_and_only_our_orphans_are_swept(
    engine, exported, tmp_path
):
    for name, folder in (("orphan", tmp_path / "gone"), ("not ours", "/no/such/cache/run")):
        labels = {"tritonproof.host": socket.gethostname(), "tritonproof.folder": str(folder)}
        engine.containers[name] = {"Labels": labels}
    command = [sys.executable, "-m", "tritonproof", "serve", "--image", IMAGE]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as serving:
        assert serving.stdout.readline().startswith(b"Serving qa")
        serving.kill()
    wait_until(lambda: list(engine.containers) == ["not ours"])


@pytest.mark.skipif(
    not os.environ.get("TRITONPROOF_TEST_IMAGE"),
    reason="needs a Docker engine, and a Triton image named in TRITONPROOF_TEST_IMAGE",
)
def test_real_engine_and_native_backend(exported):
    image = os.environ["TRITONPROOF_TEST_IMAGE"]
    tritonproof.validate("qa", server={"image": image}).assert_passed()
