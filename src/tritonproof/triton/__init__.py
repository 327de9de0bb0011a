"""Speak Triton's inference protocol, over gRPC or HTTP."""

from typing import TYPE_CHECKING

from tritonproof.triton.client import Client
from tritonproof.triton.endpoint import Endpoint

if TYPE_CHECKING:
    from tritonproof.triton.model import TritonModel


def connect(endpoint: Endpoint, timeout: float) -> Client:
    """Return a client for the endpoint's protocol. `timeout` is for one request, in seconds."""
    from tritonproof.triton.grpc_client import GrpcClient
    from tritonproof.triton.http_client import HttpClient

    clients: dict[str, type[GrpcClient | HttpClient]] = {"grpc": GrpcClient, "http": HttpClient}
    return clients[endpoint.protocol](endpoint, timeout)


def open_model(
    client: Client, name: str, version: int | None, most_sequences: int | None = None
) -> "TritonModel":
    """Return a model that runs from arrays to arrays, even if it streams or takes sequences.

    `most_sequences` is how many may be open at once on a server that must be spared.
    """
    from tritonproof.triton.model import TritonModel
    from tritonproof.triton.sequences import SequenceModel
    from tritonproof.triton.streams import StreamedModel

    model = TritonModel(client, name, version)
    configs = [model.config, *model.member_configs()]
    if any(each.get("model_transaction_policy", {}).get("decoupled") for each in configs):
        return StreamedModel(client, name, version)
    if any("sequence_batching" in each for each in configs):
        return SequenceModel(client, name, version, most_sequences)
    return model
