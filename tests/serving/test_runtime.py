import subprocess
import sys

import pytest

import tritonproof
from tests.support import deployments as deploy
from tritonproof import EnvironmentProblem
from tritonproof.serving import embedded, interpreter, runtime
from tritonproof.serving.runtime import Runtime


@pytest.mark.big
def test_offline_runtime_takes_packages_and_is_refused_once_it_has_numpy_2(
    root, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path / "online"))
    assert cli("provision", "--runtime-package", "six", "--download", "wheels").code == 0
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path / "offline"))
    with monkeypatch.context() as offline:
        offline.setenv("PIP_NO_INDEX", "1")
        assert cli("provision", "--runtime-package", "six", "--wheels", "wheels").code == 0
    deploy.identity_model(root, "import six")
    with tritonproof.serve(server={"packages": ["six"]}) as server:
        assert server.models == ("identity",)

    python = Runtime.locate(["six"]).folder / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    subprocess.run([*pip, "--no-deps", "numpy>=2"], check=True, capture_output=True)
    result = cli("serve", "--runtime-package", "six")
    assert (result.code, "failed its round trip" in result.err) == (3, True)


def test_wheel_with_another_hash_is_refused(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(runtime, "REQUIREMENTS", tmp_path / "pins.txt")
    runtime.REQUIREMENTS.write_text(f"six==1.16.0 --hash=sha256:{'0' * 64}\n")
    result = cli("provision")
    assert (result.code, "Expected sha256 0000" in result.err) == (3, True)
    assert not Runtime.locate([]).is_installed


@pytest.mark.parametrize(
    ("target", "value"),
    [("sys.platform", "darwin"), ("platform.libc_ver", lambda: ("glibc", "2.31"))],
)
def test_unsuitable_platform_points_to_docker_and_url(monkeypatch, target, value):
    monkeypatch.setattr(target, value)
    with pytest.raises(EnvironmentProblem, match=r"--launcher docker.*--url"):
        interpreter.require_platform()


def test_no_fitting_python_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(interpreter, "installed_pythons", list)
    with pytest.raises(EnvironmentProblem, match="put uv or micromamba on PATH"):
        interpreter.find_interpreter()


@pytest.mark.big
def test_python_is_fetched_when_none_fits(monkeypatch, tmp_path, cli):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path))
    monkeypatch.setattr(interpreter, "installed_pythons", list)
    assert cli("provision").code == 0
    assert interpreter.find_interpreter().executable.is_relative_to(tmp_path)


def test_binary_launcher_uses_the_given_server_and_backends(exported, tmp_path, monkeypatch, cli):
    ready = Runtime.locate([])
    ready.ensure(embedded.prove)
    embedded.write_backends(ready, tmp_path / "backends")
    for name in ("PATH", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, ready.environment()[name])
    result = cli(
        "validate", "qa", "--triton-binary", ready.binary, "--backend-directory", "backends"
    )
    assert (result.code, "(binary)" in result.out) == (0, True)
    assert cli("serve", "--triton-binary", "./absent").code == 3


def test_doctor_fails_only_for_what_is_needed(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    assert cli("provision").code == 0
    result = cli("doctor")
    assert (result.code, "a round trip passed" in result.out) == (0, True)
    assert "absent  Docker" in result.out
    result = cli("doctor", "--launcher", "docker")
    assert (result.code, "BROKEN  Docker" in result.out) == (3, True)
