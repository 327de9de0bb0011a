"""The Dockerfile, built by podman on a Debian system that holds the real Triton.

It downloads a system and torch. TRITONPROOF_TEST_BUILD_FLAGS holds more flags for `podman build`,
such as the volumes that bring in a mirror's certificates and pip's settings.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.podman import add_triton, embedded_runtime, running_podman

PROJECT = Path(__file__).parents[2]
BASE = "localhost/debian-triton:1"

pytestmark = pytest.mark.big


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    runtime = embedded_runtime()
    if not shutil.which("debootstrap") or runtime.interpreter.version != "3.11":
        pytest.skip("needs debootstrap, and an embedded server on Debian 12's Python 3.11")
    root = tmp_path_factory.mktemp("debian")
    with running_podman() as engine:
        packages = "--include=python3-pip,libpython3.11"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
        add_triton(root, runtime, "usr/local/lib/python3.11/dist-packages")
        # Neither NVIDIA's image nor Graphcore's keeps pip out of the system's Python.
        (root / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
        engine.import_image(BASE, root)
        shutil.rmtree(root)
        yield engine


def build(podman, target, base_argument):
    flags = shlex.split(os.environ.get("TRITONPROOF_TEST_BUILD_FLAGS", ""))
    flags += [f"--target={target}", f"--build-arg={base_argument}={BASE}", f"--tag={target}"]
    podman.run("build", "--network=host", "--pull-never", "--layers=false", *flags, PROJECT)


def in_image(podman, image, *words):
    flags = ["--rm", "--network=none", "--shm-size=1g", f"--volume={Path.cwd()}:/job"]
    return podman.run("run", *flags, image, *words)


def test_nvidia_target_builds_and_checks_models(podman, workshop, root):
    build(podman, "nvidia", "TRITON_IMAGE")
    for name, model in (("qa", workshop.model()), ("gpt2", workshop.tiny("gpt2"))):
        shutil.copytree(model, name)
        report = in_image(podman, "nvidia", "check", f"./{name}", "--launcher", "binary")
        assert report.startswith("PASS"), report
        assert (root / name / "1/manifest.json").exists()
    assert not podman.containers()


def test_poplar_target_builds_and_plans_an_export(podman, workshop):
    build(podman, "poplar", "POPLAR_IMAGE")
    shutil.copytree(workshop.model(), "qa")
    words = ["tritonproof", "export", "./qa", "--format", "popef", "--stages", "2", "--dry-run"]
    assert "layers 2-3, head" in in_image(podman, "poplar", *words)
