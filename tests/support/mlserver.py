"""A real MLServer on loopback, from an environment of its own."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3

from tests.support.stock import wait_until
from tritonproof.serving.launch import Ports
from tritonproof.spec import ServerSpec

RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse

class Numbers(MLModel):
    async def predict(self, request):
        x = NumpyCodec.decode_input(request.inputs[0])
        y = eval(self.settings.parameters.extra["expression"])
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])

class Text(MLModel):
    async def predict(self, request):
        x = StringCodec.decode_input(request.inputs[0])
        y = StringCodec.encode_output("y", eval(self.settings.parameters.extra["expression"]))
        return InferenceResponse(model_name=self.name, outputs=[y])
"""


def mlserver_program():
    return shutil.which("mlserver") or shutil.which(
        Path(__file__).parents[2] / ".venv/mlserver/bin/mlserver"
    )


def write_model(root, name, expression, datatype="FP32", declared=True):
    """Write a model that gives an expression of `x`."""
    shape = [-1, 1] if datatype == "BYTES" else [-1, 4]
    settings = {
        "name": name,
        "implementation": "runtime.Text" if datatype == "BYTES" else "runtime.Numbers",
        "parameters": {"extra": {"expression": expression}},
    }
    if declared:
        settings["inputs"] = [{"name": "x", "datatype": datatype, "shape": shape}]
        settings["outputs"] = [{"name": "y", "datatype": datatype, "shape": shape}]
    (root / name).mkdir()
    (root / name / "model-settings.json").write_text(json.dumps(settings))
    (root / name / "runtime.py").write_text(RUNTIME)


@contextmanager
def running_mlserver(root):
    """Serve the models under `root`, and yield the URL of each protocol."""
    ports = Ports.choose(ServerSpec())
    settings = {"host": "127.0.0.1", "http_port": ports.http, "grpc_port": ports.grpc}
    settings |= {"parallel_workers": 0, "metrics_endpoint": None, "debug": False}
    (root / "settings.json").write_text(json.dumps(settings))
    urls = {name: f"{name}://127.0.0.1:{port}" for name, port in vars(ports).items()}
    names = [path.parent.name for path in root.glob("*/model-settings.json")]

    def is_ready():
        assert process.poll() is None, (root / "log").read_text()
        with suppress(urllib3.exceptions.HTTPError):
            places = (f"{urls['http']}/v2/models/{name}/ready" for name in names)
            return all(urllib3.request("GET", each, retries=False).status == 200 for each in places)

    with (root / "log").open("w") as log:
        process = subprocess.Popen(
            [mlserver_program(), "start", root], cwd=root, stdout=log, stderr=log
        )
    try:
        wait_until(is_ready)
        yield urls
    finally:
        process.kill()
        process.wait()
