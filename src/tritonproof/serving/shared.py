"""Share one server among several processes. It lasts while any of them holds the lease."""

import json
import time
from pathlib import Path

from filelock import FileLock

from tritonproof.errors import InputError
from tritonproof.serving.launch import Ports
from tritonproof.serving.launchers import launcher_for
from tritonproof.serving.managed import ManagedServer, start_process
from tritonproof.serving.process import LEASE, ServerLog
from tritonproof.spec import ServerSpec

_RECORD = "server.json"
_STOP_SECONDS = 40


class SharedServer(ManagedServer):
    """A managed server that other processes, such as pytest's workers, may be using too."""

    _folder: Path
    _alone: bool

    @classmethod
    def join(cls, folder: Path, repository: Path, spec: ServerSpec, alone: bool) -> "SharedServer":
        """Start the server unless another process has. The caller must hold `folder / LEASE`."""
        launcher = launcher_for(spec)
        record = folder / _RECORD
        with FileLock(folder / "start.lock"):
            if not record.exists():
                process, ports = start_process(
                    launcher, repository, spec, shared_lease=folder / LEASE
                )
                process.disown()
                record.write_text(json.dumps([str(process.log.folder), vars(ports)]))
            run_folder, numbers = json.loads(record.read_text())
        server = cls(launcher, repository, Ports(**numbers), ServerLog(Path(run_folder)), spec)
        server._folder = folder
        server._alone = alone
        return server

    def load(self, name: str, version: int | None = None) -> None:
        with FileLock(self._folder / f"load-{name}.lock"):
            ready = self.ready_versions(name)
            if version in ready or (ready and version is None):
                return
            if ready and not self._alone:
                raise InputError(
                    f"Other workers are using version {ready[0]} of '{name}'. "
                    f"Test version {version} in a session of its own."
                )
            super().load(name, version)

    def unload(self, name: str) -> None:
        """Unload a model, unless other processes share the server."""
        if self._alone and self.log.exit_status() is None:
            self._loader.unload(name)

    def reset(self, name: str) -> bool:
        """Reload a model, unless another process may be using it."""
        return self._alone and super().reset(name)


def wait_for_stop(folder: Path) -> None:
    """Wait a short while for the shared server to end, once its lease is free."""
    if (folder / _RECORD).exists():
        run_folder = Path(json.loads((folder / _RECORD).read_text())[0])
        deadline = time.monotonic() + _STOP_SECONDS
        while run_folder.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
