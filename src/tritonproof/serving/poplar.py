"""Find Graphcore's Poplar backend, and what a container needs to reach IPUs.

That backend is built for Triton 21.05, which speaks gRPC alone.
"""

import os
from pathlib import Path

from tritonproof.errors import EnvironmentProblem, InputError
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.runners.poplar.sdk import SDK_VARIABLE
from tritonproof.spec import ServerSpec

PLUGIN = "libtriton_poplar.so"
_INSTALLED = Path("/opt/triton/lib")
_DEVICES = Path("/dev")
_CONFIG_VARIABLE = "IPUOF_CONFIG_PATH"
_CONFIG_FOLDER = Path("/etc/ipuof.conf.d")


def is_needed(server: ServerSpec, repository: Path) -> bool:
    """Return whether the spec names a Poplar SDK, or a model in the repository uses IPUs."""
    configs = (ModelFolder(repository, name).config() for name in model_names(repository))
    return bool(server.poplar_sdk) or any(config.get("backend") == "poplar" for config in configs)


def require_backend(export_format: str, server: ServerSpec) -> None:
    """Refuse to serve an export for IPUs on a server that cannot have their backend."""
    if export_format == "popef" and server.chosen_launcher == "embedded":
        raise InputError(
            "The embedded Triton has no Poplar backend. Give --triton-binary or --image."
        )


def backend_files(server: ServerSpec) -> dict[str, Path]:
    """Return what belongs in `<backends>/poplar`, or nothing if no SDK is named or enabled."""
    enabled = os.environ.get(SDK_VARIABLE)
    sdk = server.poplar_sdk or (Path(enabled).parent if enabled else None)
    if sdk is None:
        return {}
    poplar = (
        Path(enabled)
        if enabled and not server.poplar_sdk
        else min(sdk.glob("poplar-*"), default=sdk)
    )
    plugins = (place / PLUGIN for place in (sdk, _INSTALLED))
    plugin = next((path for path in plugins if path.is_file()), None)
    if plugin is None or not (poplar / "lib").is_dir():
        raise EnvironmentProblem(
            f"{sdk} lacks {PLUGIN}, or Poplar's lib folder. "
            "Give the folder of an unpacked Poplar SDK with --poplar-sdk."
        )
    return {PLUGIN: plugin, "lib": poplar / "lib"}


def devices() -> list[Path]:
    """Return the devices of PCIe IPUs, and the RDMA devices that reach IPUs over the fabric."""
    return sorted([*_DEVICES.glob("infiniband"), *_DEVICES.glob("ipu[0-9]*")])


def fabric_settings() -> tuple[dict[str, str], dict[Path, Path]]:
    """Return the variables and files that tell Poplar which IPUs of a pod it may use.

    The files map each place in a container to the path on this machine that belongs there.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith("IPUOF_")}
    if named := variables.get(_CONFIG_VARIABLE):
        path = Path(named).absolute()
        if not path.exists():
            raise EnvironmentProblem(
                f"{_CONFIG_VARIABLE} names {path}, which does not exist. Change it or unset it."
            )
        return variables | {_CONFIG_VARIABLE: str(path)}, {path: path}
    folders = [f for f in (Path.home() / ".ipuof.conf.d", _CONFIG_FOLDER) if f.is_dir()]
    return variables, {_CONFIG_FOLDER: folders[0]} if folders else {}
