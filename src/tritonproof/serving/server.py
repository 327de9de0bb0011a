"""Gives access to a running Triton, whoever started it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tritonproof.errors import RequestFailed
from tritonproof.runners.generation import GenerationDefaults, Generator
from tritonproof.runners.triton_generator import open_generator
from tritonproof.spec.servers import ConnectionSpec
from tritonproof.triton import connect
from tritonproof.triton.client import Client, unreachable
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.model import TritonModel

_BACKEND_OF_PLATFORM = {"onnxruntime_onnx": "onnxruntime"}


class Server:
    """A server that someone else runs, which is only read from and sent inference.

    A managed server extends this with loading, resetting and a log.
    """

    managed = False
    launcher_name = "remote"
    onnxruntime: str | None = None

    def __init__(self, client: Client) -> None:
        self.client = client
        self.backends: dict[str, str] = {}
        self.notes: list[str] = []

    @property
    def url(self) -> str:
        """The server's address, with no credentials."""
        return self.client.endpoint.url

    def load(self, name: str, version: int | None = None) -> None:
        """Load a model or raise LoadRefused, if the server is ours to control."""

    def reset(self, name: str) -> bool:
        """Clear any state that the model has gathered, and say whether that could be done."""
        return False

    def log_tail(self) -> str:
        """Return the end of the server's log, if it is ours to read."""
        return ""

    def generator(
        self, name: str, version: int | None, defaults: GenerationDefaults
    ) -> tuple[Generator, dict[str, Any], int | None]:
        """Return a client for a generating model, the server's description, and the version."""
        model = TritonModel(self.client, name, version)
        generator = open_generator(model, defaults)
        return generator, self.describe(model), model.version

    def describe(self, model: TritonModel) -> dict[str, Any]:
        """Return what a report says of the server and of how it runs this model."""
        members = model.member_configs()
        names = (
            m.get("backend") or _BACKEND_OF_PLATFORM.get(m.get("platform", ""), "") for m in members
        )
        groups = [group for member in members for group in member.get("instance_group", [])]
        on_gpu = any(group.get("kind") == "KIND_GPU" for group in groups)
        return {
            "launcher": self.launcher_name,
            "url": self.url,
            "triton": self.client.server_metadata().get("version"),
            "backends": [self.backends.get(n, f"{n} backend") for n in dict.fromkeys(names)],
            "device": "cuda" if on_gpu else "cpu",
            "tf32": _tf32_setting(members) if on_gpu else "off",
        }


def _tf32_setting(members: list[dict[str, Any]]) -> str:
    accelerators = [
        accelerator
        for member in members
        for accelerator in member.get("optimization", {})
        .get("execution_accelerators", {})
        .get("gpu_execution_accelerator", [])
    ]
    settings = {accelerator.get("parameters", {}).get("use_tf32") for accelerator in accelerators}
    return {frozenset("0"): "off", frozenset("1"): "on"}.get(frozenset(settings), "backend default")


@contextmanager
def attach(url: str, spec: ConnectionSpec, flag_prefix: str = "") -> Iterator[Server]:
    """Connect to a running Triton, and fail early if nothing answers."""
    endpoint = parse_url(url, spec, flag_prefix)
    with closing(connect(endpoint, spec.request_timeout)) as client:
        try:
            client.server_metadata()
        except RequestFailed as error:
            raise unreachable(endpoint, str(error)) from error
        yield Server(client)
