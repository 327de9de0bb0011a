"""Speak Triton's inference protocol, over gRPC or HTTP."""

from tritonproof.triton.client import Client
from tritonproof.triton.endpoint import Endpoint


def connect(endpoint: Endpoint, timeout: float) -> Client:
    """Return a client for the endpoint's protocol. `timeout` is for one request, in seconds."""
    from tritonproof.triton.grpc_client import GrpcClient
    from tritonproof.triton.http_client import HttpClient

    clients: dict[str, type[GrpcClient | HttpClient]] = {"grpc": GrpcClient, "http": HttpClient}
    return clients[endpoint.protocol](endpoint, timeout)
