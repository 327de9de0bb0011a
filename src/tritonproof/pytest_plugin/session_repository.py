"""Share one repository and one server among the processes of a pytest session.

The processes share a folder: its locks order their work, and its files carry their results.
"""

import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tritonproof import api
from tritonproof.cluster.connection import connected
from tritonproof.errors import LoadRefused, TritonproofError
from tritonproof.files import fingerprint
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import fetch, open_repository
from tritonproof.pytest_plugin.catalogue import Catalogue
from tritonproof.pytest_plugin.options import PluginSettings
from tritonproof.reports.report import Report, from_dict
from tritonproof.serving.launchers import open_server
from tritonproof.serving.server import Server
from tritonproof.serving.shared import SharedServer
from tritonproof.spec import Spec
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.export import exported


class SessionRepository:
    """Exports, loads, validates and benchmarks the session's models, each only once."""

    def __init__(
        self, catalogue: Catalogue, settings: PluginSettings, folder: Path, alone: bool
    ) -> None:
        self._catalogue = catalogue
        self._settings = settings
        self._folder = folder
        self._alone = alone
        self._resources = ExitStack()
        self.shared = catalogue.shared_settings()
        # Set once a test has the server itself, and so may use any model at any time.
        self.keep_loaded = False

    def close(self) -> None:
        """Close this process's connection to the server."""
        self._resources.close()

    @cached_property
    def _server(self) -> Server:
        shared = self.shared
        if shared.url:
            return self._resources.enter_context(open_server(shared, shared.repository))
        with self._served_root() as root:
            root.mkdir(parents=True, exist_ok=True)
        server = SharedServer.join(self._folder, root, shared.server, self._alone)
        self._resources.enter_context(closing(server.client))
        return server

    @contextmanager
    def _served_root(self) -> Iterator[Path]:
        """Yield the folder that the server reads. For a bucket, the processes share one copy."""
        with self._locked("repository"):
            yield open_repository(self.shared.repository, copy_in=self._folder / "repository")

    @contextmanager
    def server(self) -> Iterator[Server]:
        """Yield the session's server, starting or joining it on first use."""
        server = self._server
        with server.explained() if isinstance(server, SharedServer) else nullcontext():
            yield server

    def spec(self, name: str, options: dict[str, Any] | None = None) -> Spec:
        """Return a model's spec, with the session's settings and then `options` laid over it."""
        spec = self._catalogue.in_session(name, self.shared)
        with suppress(FileNotFoundError, ValueError):
            version = int((self._folder / f"version-{name}").read_text())
            spec = spec.model_copy(update={"model_version": version})
        if self._settings.report_dir:
            spec = spec.model_copy(update={"report_dir": self._settings.report_dir / name})
        return load_spec(spec, options) if options else spec

    def serve(self, name: str) -> None:
        """Export the model if its spec names a source, and load it on the server."""
        with self._locked("quiet", fcntl.LOCK_SH), self._remembering_errors(f"serve-{name}"):
            spec = self.spec(name)
            staged = self._folder / f"version-{name}"
            if spec.model and not (spec.url or spec.model_version):
                with exported(spec) as candidate:
                    staged.write_text(str(candidate.stage()))
            if not spec.url:
                with self._served_root() as root:
                    fetch(ModelFolder(root, name), self.spec(name).model_version)
            # A refusal is left for validate(), which gives it a diagnosis.
            with self.server() as server, suppress(LoadRefused):
                server.load(name, self.spec(name).model_version)

    def release(self, name: str) -> None:
        """Unload a model that this process has finished with, unless tests may still need it."""
        server = vars(self).get("_server")
        if isinstance(server, SharedServer) and not self.keep_loaded:
            server.unload(name)

    def validate(self, name: str, options: dict[str, Any]) -> Report:
        """Validate a model, or return the report of an earlier run with the same options."""
        from tritonproof.workflows.reporting import reporting_errors
        from tritonproof.workflows.validate import run_validate

        def run() -> Report:
            module = api.take_module(options)
            spec = self.spec(name, options)
            with (
                self._locked("quiet", fcntl.LOCK_SH),
                reporting_errors(name, spec.report_dir),
                connected(spec),
            ):
                return run_validate(name, spec, module, self.server)

        return self._once("validation", name, options, run)

    def benchmark(self, name: str, options: dict[str, Any]) -> Report:
        """Benchmark a model, or return the report of an earlier run with the same options."""
        from tritonproof.workflows.bench import run_bench

        def run() -> Report:
            spec = self.spec(name, {"benchmark": options})
            if spec.report_dir:
                spec = spec.model_copy(update={"report_dir": spec.report_dir / "benchmark"})
            # No other worker's validation or benchmark may disturb the figures.
            with self._locked("quiet"):
                return run_bench(name, spec, self._settings.benchmark_only, server=self.server)

        return self._once("benchmark", name, options, run)

    def _once(
        self, kind: str, name: str, options: dict[str, Any], run: Callable[[], Report]
    ) -> Report:
        """Call `run` and store its report, unless any test or worker has already done so."""
        path = self._folder / f"{kind}-{fingerprint([name, options])[:16]}.json"
        reusable = not hasattr(options.get("reference"), "forward")
        with self._locked(f"work-{name}"), self._remembering_errors(path.stem):
            if reusable and path.exists():
                return from_dict(json.loads(path.read_text()))
            report = run()
            if reusable:
                path.write_text(json.dumps(report.to_dict()))
            return report

    @contextmanager
    def _remembering_errors(self, step: str) -> Iterator[None]:
        """Store a step's error and raise it again later, so that only one test waits for it."""
        path = self._folder / f"{step}.error"
        with self._locked(step):
            if path.exists():
                raise TritonproofError(path.read_text())
            try:
                yield
            except TritonproofError as error:
                path.write_text(str(error))
                raise

    @contextmanager
    def _locked(self, name: str, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        with (self._folder / f"{name}.lock").open("a") as file:
            fcntl.flock(file, mode)
            yield
