"""What a server of ours is given in place of a model that cannot run here as it is written.

The repository itself is never changed.
"""

import re
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tritonproof.backends import openvino
from tritonproof.errors import EnvironmentProblem, LoadRefused
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.serving.stand_ins import StandIn
from tritonproof.spec import ServerSpec
from tritonproof.triton.config_fields import asks_for_gpu, errors_among, parameters_of
from tritonproof.triton.onnx_options import gpu_option_conflicts

_PACK = "EXECUTION_ENV_PATH"
_MAY_NEED_SUBSTITUTE = re.compile(rf"KIND_GPU|gpus|{_PACK}")


@dataclass(frozen=True)
class Substitute:
    """A changed config, and what a report must say of the change."""

    config: Config
    notes: tuple[str, ...] = ()
    # Fills a version's folder, if the model's own files are not to be served.
    write_version: Callable[[Path], None] | None = None


def substitute_for(
    folder: ModelFolder, config: Config, spec: ServerSpec, has_gpu: bool
) -> Substitute:
    """Return the model as this server can run it. With no notes, it needed no change.

    Raises LoadRefused for what a GPU would refuse, and EnvironmentProblem for a missing pack.
    """
    found = Substitute(config)
    if folder.name in spec.stand_in:
        stand_in = StandIn.of(folder, spec.stand_in[folder.name])
        note = f"'{folder.name}' was not run: {stand_in.path.name} stood in for it."
        found = Substitute(stand_in.config, (note,), stand_in.write)
    if not has_gpu and any(map(asks_for_gpu, found.config.get("instance_group", []))):
        found = _on_cpu(found, folder)
    pack = parameters_of(found.config).get(_PACK)
    if pack and _is_absent(pack, folder, spec):
        found = _without_pack(found, folder, spec)
    return found


def has_steps_to_substitute(repository: Path, spec: ServerSpec) -> bool:
    """Say whether a load request may not do. It can replace only the config of its own model."""
    if spec.stand_in:
        return True
    has_gpu = spec.chosen_launcher != "embedded" and shutil.which("nvidia-smi") is not None
    if has_gpu or spec.unrestricted:
        return False
    texts = {name: configs.read_text(repository / name) or "" for name in model_names(repository)}
    suspects = {name for name, text in texts.items() if _MAY_NEED_SUBSTITUTE.search(text)}
    if not suspects:
        return False
    return any(
        step.name != name and step.name in suspects and _may_need_substitute(step, spec)
        for name, text in texts.items()
        if "ensemble" in text
        for step, _ in members(ModelFolder(repository, name), None)
    )


def package_advice(folder: ModelFolder) -> str:
    """Say how to give a Python model its packages, and name any list of them that it has."""
    advice = "Give each package that it imports with --runtime-package, or under 'server.packages'."
    versions = [folder.version_path(version) for version in folder.served_versions()]
    for place in (*versions, folder.path, folder.root, folder.root.absolute().parent):
        if (place / "requirements.txt").is_file():
            return f"{advice} See {place / 'requirements.txt'}."
    return advice


def _may_need_substitute(folder: ModelFolder, spec: ServerSpec) -> bool:
    config = folder.config()
    pack = parameters_of(config).get(_PACK)
    wants_gpu = any(map(asks_for_gpu, config.get("instance_group", [])))
    return wants_gpu or bool(pack and _is_absent(pack, folder, spec))


def _on_cpu(found: Substitute, folder: ModelFolder) -> Substitute:
    config = found.config
    rules = {"onnxruntime": gpu_option_conflicts, "openvino": openvino.conflicts}
    backend = chosen_backend(config, folder)
    if backend in rules and (errors := errors_among(rules[backend](config))):
        raise LoadRefused(errors[0].problem)
    groups = [
        group | {"kind": "KIND_CPU", "gpus": [], "count": group.get("count", 1)}
        if asks_for_gpu(group)
        else group
        for group in config["instance_group"]
    ]
    note = f"The config of '{folder.name}' asks for a GPU. This server has none: it ran on the CPU."
    return replace(found, config=config | {"instance_group": groups}, notes=(*found.notes, note))


def _is_absent(pack: str, folder: ModelFolder, spec: ServerSpec) -> bool:
    path = Path(pack.replace("$$TRITON_MODEL_DIRECTORY", str(folder.path)))
    if spec.chosen_launcher == "docker" and not path.is_relative_to(folder.path):
        # It may lie in the image.
        return False
    # A pointer of Git LFS is a file, and no archive.
    try:
        return not (path.is_dir() or tarfile.is_tarfile(path))
    except OSError:
        return True


def _without_pack(found: Substitute, folder: ModelFolder, spec: ServerSpec) -> Substitute:
    parameters = dict(found.config["parameters"])
    pack = parameters.pop(_PACK)["string_value"]
    problem = f"'{folder.name}' runs in the packed environment {pack}, which is not here"
    if not spec.packages:
        raise EnvironmentProblem(f"{problem}. {package_advice(folder)}")
    note = f"{problem}. It ran with {', '.join(spec.packages)} instead."
    config = found.config | {"parameters": parameters}
    return replace(found, config=config, notes=(*found.notes, note))
