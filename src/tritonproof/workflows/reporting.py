"""Write the outcome of every run into the report folder, even if that outcome is an error."""

import platform
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from tritonproof.errors import EnvironmentProblem, ExportFailed, ModelError, TritonproofError
from tritonproof.files import link_or_copy, replacing
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log
from tritonproof.reports import folder as report_folder
from tritonproof.reports.building import build_report
from tritonproof.reports.folder import CASE_FILE, REJECTED_REPOSITORY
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
    keep: Sequence[Path] = (),
) -> Report:
    """Write the reports, and return the report with their place. A failure is always written.

    `rejected` is an export that was not published. It is kept, for the saved case to run on.
    `keep` is what this run has already written into the folder.
    """
    report = replace(report, libraries=library_versions())
    folder = spec.report_dir
    if folder is None and report.diagnosis:
        folder = report_folder.for_run(None, report.name)
    if folder is None:
        return report
    try:
        report_folder.prepare(folder)
        in_use = [*keep, *_inputs(spec)]
        if report.diagnosis and report.diagnosis.get("replay") and report.report_dir:
            # This report was delivered before, with its case.
            in_use.append(Path(report.report_dir, CASE_FILE))
        report_folder.clear_evidence(folder, in_use)
        report_folder.attach(files or {}, folder)
        if case and report.diagnosis:
            command = _save(case, folder, spec, report, rejected)
            report = replace(report, diagnosis=report.diagnosis | {"replay": command})
        report_folder.write(report, folder)
    except (OSError, TritonproofError) as error:
        problem = f"Could not write the reports to {folder}: {error}"
        if report.exit_code == 0:
            raise EnvironmentProblem(
                f"{problem}\nFree some space, or choose another --report-dir. "
                f"The result was:\n{report}"
            ) from error
        # A wrong model is the more important news, and its exit code already stops a pipeline.
        log.warning("%s", problem)
        return report
    return replace(report, report_dir=report_folder.shown(folder))


def _inputs(spec: Spec) -> list[Path]:
    """List what the run reads, since that may be an earlier run's evidence."""
    named = (spec.repository, spec.model, spec.reference, spec.onnx_file, spec.data.source)
    return [Path(each) for each in named if each]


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
        repository = REJECTED_REPOSITORY
        _copy_whole(rejected.root, folder / REJECTED_REPOSITORY)
    with replacing(folder / CASE_FILE) as temporary:
        replace(case, repository=repository, model_version=spec.model_version).save(temporary)
    words = ["tritonproof", "replay", report_folder.shown(folder / CASE_FILE)]
    if spec.origin.path and spec.server != ServerSpec():
        words += ["--spec", str(spec.origin.path)]
    if spec.url:
        words += ["--url", report.server["url"]]
    return shlex.join(words)


def _copy_whole(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    try:
        shutil.copytree(source, target, copy_function=lambda a, b: link_or_copy(Path(a), Path(b)))
    except OSError:
        shutil.rmtree(target, ignore_errors=True)
        raise
