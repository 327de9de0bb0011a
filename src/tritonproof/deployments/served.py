"""What every deployment on a real server shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version as library_version

from tritonproof.core.deployment import Deployment, ScriptLines, TensorConnection
from tritonproof.serving.server import Server
from tritonproof.tensors import Arrays
from tritonproof.triton.model import TritonModel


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

    def counting_lines(self) -> AbstractContextManager[ScriptLines | None]:
        return self.server.counting_lines(self.name)

    @contextmanager
    def over_other_protocol(self) -> Iterator[Deployment | None]:
        with self.server.over_other_protocol() as other:
            yield type(self)(other, self.name, self.version) if other else None

    def reset(self) -> bool:
        return self.server.reset(self.name)

    def log_tail(self) -> str:
        return self.server.log_tail()

    def shares_library(self, library: str) -> bool:
        return self.server.libraries.get(library) == library_version(library)


class ModelConnection(TensorConnection):
    """A model that is spoken to in KServe's protocol, whose requests can be encoded beforehand."""

    def __init__(self, model: TritonModel) -> None:
        self.model = model
        self.name = model.name
        self.signature = model.signature
        self.version = model.version
        self.settings = model.config

    def run(self, inputs: Arrays) -> Arrays:
        return self.model.run(inputs)

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        return self.model.submit(inputs)
