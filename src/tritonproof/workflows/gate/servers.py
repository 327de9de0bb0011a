"""Keep one server running from model to model, and start another only when it must be."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tritonproof.errors import ServerError, TritonproofError
from tritonproof.model_repository.dependencies import all_that_runs, called_from
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.serving.launchers import open_server
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec import ServerSpec, Spec


class KeptServer:
    """The server of one repository. It is started when it is first needed."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        """`names` are the models that it will be lent for."""
        self._root = root
        uses = Counter(
            each.name for name in names for each in all_that_runs(ModelFolder(root, name))
        )
        self._shared = {name for name, count in uses.items() if count > 1}
        self._stack = ExitStack()
        self._server: ManagedServer | None = None
        self._settings: ServerSpec | None = None

    def close(self) -> None:
        """Stop the server, if one runs."""
        self._server = None
        self._stack.close()

    @contextmanager
    def serving(self, name: str, settings: ServerSpec) -> Iterator[ManagedServer]:
        """Lend the server for one model, and leave nothing of that for the next."""
        server = self._running(settings)
        server.notes.clear()
        with server.explained():
            try:
                yield server
            except ServerError:
                # A model that hangs or crashes may have left the server unfit for others.
                self._server = None
                raise
            finally:
                if self._server:
                    self._unload(server, name)

    def _running(self, settings: ServerSpec) -> ManagedServer:
        if self._server and settings == self._settings and self._server.log.exit_status() is None:
            return self._server
        self.close()
        server = self._stack.enter_context(open_server(Spec(server=settings), self._root))
        assert isinstance(server, ManagedServer)
        self._server, self._settings = server, settings
        return server

    def _unload(self, server: ManagedServer, name: str) -> None:
        """Unloading takes a second, which is waited for only if another model needs a part."""
        folder = ModelFolder(self._root, name)
        is_needed = len(folder.served_versions()) > 1 or any(
            each.name in self._shared for each in all_that_runs(folder)
        )
        unload = server.unload if is_needed else server.start_unloading
        with suppress(TritonproofError):
            for each in filter(server.ready_versions, (name, *called_from(folder))):
                unload(each)
