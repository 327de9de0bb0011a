"""Graphcore's Poplar backend, which is built for Triton 21.05 and speaks gRPC alone."""

import os
from pathlib import Path

from tritonproof.errors import EnvironmentProblem
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.runners.poplar.sdk import SDK_VARIABLE
from tritonproof.spec import ServerSpec

PLUGIN = "libtriton_poplar.so"
_INSTALLED = Path("/opt/triton/lib")


def is_needed(server: ServerSpec, repository: Path) -> bool:
    configs = (ModelFolder(repository, name).config() for name in model_names(repository))
    return bool(server.poplar_sdk) or any(config.get("backend") == "poplar" for config in configs)


def backend_files(server: ServerSpec) -> dict[str, Path]:
    """What belongs in `<backends>/poplar`. Empty if no SDK was named or enabled."""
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
