"""The objects that the fixtures hand to a test."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytest

from tritonproof.pytest_plugin.failures import plainly
from tritonproof.pytest_plugin.session_repository import SessionRepository
from tritonproof.reports.report import BENCHMARK_ONLY, Report
from tritonproof.serving.managed import ManagedServer
from tritonproof.serving.server import InferenceServer, Server
from tritonproof.spec import Spec
from tritonproof.tasks import open_task
from tritonproof.tensors import Arrays
from tritonproof.triton.client import Client
from tritonproof.triton.model import TritonModel
from tritonproof.workflows import targets


class ServedModel:
    """A model that is loaded on the session's server."""

    def __init__(self, name: str, deployment: SessionRepository, benchmark_only: bool) -> None:
        self.name = name
        self._deployment = deployment
        self._benchmark_only = benchmark_only

    def __repr__(self) -> str:
        return f"<ServedModel {self.name}>"

    @property
    def spec(self) -> Spec:
        """Return the model's spec, with the session's repository and server filled in."""
        return self._deployment.spec(self.name)

    def validate(self, **options: Any) -> Report:
        """Compare the model with its reference, and return the report.

        Options are keys of a spec. In benchmark-only mode, this skips the test.
        """
        __tracebackhide__ = True
        if self._benchmark_only:
            pytest.skip(BENCHMARK_ONLY)
        with plainly():
            return self._deployment.validate(self.name, options)

    def benchmark(self, **options: Any) -> Report:
        """Measure the model under load. Options are keys of a spec's `benchmark` section."""
        with plainly():
            return self._deployment.benchmark(self.name, options)

    def infer(self, inputs: Mapping[str, Any]) -> Arrays:
        """Send one request and return its outputs, both under the server's own tensor names."""
        with plainly(), self._deployment.server() as server:
            server.load(self.name, self.spec.model_version)
            model = TritonModel(_client_of(server), self.name, self.spec.model_version)
            return model.run({name: np.asarray(values) for name, values in inputs.items()})


class TritonServer:
    """The session's Triton server. Its address is `url`."""

    def __init__(self, deployment: SessionRepository) -> None:
        with deployment.server() as server:
            self._server = server
        self.url = server.url

    def log(self) -> str:
        """Return the end of the server's log, or '' if the session did not start it."""
        return (
            "\n".join(self._server.log.lines()) if isinstance(self._server, ManagedServer) else ""
        )


def open_client(deployment: SessionRepository) -> Any:
    """Return a tritonclient gRPC client for the session's server, with its TLS and headers."""
    from tritonclient.grpc import InferenceServerClient, InferenceServerClientPlugin

    with deployment.server() as server:
        if isinstance(server, ManagedServer):
            return InferenceServerClient(server.grpc_address)
        endpoint = _client_of(server).endpoint
    if endpoint.protocol != "grpc":
        pytest.fail(
            "triton_client speaks gRPC. Give a grpc:// URL, or use served_model.infer().", False
        )

    class Headers(InferenceServerClientPlugin):  # type: ignore[misc]
        def __call__(self, request: Any) -> None:
            request.headers.update(endpoint.headers)

    client = InferenceServerClient(
        endpoint.address,
        ssl=endpoint.secure,
        root_certificates=endpoint.ca,
        private_key=endpoint.key,
        certificate_chain=endpoint.certificate,
    )
    client.register_plugin(Headers())
    return client


def load_reference(name: str, deployment: SessionRepository) -> Any:
    """Load the torch reference of the named model, on the device that its spec gives."""
    spec, _ = targets.resolve(name, deployment.spec(name))
    if spec.model is None:
        pytest.fail(f"'{name}' has no reference. Add 'reference:' to its spec.", pytrace=False)
    task = open_task(spec)
    return task.load().to(spec.device)


def _client_of(server: Server) -> Client:
    if not isinstance(server, InferenceServer):
        pytest.fail("An OpenAI-compatible server takes no tensors. Use its own client.", False)
    return server.client
