"""Triton's inference protocol, over gRPC or HTTP."""

from tritonproof.runners.triton.client import Client
from tritonproof.runners.triton.endpoint import Endpoint


def connect(endpoint: Endpoint, timeout: float) -> Client:
    from tritonproof.runners.triton.grpc_client import GrpcClient
    from tritonproof.runners.triton.http_client import HttpClient

    clients: dict[str, type[GrpcClient | HttpClient]] = {"grpc": GrpcClient, "http": HttpClient}
    return clients[endpoint.protocol](endpoint, timeout)
