"""A Python and a Triton that have the stand-ins for the Poplar SDK."""

import json
import shlex
import shutil
from pathlib import Path

from tritonproof.serving import embedded
from tritonproof.serving.runtime import Runtime

STAND_INS = Path(__file__).parent / "poplar_sdk"


def script(path, environment, *words):
    settings = (f"{name}={value}" for name, value in environment.items())
    path.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *settings, *map(str, words)])} "$@"\n')
    path.chmod(0o755)
    return path


def sdk_python(path, real):
    return script(path, {"PYTHONPATH": STAND_INS, "PYTHONDONTWRITEBYTECODE": 1}, real)


def poplar_server(folder, python):
    """The real Triton, with the stand-in as its `poplar` backend."""
    runtime = Runtime.locate(())
    runtime.ensure(embedded.prove)
    embedded.write_backends(runtime, folder / "backends")
    (folder / "backends/poplar").mkdir()
    shutil.copy(STAND_INS / "backend.py", folder / "backends/poplar/model.py")
    own = {key: runtime.environment()[key] for key in ("PATH", "LD_LIBRARY_PATH")}
    own["STAND_IN_IPU"] = json.dumps([str(python), str(STAND_INS / "backend.py")])
    return {
        "binary": script(folder / "triton", own, runtime.binary),
        "backend_directory": folder / "backends",
    }
