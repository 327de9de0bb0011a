"""Write the outcome of every run into the report folder, even if that outcome is an error."""

import platform
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from tritonproof.errors import ExportFailed, ModelError, TritonproofError
from tritonproof.files import link_or_copy
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log
from tritonproof.reports import folder as report_folder
from tritonproof.reports.building import build_report
from tritonproof.reports.report import Report
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.spec import ServerSpec, Spec

if TYPE_CHECKING:
    from tritonproof.validation.saved_case import SavedCase

_LIBRARIES = (
    "tritonproof",
    "torch",
    "transformers",
    "onnx",
    "onnxruntime",
    "tritonclient",
    "numpy",
)
_CASE_FILE = "case-1.npz"
_REJECTED = "rejected-repository"


def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that can change a result."""
    return {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}


@contextmanager
def reporting_errors(name: str, folder: Path | None) -> Iterator[None]:
    """Clear the report folder, and write a report there if the block ends in an error."""
    if folder:
        report_folder.prepare(folder)
    try:
        yield
    except TritonproofError as error:
        if folder:
            with suppress(OSError, TritonproofError):
                report_folder.write(error_report(name, error), folder)
        raise


def deliver(
    report: Report,
    spec: Spec,
    case: "SavedCase | None" = None,
    rejected: ModelFolder | None = None,
    files: Mapping[str, str] | None = None,
) -> Report:
    """Write the reports, and return the report with their place. A failure is always written.

    `rejected` is an export that was not published. It is kept, for the saved case to run on.
    """
    report = replace(report, libraries=library_versions())
    folder = spec.report_dir
    if folder is None and report.diagnosis:
        folder = report_folder.for_run(None, report.name)
    if folder is None:
        return report
    try:
        report_folder.prepare(folder)
        if case and report.diagnosis:
            command = _save(case, folder, spec, report, rejected)
            report = replace(report, diagnosis=report.diagnosis | {"replay": command})
        report = replace(report, report_dir=report_folder.shown(folder))
        report_folder.write(report, folder)
        for name, text in (files or {}).items():
            (folder / name).write_text(text, encoding="utf-8", errors="replace")
    except (OSError, TritonproofError) as error:
        # The verdict matters more than its paperwork.
        log.warning("Could not write the reports to %s: %s", folder, error)
    return report


def error_report(name: str, error: TritonproofError) -> Report:
    """Return the report of a run that ended in this error."""
    libraries = library_versions()
    if not isinstance(error, ModelError):
        return Report(name, "error", str(error), libraries=libraries)
    stage = "export" if isinstance(error, ExportFailed) else "unknown"
    diagnosis = Diagnosis(stage, "Nothing could be compared.")
    result = CheckResult("run", "fail", str(error), diagnosis=diagnosis)
    return build_report(name, [result], libraries=libraries)


def _save(
    case: "SavedCase", folder: Path, spec: Spec, report: Report, rejected: ModelFolder | None
) -> str:
    repository = None if spec.url else str(spec.repository.absolute())
    if rejected:
        repository = _REJECTED
        shutil.rmtree(folder / _REJECTED, ignore_errors=True)
        shutil.copytree(
            rejected.root,
            folder / _REJECTED,
            copy_function=lambda a, b: link_or_copy(Path(a), Path(b)),
        )
    replace(case, repository=repository, model_version=spec.model_version).save(folder / _CASE_FILE)
    words = ["tritonproof", "replay", report_folder.shown(folder / _CASE_FILE)]
    if spec.origin.path and spec.server != ServerSpec():
        words += ["--spec", str(spec.origin.path)]
    if spec.url:
        words += ["--url", report.server["url"]]
    return shlex.join(words)
