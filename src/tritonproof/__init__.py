"""Prove that the model Triton serves is the model you trained, or find where it broke."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tritonproof.api import bench, check, export, replay, serve, tune, validate
    from tritonproof.core.results import CheckResult
    from tritonproof.errors import EnvironmentProblem, InputError, TritonproofError
    from tritonproof.references.base import Reference
    from tritonproof.reports.report import Report
    from tritonproof.spec import Spec
    from tritonproof.tasks.text.text_task import TextTask
    from tritonproof.validation.checks import Check

__all__ = [
    "Check",
    "CheckResult",
    "EnvironmentProblem",
    "InputError",
    "Reference",
    "Report",
    "Spec",
    "TextTask",
    "TritonproofError",
    "bench",
    "check",
    "export",
    "replay",
    "serve",
    "tune",
    "validate",
]

_HOMES = {
    "Check": "validation.checks",
    "CheckResult": "core.results",
    "Reference": "references.base",
    "EnvironmentProblem": "errors",
    "InputError": "errors",
    "TritonproofError": "errors",
    "Report": "reports.report",
    "Spec": "spec",
    "TextTask": "tasks.text.text_task",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `--help` and the pytest plugin stay cheap."""
    if name not in __all__:
        raise AttributeError(f"module 'tritonproof' has no attribute '{name}'")
    return getattr(import_module(f"tritonproof.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
