"""The Docker launcher, in what needs a registry, a GPU or an IPU. test_podman.py has the rest."""

import os
import tempfile

import pytest

import tritonproof
from tests.support.deployments import write_config
from tests.support.docker_engine import CANNOT_CREATE, running_engine
from tritonproof.serving import poplar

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


def test_image_is_pulled_and_gpus_are_asked_for(engine, root, cli):
    write_config(root / "m", {"backend": "python"})
    result = cli("serve", "--image", IMAGE, "--gpus", "0,1")
    assert "2 of 2 layers" in result.err
    assert (result.code, CANNOT_CREATE in result.err) == (3, True)
    settings = engine.created[-1]
    assert settings["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] == ["0", "1"]


def test_container_for_ipus_gets_what_graphcores_launcher_gives(
    engine, root, tmp_path, monkeypatch, cli
):
    """gc-docker's source is not public. These are the `docker run` flags that its users publish.

    The network, IPC, RDMA and IPUoF flags are those of `tools/dockerfile/Dockerfile.ipu` in
    PaddlePaddle/Paddle. The PCIe devices are those that `gc-docker --echo` is quoted to print.
    """
    devices = ["infiniband", "ipu0", "ipu0_ex", "ipu0_mailbox", "ipu0_mem"]
    for name in (*devices, "ipuof.conf", "libtriton_poplar.so"):
        (tmp_path / name).touch()
    (tmp_path / "poplar-1/lib").mkdir(parents=True)
    monkeypatch.setattr(poplar, "_DEVICES", tmp_path)
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(tmp_path / "poplar-1"))
    monkeypatch.setenv("IPUOF_CONFIG_PATH", "ipuof.conf")
    write_config(root / "m", {"backend": "poplar"})
    cli("serve", "--image", IMAGE)
    settings = engine.created[-1]
    host = settings["HostConfig"]
    assert (host["NetworkMode"], host["IpcMode"], host["CapAdd"]) == ("host", "host", ["IPC_LOCK"])
    assert host["Ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    assert [each["PathOnHost"] for each in host["Devices"]] == [f"{tmp_path}/{n}" for n in devices]
    assert f"IPUOF_CONFIG_PATH={tmp_path}/ipuof.conf" in settings["Env"]
    mounts = [mount for mount in host["Mounts"] if not mount["Target"].endswith("/polled")]
    assert {mount["Target"]: mount["Source"] for mount in mounts} == {
        "/models": str(root),
        str(root): str(root),
        f"{tmp_path}/ipuof.conf": f"{tmp_path}/ipuof.conf",
        "/opt/tritonserver/backends/poplar/libtriton_poplar.so": f"{tmp_path}/libtriton_poplar.so",
        "/opt/tritonserver/backends/poplar/lib": f"{tmp_path}/poplar-1/lib",
    }


def test_users_folder_of_ipuof_configs_is_mounted_and_a_wrong_path_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("IPUOF_CONFIG_PATH", raising=False)
    (tmp_path / ".ipuof.conf.d").mkdir()
    [(inside, outside)] = poplar.fabric_settings()[1].items()
    assert (str(inside), outside) == ("/etc/ipuof.conf.d", tmp_path / ".ipuof.conf.d")
    monkeypatch.setenv("IPUOF_CONFIG_PATH", "absent.conf")
    with pytest.raises(tritonproof.EnvironmentProblem, match=r"absent\.conf, which does not exist"):
        poplar.fabric_settings()


def test_pull_that_fails_half_way_is_an_environment_problem(engine, exported, cli):
    engine.pull_error = "no space left on device"
    result = cli("serve", "--image", IMAGE)
    assert (result.code, engine.pull_error in result.err) == (3, True)


def test_no_engine_points_to_another_launcher(exported, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    result = cli("serve", "--launcher", "docker")
    assert (result.code, "--launcher embedded" in result.err) == (3, True)


@pytest.mark.skipif(
    not os.environ.get("TRITONPROOF_TEST_IMAGE"),
    reason="needs a Docker engine, and a Triton image named in TRITONPROOF_TEST_IMAGE",
)
def test_real_engine_and_native_backend(exported):
    image = os.environ["TRITONPROOF_TEST_IMAGE"]
    tritonproof.validate("qa", server={"image": image}).assert_passed()
