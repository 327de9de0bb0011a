"""Hold what the plugin keeps for one pytest process."""

import json
import os
import shutil
import tempfile
import uuid
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tritonproof.pytest_plugin.options import PluginSettings

if TYPE_CHECKING:
    from tritonproof.pytest_plugin.catalogue import Catalogue
    from tritonproof.pytest_plugin.served import ServedModel
    from tritonproof.pytest_plugin.session_repository import SessionRepository

FOLDER_KEY = "tritonproof_folder"


class State:
    """The plugin's settings, models and server in one process. Each is made on first use."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker: dict[str, Any] = getattr(config, "workerinput", {})
        self._lease: int | None = None
        self.settings = PluginSettings.of(config)
        # The models that the selected tests use.
        self.in_use: list[str] = []

    @cached_property
    def folder(self) -> Path:
        """Return the folder that the xdist controller and all its workers share."""
        own = Path(tempfile.gettempdir(), f"tritonproof-pytest-{uuid.uuid4().hex}")
        return Path(self._worker.get(FOLDER_KEY, own))

    @cached_property
    def catalogue(self) -> "Catalogue":
        """Return the models of the session."""
        from tritonproof.pytest_plugin.catalogue import Catalogue

        return Catalogue(self.settings, self._config.invocation_params.dir)

    @cached_property
    def deployment(self) -> "SessionRepository":
        """Return this process's access to the session's repository and server."""
        from tritonproof.pytest_plugin.session_repository import SessionRepository

        self.hold_lease()
        return SessionRepository(self.catalogue, self.settings, self.folder, alone=not self._worker)

    def hold_lease(self) -> None:
        """Keep the shared server alive for as long as this process needs it.

        Every worker calls this before any test runs, so the server lasts until the last one ends.
        """
        from tritonproof.serving.process import LEASE, hold_lease

        if self._lease is None:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._lease = hold_lease(self.folder / LEASE)

    def serve(self, name: str) -> "ServedModel":
        """Export and load the named model, and return the object that tests use it through."""
        from tritonproof.pytest_plugin.served import ServedModel

        self.deployment.serve(name)
        return ServedModel(name, self.deployment, self.settings.benchmark_only)

    def is_first_error_of(self, name: str) -> bool:
        """Say whether no process of the session has yet reported that this model cannot run."""
        try:
            (self.folder / f"reported-{name}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def benchmarks(self) -> list[dict[str, Any]]:
        """Return the report of every benchmark that any process of the session ran."""
        paths = self.folder.glob("benchmark-*.json") if "folder" in vars(self) else ()
        return sorted((json.loads(path.read_text()) for path in paths), key=lambda r: r["name"])

    def release(self) -> None:
        """Close the connection to the server, and stop keeping the server alive."""
        if "deployment" in vars(self):
            self.deployment.close()
        if self._lease is not None:
            os.close(self._lease)
            self._lease = None

    def clean_up(self) -> None:
        """In the session's main process, wait for the server to stop and delete the folder."""
        if not self._worker and "folder" in vars(self) and self.folder.exists():
            from tritonproof.serving.shared import wait_for_stop

            wait_for_stop(self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)


STATE = pytest.StashKey[State]()
