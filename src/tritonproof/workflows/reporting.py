"""Write the outcome of every run into the report folder, even if that outcome is an error."""

import platform
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.errors import EnvironmentProblem, ExportFailed, ModelError, TritonproofError
from tritonproof.files import link_or_copy, replacing
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log
from tritonproof.reports import folder as report_folder
from tritonproof.reports.building import Draft
from tritonproof.reports.folder import REJECTED_REPOSITORY
from tritonproof.reports.report import Report
from tritonproof.spec import ServerSpec, Spec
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
                draft = error_draft(name, error).adding(
                    libraries=library_versions(), report_dir=report_folder.shown(folder)
                )
                report_folder.write(draft.build(), folder)
        raise


@dataclass(frozen=True)
class Delivery:
    """A report that was written, with what it takes to write it again elsewhere."""

    report: Report
    draft: Draft
    # The saved cases, and the export that they run on.
    evidence: Sequence[Path] = ()


def deliver(
    draft: Draft,
    spec: Spec,
    rejected: ModelFolder | None = None,
    keep: Sequence[Path] = (),
) -> Delivery:
    """Build the report, and write it to the spec's folder. A failure is always written.

    `rejected` is an export that was not published. It is kept, for the saved case to run on.
    `keep` is what this run has already written into the folder.
    """
    draft = draft.adding(libraries=library_versions())
    has_failed = draft.verdict == "fail"
    folder = spec.report_dir or (report_folder.for_run(None, draft.name) if has_failed else None)
    if folder is None:
        return Delivery(draft.build(), draft)
    evidence = list(keep)
    try:
        report_folder.prepare(folder)
        report_folder.clear_evidence(folder, [*keep, *_inputs(spec)])
        report_folder.attach(draft.files, folder)
        if not keep:
            draft, evidence = _with_cases_saved(draft, spec, folder, rejected)
        report = draft.adding(report_dir=report_folder.shown(folder)).build()
        report_folder.write(report, folder)
    except (OSError, TritonproofError) as error:
        report = draft.build()
        problem = f"Could not write the reports to {folder}: {error}"
        if report.exit_code == 0:
            raise EnvironmentProblem(
                f"{problem}\nFree some space, or choose another --report-dir. "
                f"The result was:\n{report}"
            ) from error
        # A wrong model is the more important news, and its exit code already stops a pipeline.
        log.warning("%s", problem)
    return Delivery(report, draft, evidence)


def deliver_again(report: Report, attachments: Mapping[str, str], spec: Spec) -> Report:
    """Write an earlier run's pass to the spec's folder, if it names one."""
    folder = spec.report_dir
    report = replace(report, report_dir=report_folder.shown(folder) if folder else None)
    if folder:
        report_folder.prepare(folder)
        report_folder.clear_evidence(folder, _inputs(spec))
        report_folder.attach(attachments, folder)
        report_folder.write(report, folder)
    return report


def _with_cases_saved(
    draft: Draft, spec: Spec, folder: Path, rejected: ModelFolder | None
) -> tuple[Draft, list[Path]]:
    """Return the draft with the command that replays each case, and all that was written."""
    cases = [finding.case for finding in draft.findings]
    replays = []
    written: list[Path] = []
    for case in cases:
        path = report_folder.case_path(folder, len(written) + 1)
        replays.append(case and _save(case, path, spec, draft, is_rejected=bool(rejected)))
        if case:
            written.append(path)
    if rejected and written:
        _copy_whole(rejected.root, folder / REJECTED_REPOSITORY)
        written.append(folder / REJECTED_REPOSITORY)
    return replace(draft, replays=replays), written


def _inputs(spec: Spec) -> list[Path]:
    """List what the run reads, since that may be an earlier run's evidence."""
    named = (spec.repository, spec.model, spec.reference, spec.onnx_file, spec.data.source)
    return [Path(each) for each in named if each]


def error_draft(name: str, error: TritonproofError) -> Draft:
    """Return what is known of a run that ended in this error."""
    if not isinstance(error, ModelError):
        return Draft(name, error=str(error))
    stage = "export" if isinstance(error, ExportFailed) else "unknown"
    diagnosis = Diagnosis(stage, "Nothing could be compared.")
    return Draft(name, [CheckResult("run", "fail", str(error), diagnosis=diagnosis)])


def _save(case: SavedCase, path: Path, spec: Spec, draft: Draft, is_rejected: bool) -> str:
    repository = None if spec.url else str(spec.repository.absolute())
    if is_rejected:
        repository = REJECTED_REPOSITORY
    with replacing(path) as temporary:
        replace(case, repository=repository, model_version=spec.model_version).save(temporary)
    words = ["tritonproof", "replay", report_folder.shown(path)]
    if spec.codec:
        words += ["--codec", report_folder.shown(spec.codec.absolute())]
    if spec.origin.path and spec.server != ServerSpec():
        words += ["--spec", str(spec.origin.path)]
    for name, file in spec.server.stand_in.items():
        words += ["--stand-in", f"{name}={report_folder.shown(file)}"]
    if not spec.origin.path:
        for package in spec.server.packages:
            words += ["--runtime-package", package]
    if spec.url:
        words += ["--url", draft.facts["server"]["url"]]
    return shlex.join(words)


def _copy_whole(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    try:
        shutil.copytree(source, target, copy_function=lambda a, b: link_or_copy(Path(a), Path(b)))
    except OSError:
        shutil.rmtree(target, ignore_errors=True)
        raise
