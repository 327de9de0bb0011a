"""Write every form of a report into one folder."""

import json
from dataclasses import replace
from pathlib import Path

from tritonproof.errors import InputError
from tritonproof.reports import html, junit, performance
from tritonproof.reports.report import Report

# Where a failure's evidence goes when the user named no folder.
DEFAULT_ROOT = Path("tritonproof-reports")
_FILES = ("report.json", "report.html", "junit.xml", "benchmark.csv")


def shown(path: Path) -> str:
    """Return the path as a user would type it from the current folder."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def for_run(named: Path | None, model: str) -> Path:
    """Return the folder that the user named, or else the default one for this model."""
    return named or (DEFAULT_ROOT / model.replace("/", "_")).absolute()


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


def write(report: Report, folder: Path) -> None:
    """Write the JSON, HTML and JUnit reports, and the CSV of a benchmark."""
    prepare(folder)
    data = replace(report, report_dir=shown(folder)).to_dict()
    texts = (json.dumps(data, indent=2) + "\n", html.render(data), junit.render(data))
    table = performance.render_csv(data["benchmark"]) if data["benchmark"] else None
    for name, text in zip(_FILES, (*texts, table), strict=True):
        if text:
            (folder / name).write_text(text, encoding="utf-8")
