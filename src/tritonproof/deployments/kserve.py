"""A model on a server that speaks plain KServe v2, such as MLServer. It shows no config."""

from dataclasses import replace

import numpy as np

from tritonproof.core.deployment import Purpose, TensorConnection
from tritonproof.deployments.served import ModelConnection, ServerDeployment
from tritonproof.errors import InputError, RequestFailed
from tritonproof.serving.server import InferenceServer, Server
from tritonproof.tensors import DYNAMIC, Arrays, numpy_type
from tritonproof.triton.client import Json, Request
from tritonproof.triton.identity import is_same_host, is_same_server
from tritonproof.triton.model import TritonModel
from tritonproof.triton.wire import pack

# Metadata states no limit on a batch, so this is as far as requests go.
_MOST_ROWS = 32
_TRIAL_ROWS = 3
_TRIAL_SIZE = 32


class KServeDeployment(ServerDeployment):
    """A model on a server that lacks Triton's extension for configs."""

    server: InferenceServer

    @classmethod
    def suits(cls, server: Server) -> bool:
        if server.managed or not isinstance(server, InferenceServer):
            return False
        return "model_configuration" not in (server.metadata().get("extensions") or ())

    def connect_tensors(
        self, most_sequences: int | None = None, purpose: Purpose | None = None
    ) -> "KServeConnection":
        return KServeConnection(self.server, self.name, self.version)


class KServeConnection(ModelConnection):
    """Runs a model from arrays to arrays, by the signature in its metadata."""

    def __init__(self, server: InferenceServer, name: str, version: int | None) -> None:
        super().__init__(_PlainModel(server.client, name, version))
        about = server.metadata()
        software = f"{about.get('name', 'a KServe server')} {about.get('version', '')}"
        self.description = {
            "launcher": server.launcher_name,
            "url": server.url,
            "protocol": "kserve",
            "software": software.strip(),
        }

    def is_same_model(self, other: TensorConnection) -> bool:
        if not isinstance(other, KServeConnection) or self.name != other.name:
            return False
        if self.version and other.version and self.version != other.version:
            return False
        ours = self.model.client
        theirs = other.model.client
        if ours.endpoint.protocol != theirs.endpoint.protocol:
            # No statistics can tell one server's two ports from two servers.
            return is_same_host(ours.endpoint, theirs.endpoint)
        return is_same_server(ours, theirs, self.name, self.version)


class _PlainModel(TritonModel):
    """Its config is made from its metadata. A version is known only if the user names one."""

    def _look_up(self) -> tuple[Json, int | None]:
        asked = self._requested_version
        metadata = self.client.model_metadata(self.name, asked)
        if not (metadata.get("inputs") and metadata.get("outputs")):
            raise InputError(
                f"The metadata of '{self.name}' at {self.client.endpoint.url} lacks its inputs or "
                "outputs. Declare both there, which on MLServer is in model-settings.json."
            )
        tensors = (*metadata["inputs"], *metadata["outputs"])
        has_batch = all(_shape_of(tensor)[:1] == [DYNAMIC] for tensor in tensors)
        has_batch = has_batch and not self._changes_row_count(metadata["inputs"])
        config = {
            "name": self.name,
            "max_batch_size": _MOST_ROWS if has_batch else 0,
            "input": [_config_entry(tensor, has_batch) for tensor in metadata["inputs"]],
            "output": [_config_entry(tensor, has_batch) for tensor in metadata["outputs"]],
        }
        return config, int(asked) if asked else None

    def _changes_row_count(self, inputs: list[Json]) -> bool:
        """Send blank rows. A detector's first axis varies too, but it counts boxes."""
        tensors = []
        for tensor in inputs:
            sizes = (_TRIAL_SIZE if size == DYNAMIC else size for size in _shape_of(tensor)[1:])
            blank = np.zeros((_TRIAL_ROWS, *sizes), numpy_type(tensor["datatype"]))
            tensors.append(pack(tensor["name"], blank, tensor["datatype"]))
        request = Request(self.name, self._requested_version, "", tuple(tensors), as_json=True)
        try:
            outputs = self.client.infer(request).outputs
        except RequestFailed:
            return False
        return any(output.shape[:1] != (_TRIAL_ROWS,) for output in outputs)

    def request(self, inputs: Arrays) -> Request:
        return replace(super().request(inputs), as_json=True)


def _config_entry(tensor: Json, has_batch: bool) -> Json:
    shape = _shape_of(tensor)
    return {
        "name": tensor["name"],
        "data_type": f"TYPE_{tensor['datatype']}",
        "dims": shape[1:] if has_batch else shape,
    }


def _shape_of(tensor: Json) -> list[int]:
    return [int(size) for size in tensor.get("shape", [])]
