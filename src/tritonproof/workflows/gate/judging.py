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
from tritonproof.progress import log
from tritonproof.references.deployed import DeployedReference
from tritonproof.reports import folder as report_folder
from tritonproof.reports.gate import ModelRow
from tritonproof.reports.report import worst_exit_code
from tritonproof.spec import Spec
from tritonproof.workflows.gate.listing import Job
from tritonproof.workflows.gate.servers import KeptServer
from tritonproof.workflows.reporting import reporting_errors
from tritonproof.workflows.validate import run_validate


class Judges:
    """Holds the two servers: one for the repository, and one for its base."""

    def __init__(self, root: Path, base: Path | None, names: Sequence[str]) -> None:
        self._root = root
        self._base = base
        self._servers = ExitStack()
        self._served = self._servers.enter_context(closing(KeptServer(root, names)))
        self._old = self._servers.enter_context(closing(KeptServer(base or root, names)))

    def close(self) -> None:
        """Stop both servers."""
        self._servers.close()

    def judge(self, job: Job, spec: Spec) -> ModelRow:
        """Return the row of the model's worst served version. Whatever goes wrong is in it."""
        assert spec.report_dir
        started = time.monotonic()
        rows = [self._row(job, spec)]
        older = ModelFolder(self._root, job.name).served_versions()[:-1]
        for version in [] if spec.model_version else older:
            # What a suite says of a model's source is about its newest version.
            own: dict[str, object] = dict.fromkeys(("model", "reference", "golden"))
            own |= {"model_version": version, "report_dir": spec.report_dir / f"version-{version}"}
            row = self._row(job, spec.model_copy(update=own))
            rows.append(replace(row, summary=f"In version {version}: {row.summary}"))
        worst = worst_exit_code(row.exit_code for row in rows)
        return replace(
            next(row for row in rows if row.exit_code == worst),
            seconds=round(time.monotonic() - started, 1),
            change=job.change,
            breaking=job.breaking,
        )

    def _row(self, job: Job, spec: Spec) -> ModelRow:
        log.info("Validating %s", job.name)
        assert spec.report_dir
        try:
            with reporting_errors(job.name, spec.report_dir), connected(spec):
                row = self._validate(job, spec)
        except TritonproofError as error:
            row = ModelRow.of_error(job.name, error)
        except Exception as error:  # A reference or a plugin may be anyone's code.
            log.exception("Could not validate %s", job.name)
            row = ModelRow.of_error(job.name, EnvironmentProblem(first_line(error)))
        has_report = (spec.report_dir / "report.json").exists()
        return replace(row, report_dir=report_folder.shown(spec.report_dir) if has_report else None)

    def _validate(self, job: Job, spec: Spec) -> ModelRow:
        def against(settings: Spec, reference: DeployedReference | None = None) -> ModelRow:
            server = partial(self._served.serving, job.name, spec.server)
            report = run_validate(job.name, settings, reference, server)
            return ModelRow.of(report, spec.accept_inconclusive)

        # A suite names a reference for a model that is meant to change.
        if not (self._base and job.is_in_base) or spec.model or spec.reference:
            return against(spec)
        folder = ModelFolder(self._base, job.name)
        version = spec.model_version if spec.model_version in folder.versions() else None
        ports = {"grpc_port": None, "http_port": None}
        with self._old.serving(job.name, spec.server.model_copy(update=ports)) as old:
            deployment = deployment_on(old, job.name, version)
            try:
                deployment.load()
            except LoadRefused:
                row = against(spec)
                return replace(row, summary=f"The base's does not load. Without it: {row.summary}")
            reference = DeployedReference(deployment.connect_tensors(), "the base")
            return against(spec.model_copy(update={"reference": str(folder.path)}), reference)
