"""Python models on an installed Triton whose Python has only NumPy, as NVIDIA's image has."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import tritonproof
from tests.support import deployments as deployed
from tests.support.podman import embedded_runtime
from tritonproof.decoding import wheels
from tritonproof.serving.wheels import fetch_wheels


@pytest.fixture
def stock(tmp_path, monkeypatch):
    """Returns the `server` settings, and the site-packages folder of that server's Python."""
    runtime = embedded_runtime()
    python = tmp_path / "python"
    subprocess.run([runtime.interpreter.executable, "-m", "venv", "--without-pip", python])
    [site] = python.glob("lib/*/site-packages")
    for path in runtime.site_packages.glob("numpy*"):
        (site / path.name).symlink_to(path)
    monkeypatch.setenv("PATH", f"{python / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", runtime.environment()["LD_LIBRARY_PATH"])
    return {"binary": runtime.binary, "backend_directory": runtime.triton_home / "backends"}, site


@pytest.mark.slow
def test_carried_wheels_stand_in_for_a_missing_package_and_for_another_release(stock, deploy):
    server, site = stock
    deploy("gpt2")
    (site / "tokenizers.py").write_text("raise ImportError('this release does not work')")
    (site / "tokenizers-9.dist-info").mkdir()
    (site / "tokenizers-9.dist-info/METADATA").write_text("Name: tokenizers\nVersion: 9\n")
    tritonproof.validate("m", server=server).assert_passed()


@pytest.mark.slow
def test_model_with_no_wheels_loads_with_the_advice_that_it_gets(stock, deploy):
    server, site = stock
    shutil.rmtree(deploy("gpt2") / "1/wheels")
    installed = sorted(site.iterdir())
    with (
        pytest.raises(tritonproof.EnvironmentProblem, match=r"onnxruntime.*\n.*--runtime-package"),
        tritonproof.serve("m", server=server),
    ):
        pass
    with tritonproof.serve("m", server=server | {"packages": wheels.CARRIED}) as running:
        assert running.models == ("m",)
    assert sorted(site.iterdir()) == installed


def test_package_that_cannot_be_installed_is_named(stock, root, cli, monkeypatch):
    deployed.identity_model(root)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    result = cli("serve", "--triton-binary", stock[0]["binary"], "--runtime-package", "six<0")
    assert (result.code, "Cannot install six<0" in result.err) == (3, True)


@pytest.mark.slow
def test_export_with_no_index_warns_and_goes_on(workshop, root, cli, monkeypatch):
    monkeypatch.setenv("TRITONPROOF_CACHE", "cache")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    result = cli("export", workshop.tiny("gpt2"), "--name", "m", "--triton-release", "24.10")
    assert (result.code, (root / "m/1/wheels").exists()) == (0, False)
    assert "will carry no wheels" in result.err
    assert "do not fit the Python of Triton 24.10" in result.err


@pytest.mark.parametrize(("minor", "fitting"), [(10, 1), (11, 2), (12, 2), (13, 1)])
def test_each_python_takes_only_wheels_that_it_can_load(monkeypatch, minor, fitting):
    """NVIDIA's image has Ubuntu 24.04's Python 3.12 from r24.11 on, by the server's build.py."""
    carried = fetch_wheels()
    monkeypatch.setattr(wheels, "sys", SimpleNamespace(version_info=SimpleNamespace(minor=minor)))
    assert sum(map(wheels._fits, carried)) == fitting
