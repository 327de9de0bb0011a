"""Which backend Triton chooses for a model, and which file that backend opens."""

from collections.abc import Iterator

from tritonproof.backends import fil
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.triton.config_fields import Conflict

ENSEMBLE = "ensemble"

# The backends that Triton's core knows by name, in the order in which it looks for their files.
_FILES = {
    "tensorflow": ("model.savedmodel", "model.graphdef"),
    "tensorrt": ("model.plan",),
    "onnxruntime": ("model.onnx",),
    "openvino": ("model.xml",),
    "pytorch": ("model.pt", "model.pt2"),
    "python": ("model.py",),
}
_BACKEND_OF_PLATFORM = {
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "tensorrt_plan": "tensorrt",
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
    ENSEMBLE: ENSEMBLE,
}


def chosen_backend(config: Config, folder: ModelFolder) -> str | None:
    """Name the backend that Triton would use: "ensemble" for one, and None if it cannot tell."""
    platform = config.get("platform")
    file = config.get("default_model_filename")
    if named := config.get("backend") or _BACKEND_OF_PLATFORM.get(platform or ""):
        return str(named)
    present = {file}
    if not platform and not file:
        first = sorted(path for path in folder.path.glob("*") if path.is_dir())[:1]
        present = {path.name for version in first for path in version.iterdir()}
    for backend, files in _FILES.items():
        if present.intersection(files):
            return backend
    # As a last resort, a model named `net.custom` goes to the backend `custom`.
    return None if platform or file else folder.name.partition(".")[2] or None


def model_files(config: Config, backend: str | None) -> tuple[str, ...]:
    """List the files of which a version must hold one. The list is empty if that is unknown."""
    usual = ("executable.popef",) if backend == "poplar" else _FILES.get(backend or "", ())
    if backend == "fil":
        usual = (fil.file_name(config),)
    # Such a runtime, or a Python model with a platform's own handler, has its own idea of files.
    if config.get("runtime") == "model.py" or (backend == "python" and config.get("platform")):
        return ()
    if not usual:
        return ()
    if file := config.get("default_model_filename"):
        usual = (file,)
    # The PyTorch backend also runs a script.
    return (*usual, "model.py") if backend == "pytorch" else usual


def backend_conflicts(config: Config, backend: str | None) -> Iterator[Conflict]:
    """Find a backend that cannot be told, or that contradicts the platform."""
    platform = config.get("platform")
    platforms = [name for name, owner in _BACKEND_OF_PLATFORM.items() if owner == backend]
    if backend is None:
        problem = f"there is no platform '{platform}'" if platform else "no backend is named"
        yield Conflict(
            f"{problem}, and the model's file does not give the backend away",
            'Name it, as in backend: "onnxruntime"',
        )
    elif platform == ENSEMBLE and config.get("backend"):
        yield Conflict("an ensemble has no backend", "Remove `backend`")
    elif platform and platforms and platform not in platforms:
        problem = f"the platform '{platform}' does not go with the {backend} backend"
        yield Conflict(problem, f'Set platform: "{platforms[0]}"')
