"""Describe the code and the machine that a `check` runs on, without importing any of it."""

import os
import platform
import sys
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from tritonproof.core.results import Json
from tritonproof.files import sha256_of
from tritonproof.serving.runtime import Runtime
from tritonproof.spec import Spec
from tritonproof.workflows.passes.sources import Unhashable

# Those that read the data, compute an answer, or write the export.
_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "sentence_transformers", "peft", "timm"),
    *("numpy", "PIL", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "torchvision", "safetensors"),
    *("sentencepiece", "soundfile", "soxr", "datasets", "pyarrow", "tritonclient"),
)
# The variables that steer those libraries' arithmetic start like this.
_VARIABLES = (
    *("OMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "TORCH_", "PYTORCH_", "TRANSFORMERS_", "ORT_"),
    *("OPENBLAS_", "NPY_", "LD_"),
)
_CPU_FIELDS = ("model name", "flags", "CPU implementer", "CPU part", "Features")


def describe_machine() -> Json:
    """Return all of the surroundings that could change a verdict. Raises Unhashable."""
    if any(group.startswith("tritonproof.") for group in entry_points().groups):
        raise Unhashable
    # A program that has imported the library may have changed a model's class, or registered one.
    if has_imported_models():
        raise Unhashable
    return {
        "tritonproof": _own_code(),
        "python": sys.version,
        "libraries": _libraries(),
        "cpu": _cpu(),
        "variables": {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)},
    }


def has_imported_models() -> bool:
    """Say whether the calling program has imported torch or transformers."""
    return "torch" in sys.modules or "transformers" in sys.modules


def _own_code() -> list[str]:
    """A checkout changes without a new version."""
    files = sorted(Path(__file__).parents[2].rglob("*"))
    kept = (path for path in files if path.is_file() and "__pycache__" not in path.parts)
    return [version("tritonproof"), *map(sha256_of, kept)]


def _libraries() -> dict[str, str | None]:
    """A RECORD lists a hash of each file, and so tells two builds of one version apart."""
    infos = [info for folder in sys.path for info in sorted(Path(folder).glob("*.*-info"))]
    records = [info / "RECORD" for info in infos]
    installed = {record.parents[1].absolute() for record in records if record.is_file()}
    for name in _LIBRARIES:
        found = find_spec(name)
        # A library that runs from a checkout may have been edited.
        if found and found.origin and installed.isdisjoint(Path(found.origin).parents[:2]):
            raise Unhashable
    return {str(record): sha256_of(record) if record.is_file() else None for record in records}


def describe_runtime(spec: Spec) -> list[str]:
    """Return what tells the embedded server's installation from any other."""
    runtime = Runtime.locate(spec.server.packages)
    records = sorted(runtime.site_packages.glob("*.dist-info/RECORD"))
    return [str(runtime.folder), *map(sha256_of, records)]


def _cpu() -> list[object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    kinds = sorted({line for line in lines if line.partition(":")[0].strip() in _CPU_FIELDS})
    return [platform.machine(), platform.libc_ver(), len(os.sched_getaffinity(0)), kinds]
