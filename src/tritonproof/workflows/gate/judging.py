"""Validate the models of a gate one after another, so that none can touch the others."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from tritonproof.cluster.connection import connected
from tritonproof.deployments import deployment_on
from tritonproof.errors import EnvironmentProblem, LoadRefused, TritonproofError, first_line
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import fetch
from tritonproof.progress import log
from tritonproof.references.deployed import DeployedReference
from tritonproof.reports import folder as report_folder
from tritonproof.reports.gate import ModelRow
from tritonproof.reports.report import Report
from tritonproof.spec import Spec
from tritonproof.workflows.gate.listing import Job
from tritonproof.workflows.gate.servers import KeptServer
from tritonproof.workflows.reporting import reporting_errors
from tritonproof.workflows.validate import run_validate


class Judges:
    """Holds the two servers: one for the repository, and one for its base."""

    def __init__(self, root: Path, base: Path | None, names: Sequence[str]) -> None:
        self._base = base
        self._servers = ExitStack()
        self._served = self._servers.enter_context(closing(KeptServer(root, names)))
        self._old = self._servers.enter_context(closing(KeptServer(base or root, names)))

    def close(self) -> None:
        """Stop both servers."""
        self._servers.close()

    def judge(self, job: Job, spec: Spec) -> ModelRow:
        """Return the model's row. Whatever goes wrong is in that row."""
        log.info("Validating %s", job.name)
        assert spec.report_dir
        started = time.monotonic()
        try:
            with reporting_errors(job.name, spec.report_dir), connected(spec):
                row = ModelRow.of(self._validate(job, spec), spec.accept_inconclusive)
        except TritonproofError as error:
            row = ModelRow.of_error(job.name, error)
        except Exception as error:  # A reference or a plugin may be anyone's code.
            log.exception("Could not validate %s", job.name)
            row = ModelRow.of_error(job.name, EnvironmentProblem(first_line(error)))
        has_report = (spec.report_dir / "report.json").exists()
        return replace(
            row,
            report_dir=report_folder.shown(spec.report_dir) if has_report else None,
            seconds=round(time.monotonic() - started, 1),
            change=job.change,
            breaking=job.breaking,
        )

    def _validate(self, job: Job, spec: Spec) -> Report:
        server = partial(self._served.serving, job.name, spec.server)
        # A suite names a reference for a model that is meant to change.
        if not (self._base and job.is_in_base) or spec.model or spec.reference:
            return run_validate(job.name, spec, server=server)
        folder = fetch(ModelFolder(self._base, job.name))
        ports = {"grpc_port": None, "http_port": None}
        with self._old.serving(job.name, spec.server.model_copy(update=ports)) as old:
            deployment = deployment_on(old, job.name, None)
            try:
                deployment.load()
            except LoadRefused as error:
                log.warning(
                    "The base's %s does not load, so it is no reference: %s", job.name, error
                )
                return run_validate(job.name, spec, server=server)
            reference = DeployedReference(deployment.connect_tensors(), "the base")
            against = spec.model_copy(update={"reference": str(folder.path)})
            return run_validate(job.name, against, reference, server)
