"""A deployment in this process, for tests of the engine's own logic. It is no Triton.

It runs one ONNX file, or the `answer` of a script from `deployments`. It merges no requests, and
has no ensembles, sequences or rules for a config.
"""

import sys
import threading
from contextlib import contextmanager
from importlib.metadata import version as library_version
from types import ModuleType

import numpy as np
import pytest

from tritonproof import deployments
from tritonproof.core.deployment import ServingConfig, TensorConnection
from tritonproof.deployments.served import ServerDeployment
from tritonproof.errors import RequestFailed
from tritonproof.formats.onnx.runner import OnnxRunner
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.serving import launchers
from tritonproof.serving.server import Server
from tritonproof.tensors import DYNAMIC, bytes_of, is_text
from tritonproof.triton.model import signature_of


class InProcessServer(Server):
    managed = True
    url = "in process"

    def __init__(self, repository):
        super().__init__()
        self.repository = repository
        self.libraries["onnxruntime"] = library_version("onnxruntime")
        self.loaded = {}

    @classmethod
    @contextmanager
    def start(cls, _launcher, repository, _spec):
        yield cls(repository)

    def load(self, name, version=None):
        folder = ModelFolder(self.repository, name)
        version = version or folder.current_version()
        path = folder.version_path(version)
        is_script = folder.config().get("backend") == "python"
        run = _script(path / "model.py") if is_script else OnnxRunner(path / "model.onnx").run
        self.loaded[name] = (version, run)

    def reset(self, name):
        self.load(name, self.loaded[name][0])
        return True


class InProcessDeployment(ServerDeployment):
    @classmethod
    def suits(cls, server):
        return isinstance(server, InProcessServer)

    def connect_tensors(self, most_sequences=None, purpose=None):
        return InProcessConnection(self.server, self.name)


class InProcessConnection(TensorConnection):
    def __init__(self, server, name):
        self._server = server
        self._one_at_a_time = threading.Lock()
        self.name = name
        self.version = server.loaded[name][0]
        self.settings = ModelFolder(server.repository, name).config()
        self.signature = signature_of(self.settings)
        self.config = ServingConfig(batches=bool(self.signature.max_batch_size))
        self.description = {"software": "a test", "url": server.url, "device": "cpu"}

    def run(self, inputs):
        for info in self.signature.inputs:
            shape = inputs[info.name].shape
            sizes = zip(info.shape, shape, strict=False)
            if len(shape) != len(info.shape) or any(a not in (DYNAMIC, b) for a, b in sizes):
                raise RequestFailed(f"unexpected shape for input '{info.name}'")
        with self._one_at_a_time:
            outputs = self._server.loaded[self.name][1](inputs)
        return {info.name: outputs[info.name] for info in self.signature.outputs}


def _script(path):
    namespace = {"__file__": str(path)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("unused"))
        exec(path.read_text(), namespace)
    model = namespace["TritonPythonModel"]()
    model.initialize({})

    def run(inputs):
        feed = {
            name: np.array(bytes_of(a), object).reshape(a.shape) if is_text(a) else a.copy()
            for name, a in inputs.items()
        }
        try:
            with np.errstate(all="ignore"):
                [outputs] = model.answer_all([feed])
        except Exception as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from error
        return {name: array.copy() for name, array in outputs.items()}

    return run


def serve_in_process(monkeypatch):
    """Put this deployment in the place of every server that a command would start."""
    monkeypatch.setattr(launchers, "ManagedServer", InProcessServer)
    kinds = (InProcessDeployment, *deployments.DEPLOYMENTS)
    monkeypatch.setattr(deployments, "DEPLOYMENTS", kinds)
