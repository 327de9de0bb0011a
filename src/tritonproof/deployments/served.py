"""What every deployment on a real server shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import version as library_version

from tritonproof.core.deployment import Deployment
from tritonproof.serving.server import Server


class ServerDeployment(Deployment, ABC):
    """One model on a server that we started, or that someone else runs."""

    def __init__(self, server: Server, name: str, version: int | None) -> None:
        self.server = server
        self.name = name
        self.version = version
        self.managed = server.managed

    @classmethod
    @abstractmethod
    def suits(cls, server: Server) -> bool:
        """Say whether the server speaks this kind's protocol."""

    @property
    def notes(self) -> Sequence[str]:
        return self.server.notes

    def load(self) -> None:
        self.server.load(self.name, self.version)

    def reset(self) -> bool:
        return self.server.reset(self.name)

    def log_tail(self) -> str:
        return self.server.log_tail()

    def shares_library(self, library: str) -> bool:
        return self.server.libraries.get(library) == library_version(library)
