"""A real container engine of the test's own, and images for it that hold the real Triton.

The engine is podman, with its own storage. It runs in a network namespace that has only loopback,
so its firewall rules never touch the machine's, and it can reach no registry.
"""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import pytest

from tests.support.stock import wait_until
from tritonproof.serving import embedded
from tritonproof.serving.runtime import Runtime

# crun fails on hybrid cgroups, and podman's default limits may be above the machine's own.
_SETTINGS = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
[network]
network_config_dir = "{folder}/networks"
"""
_PATH = "/opt/tritonserver/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Podman:
    def __init__(self, folder):
        (folder / "containers.conf").write_text(_SETTINGS.format(folder=folder))
        self.address = f"unix://{folder}/socket"
        self.settings = {"CONTAINERS_CONF": str(folder / "containers.conf")}
        self.words = ["podman", *(f"--{n}={folder / n}" for n in ("root", "runroot", "tmpdir"))]
        self.service = None

    def run(self, *words, **options):
        result = subprocess.run(
            [*self.words, *map(str, words)],
            env=os.environ | self.settings,
            capture_output=True,
            text=True,
            **options,
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def import_image(self, name, root):
        with subprocess.Popen(["tar", "-cC", root, "."], stdout=subprocess.PIPE) as archive:
            self.run("import", f"--change=ENV PATH={_PATH}", "-", name, stdin=archive.stdout)

    def containers(self):
        """What the engine says of each container, running or not."""
        with closing(docker.DockerClient(self.address)) as client:
            return [each.attrs for each in client.containers.list(all=True, ignore_removed=True)]

    def beside(self, *words):
        """Start a program that uses this engine, where it can reach the published ports."""
        inherited = os.environ | self.settings
        environment = {k: v for k, v in inherited.items() if not k.startswith("DOCKER_")}
        return subprocess.Popen(
            ["nsenter", f"--net=/proc/{self.service.pid}/ns/net", *map(str, words)],
            env=environment | {"DOCKER_HOST": self.address},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


@contextmanager
def running_podman():
    if os.geteuid() != 0 or not all(map(shutil.which, ("podman", "runc", "iptables", "ip"))):
        pytest.skip("needs root, podman, runc, iptables and iproute2")
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        engine = Podman(Path(folder))
        isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        words = [*isolated, *engine.words, "system", "service", "--time=0", engine.address]
        with subprocess.Popen(words, env=os.environ | engine.settings) as engine.service:
            try:
                wait_until(lambda: Path(folder, "socket").exists() or engine.service.poll())
                assert engine.service.poll() is None, "podman did not start"
                yield engine
            finally:
                with engine.beside(*engine.words, "rm", "--all", "--force", "--time=0") as last:
                    last.communicate()
                engine.service.terminate()
                engine.service.wait()
                subprocess.run(["umount", f"{folder}/root/overlay"], capture_output=True)


def embedded_runtime():
    runtime = Runtime.locate(())
    runtime.ensure(embedded.prove)
    return runtime


def add_triton(root, runtime, packages):
    """Lay Triton out as NVIDIA's image does, with NumPy as the only entry of `packages`.

    The image's recipe is `build.py` in triton-inference-server/server, r25.12. Its native backend
    brings an ONNX Runtime that Python models cannot import, so ours keeps that package to itself.
    """
    home = root / "opt/tritonserver"
    shutil.copytree(runtime.triton_home / "bin", home / "bin")
    with tempfile.TemporaryDirectory() as folder:
        embedded.write_backends(runtime, Path(folder, "backends"))
        # The other backends' libraries are large, and are installed only when first used.
        without = shutil.ignore_patterns("library")
        shutil.copytree(Path(folder, "backends"), home / "backends", ignore=without)
    site = runtime.site_packages
    shutil.copytree(site / "onnxruntime", home / "backends/onnxruntime/onnxruntime")
    # The programs look for their libraries three folders above `bin`.
    shutil.copytree(site / "nvidia_pytriton.libs", root / "nvidia_pytriton.libs")
    for path in site.glob("numpy*"):
        shutil.copytree(path, root / packages / path.name)


def write_small_system(root):
    """Write a root file system with Triton, and this machine's shell, Python and C library."""
    runtime = embedded_runtime()
    python = runtime.interpreter
    question = "import os; print(os.path.dirname(os.__file__))"
    standard = Path(subprocess.check_output([python.executable, "-c", question], text=True).strip())
    unwanted = ("site-packages", "test", "config-*", "idlelib", "*.opt-?.pyc", "sitecustomize.py")
    shutil.copytree(
        standard, root / standard.relative_to("/"), ignore=shutil.ignore_patterns(*unwanted)
    )
    question = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = subprocess.check_output([python.executable, "-c", question], text=True).strip()
    add_triton(root, runtime, packages.lstrip("/"))

    _copy(python.executable, root / python.executable.relative_to("/"))
    for name in ("bash", "sh"):
        _copy(shutil.which(name), root / "bin" / name)
    (root / "usr/local/bin").mkdir(parents=True, exist_ok=True)
    (root / "usr/local/bin/python3").symlink_to(python.executable)
    (root / "tmp").mkdir(exist_ok=True)
    _copy(python.library, root / "usr/lib" / python.library.name)
    programs = [python.executable, python.library, root / "bin/bash", runtime.binary]
    programs += [*root.glob("opt/**/*.so"), *standard.glob("lib-dynload/*.so")]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for library in map(Path, set(re.findall(r"(/\S+) \(0x", listing))):
        if "nvidia_pytriton.libs" not in library.parts and root not in library.parents:
            _copy(library, root / library.relative_to("/"))


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
