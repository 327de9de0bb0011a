"""Write every form of a report into one folder."""

import json
from pathlib import Path

from tritonproof.errors import InputError
from tritonproof.reports import html, junit, performance
from tritonproof.reports.report import Report

# Where a failure's evidence goes when the user named no folder.
DEFAULT_ROOT = Path("tritonproof-reports")
_FILES = ("report.json", "report.html", "junit.xml", "benchmark.csv")


def shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def for_run(named: Path | None, model: str) -> Path:
    return named or (DEFAULT_ROOT / model.replace("/", "_")).absolute()


def prepare(folder: Path) -> None:
    """Before any work, so that an earlier pass cannot be taken for this run's result."""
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
    prepare(folder)
    report.report_dir = shown(folder)
    data = report.to_dict()
    texts = (json.dumps(data, indent=2) + "\n", html.render(data), junit.render(data))
    table = performance.render_csv(data["benchmark"]) if data["benchmark"] else None
    for name, text in zip(_FILES, (*texts, table), strict=True):
        if text:
            (folder / name).write_text(text, encoding="utf-8")
