"""Write every form of a report into one folder, and remove what an earlier run left there."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from tritonproof.errors import InputError
from tritonproof.files import write_text
from tritonproof.reports import html, junit, performance
from tritonproof.reports.report import Report

# Where a failure's evidence goes when the user named no folder.
DEFAULT_ROOT = Path("tritonproof-reports")
_CASE_FILE = re.compile(r"case-\d+\.npz")
REJECTED_REPOSITORY = "rejected-repository"

_FILES = ("report.json", "report.html", "junit.xml", "benchmark.csv")
_REJECTED_CANDIDATE = re.compile(r"rejected-\d+")
# Lists the attachments, since a name such as metrics.json may as well be a file of the user's.
_ATTACHMENTS = ".tritonproof-attachments.json"


def shown(path: Path) -> str:
    """Return the path as a user would type it from the current folder."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def for_run(named: Path | None, model: str) -> Path:
    """Return the folder that the user named, or else the default one for this model."""
    return named or (DEFAULT_ROOT / model.replace("/", "_")).absolute()


def case_path(folder: Path, number: int) -> Path:
    """Return where the case of a finding goes, counted from 1."""
    return folder / f"case-{number}.npz"


def prepare(folder: Path) -> None:
    """Make the folder and clear it, so that an earlier pass cannot be taken for this run's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).touch()
            (folder / name).unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write reports to {folder}: {error.strerror}. Choose another --report-dir."
        ) from error


def clear_evidence(folder: Path, in_use: Iterable[Path]) -> None:
    """Remove an earlier run's case, rejected exports and attachments, unless they are `in_use`."""
    used = [Path(os.path.realpath(path)) for path in in_use]

    def is_used(path: Path) -> bool:
        return any(each.is_relative_to(os.path.realpath(path)) for each in used)

    cases = [path for path in folder.iterdir() if _CASE_FILE.fullmatch(path.name)]
    rejected = folder / REJECTED_REPOSITORY
    # The cases run on the rejected export, so they stay or go together.
    if not any(map(is_used, (*cases, rejected))):
        for case in cases:
            case.unlink()
        shutil.rmtree(rejected, ignore_errors=True)
    attachments = _listed_attachments(folder)
    for path in list(folder.iterdir()):
        if is_used(path):
            continue
        if path.name in attachments:
            path.unlink()
        elif _REJECTED_CANDIDATE.fullmatch(path.name) and (path / "report.json").is_file():
            prepare(path)
            clear_evidence(path, used)
            if not any(path.iterdir()):
                path.rmdir()
    (folder / _ATTACHMENTS).unlink(missing_ok=True)


def attach(texts: Mapping[str, str], folder: Path) -> None:
    """Write further files beside the reports, and note them for the next run to remove."""
    if texts:
        write_text(folder / _ATTACHMENTS, json.dumps({"format_version": 1, "files": list(texts)}))
    for name, text in texts.items():
        write_text(folder / name, text)


def write(report: Report, folder: Path) -> None:
    """Write the JSON, HTML and JUnit reports, and the CSV of a benchmark, or none of them."""
    prepare(folder)
    data = report.to_dict()
    texts = (json.dumps(data, indent=2) + "\n", html.render(data), junit.render(data))
    table = performance.render_csv(data["benchmark"]) if data["benchmark"] else None
    try:
        for name, text in zip(_FILES, (*texts, table), strict=True):
            if text:
                write_text(folder / name, text)
    except OSError:
        prepare(folder)
        raise


def _listed_attachments(folder: Path) -> list[str]:
    try:
        return list(json.loads((folder / _ATTACHMENTS).read_text())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
