"""Find out, for `doctor`, what works on this machine and how to mend what does not."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tritonproof.errors import EnvironmentProblem, TritonproofError, first_line
from tritonproof.files import cache_folder
from tritonproof.spec import Spec

_GIB = 1 << 30
# The Python backend's regions start at 1 MiB and grow with the largest request.
_MIN_SHARED_MEMORY = 64 << 20


@dataclass(frozen=True)
class Diagnostic:
    """The result of trying one thing that the toolkit can use."""

    name: str
    works: bool
    # Whether the main job needs it.
    required: bool
    detail: str


def examine(spec: Spec) -> Iterator[Diagnostic]:
    """Try each library, server and device in turn, and say whether the spec needs it."""
    embedded = not (spec.url or spec.server.binary or spec.server.image or spec.server.launcher)
    probes: list[tuple[str, bool, Callable[[Spec], str]]] = [
        ("libraries", True, _libraries),
        ("cache folder", True, _cache),
        ("shared memory", embedded, _shared_memory),
        ("embedded Triton", embedded or spec.server.launcher == "embedded", _embedded),
        ("tritonserver binary", bool(spec.server.binary), _binary),
        ("Docker", bool(spec.server.image) or spec.server.launcher == "docker", _docker),
        ("Poplar SDK", spec.format == "popef", _poplar),
        ("code sandbox", spec.run_code, _sandbox),
        ("CUDA", spec.device != "cpu", _cuda),
    ]
    probes += [("server", True, _remote)] if spec.url and spec.server.protocol != "openai" else []
    for name, required, probe in probes:
        try:
            yield Diagnostic(name, True, required, probe(spec))
        except TritonproofError as error:
            yield Diagnostic(name, False, required, str(error))


def _libraries(_spec: Spec) -> str:
    from importlib import import_module

    names = ("torch", "transformers", "onnx", "onnxscript", "onnxruntime")
    try:
        return ", ".join(f"{name} {import_module(name).__version__}" for name in names)
    except (ImportError, OSError) as error:
        raise EnvironmentProblem(f"{first_line(error)}. Install tritonproof again.") from error


def _cache(_spec: Spec) -> str:
    folder = cache_folder("scratch").parent
    free = shutil.disk_usage(folder).free
    if free < _GIB:
        raise EnvironmentProblem(
            f"{folder} has only {free >> 20} MiB free, and exports are built there. "
            "Free some, or set TRITONPROOF_CACHE."
        )
    return f"{folder}, {free / _GIB:.0f} GiB free"


def _shared_memory(_spec: Spec) -> str:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free < _MIN_SHARED_MEMORY:
        raise EnvironmentProblem(
            f"/dev/shm has {free >> 20} MiB free. In a container, start it with --shm-size=1g."
        )
    return f"/dev/shm has {free >> 20:,} MiB free"


def _embedded(spec: Spec) -> str:
    from tritonproof.serving.embedded import prove
    from tritonproof.serving.runtime import Runtime

    runtime = Runtime.locate(spec.server.packages)
    python = f"Python {runtime.interpreter.version}"
    if not runtime.is_installed:
        return f"can run on {python}; it is set up on first use, or by `tritonproof provision`"
    prove(runtime)
    return f"a round trip passed, on {python} and ONNX Runtime {runtime.version_of('onnxruntime')}"


def _binary(spec: Spec) -> str:
    from tritonproof.serving import binary

    binary.launcher(spec.server)
    return str(shutil.which(spec.server.binary or "tritonserver"))


def _docker(_spec: Spec) -> str:
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as engine:
            return f"engine {engine.version()['Version']}"
    except (docker.errors.DockerException, OSError) as error:
        raise EnvironmentProblem(
            "No engine answers. For --launcher docker, start one or set DOCKER_HOST."
        ) from error


def _poplar(spec: Spec) -> str:
    from tritonproof.runners.poplar.sdk import find_python

    python, versions = find_python(spec.poplar_python)
    return f"poptorch {versions['poptorch']} under {python}"


def _sandbox(_spec: Spec) -> str:
    from tritonproof.sandbox.bubblewrap import Sandbox

    Sandbox(timeout=10, memory_mb=1024)
    return "bubblewrap ran a program"


def _cuda(spec: Spec) -> str:
    import torch

    from tritonproof.runners.torch_runner import require_device

    device = "cuda" if spec.device == "cpu" else spec.device
    require_device(device)
    return str(torch.cuda.get_device_name(device))


def _remote(spec: Spec) -> str:
    from tritonproof.serving.server import attach

    with attach(spec.url or "", spec.server) as server:
        return f"Triton {server.metadata().get('version')} at {server.url}"
