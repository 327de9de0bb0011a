"""`validate`: compare a model in a repository, or behind a URL, with its reference."""

from typing import Any

from tritonproof.errors import InputError
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer, open_server
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.validation.golden import require_golden_settings
from tritonproof.validation.run import Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows import targets
from tritonproof.workflows.reporting import deliver


def run_validate(
    name: str, spec: Spec, module: Any = None, server: OpenServer | None = None
) -> Report:
    """Validate the named model, and write its reports. Nothing in the repository changes.

    `module` is a reference that the caller has loaded. `server` replaces the spec's own.
    """
    require_golden_settings(spec)
    spec, folder = targets.resolve(name, spec, module is not None)
    if spec.model is None and module is None:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name the torch model with --reference."
        )
    task = open_task(spec, module)
    validation = Validation.plan(
        ValidationTarget(name, spec, task, load_examples(task, spec), folder)
    )
    outcome = validation.run(server or (lambda: open_server(spec, spec.repository.absolute())))
    return deliver(outcome.report, spec, outcome.case, files=outcome.files)
