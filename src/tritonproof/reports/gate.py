"""The table of a whole repository: for the terminal, as Markdown, as a page and as JUnit."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tritonproof.core.results import Verdict
from tritonproof.errors import InputError, TritonproofError
from tritonproof.files import write_text
from tritonproof.reports import folder as report_folder
from tritonproof.reports import html, junit
from tritonproof.reports.report import Report, worst_exit_code
from tritonproof.reports.wording import details_of, printable, seconds_of

Row = Mapping[str, Any]

_FILES = ("report.json", "summary.md", "index.html", "junit.xml")
_VERDICTS: Mapping[int, Verdict] = {0: "pass", 1: "fail", 2: "error", 3: "error", 4: "inconclusive"}
_ORDER = ("fail", "error", "inconclusive", "removed", "pass", "covered", "excused", "unchanged")
_LONGEST_CELL = 300
# GitHub takes comments of up to 65,536 characters.
_MOST_MARKDOWN = 60_000


@dataclass(frozen=True)
class ModelRow:
    """One entry of a report's `models`."""

    name: str
    verdict: str
    summary: str
    exit_code: int = 0
    report_dir: str | None = None
    seconds: float | None = None
    # Against a base: "new", or the first file that differs.
    change: str | None = None
    # The changes of its signature that could break a client.
    breaking: Sequence[str] = ()

    @classmethod
    def of(cls, report: Report, accepts_inconclusive: bool) -> "ModelRow":
        """Sum up a model's report by its first finding."""
        summary = report.summary
        if step := (report.diagnosis or {}).get("step"):
            summary = f"In the step '{step}': {summary}"
        has_answered = any(c["name"] in ("data", "text") and c["compared"] for c in report.checks)
        is_accepted = accepts_inconclusive and has_answered and report.verdict == "inconclusive"
        return cls(report.name, report.verdict, summary, 0 if is_accepted else report.exit_code)

    @classmethod
    def of_error(cls, name: str, error: TritonproofError) -> "ModelRow":
        """Return the row of a run that ended in this error."""
        return cls(name, _VERDICTS[error.exit_code], str(error), error.exit_code)


def report_of(name: str, rows: Sequence[ModelRow], folder: Path) -> Report:
    """Return the report of a repository, with the worst models first."""
    ordered = sorted(rows, key=lambda row: (_ORDER.index(row.verdict), row.name))
    counts = Counter(row.verdict for row in ordered)
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    models = [asdict(row) | {"breaking": list(row.breaking)} for row in ordered]
    verdict = _VERDICTS[worst_exit_code(row.exit_code for row in rows)]
    return Report(name, verdict, summary, models=models, report_dir=report_folder.shown(folder))


def prepare(folder: Path) -> None:
    """Remove an earlier run's table, so that it cannot be taken for this run's."""
    try:
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write reports to {folder}: {error.strerror}. Choose another --report-dir."
        ) from error


def write(report: Report, folder: Path) -> None:
    """Write the table in every form."""
    report_folder.prepare(folder)
    for model in report.models:
        # An earlier run's report would be taken for this one's.
        if not model["report_dir"] and (folder / model["name"] / "report.json").is_file():
            report_folder.prepare(folder / model["name"])
            report_folder.clear_evidence(folder / model["name"], ())
    data = report.to_dict()
    rows = [
        row | {"details": details_of(row), "link": _link(row, folder)} for row in data["models"]
    ]
    page = html.template("index.html.j2").render(report=data, rows=rows)
    texts = (json.dumps(data, indent=2) + "\n", _markdown(data), page, junit.render_models(data))
    for name, text in zip(_FILES, texts, strict=True):
        write_text(folder / name, text)


def _link(row: Row, folder: Path) -> str | None:
    if not row["report_dir"]:
        return None
    return f"./{quote(os.path.relpath(row['report_dir'], folder))}/report.html"


def _markdown(report: Mapping[str, Any]) -> str:
    lines = [f"### tritonproof: {report['verdict'].upper()}", "", f"{report['summary']}.", ""]
    changed = [row for row in report["models"] if row["verdict"] != "unchanged"]
    if changed:
        lines += ["| Model | Verdict | Finding | Time |", "|---|---|---|---|"]
    for number, row in enumerate(changed):
        if sum(map(len, lines)) > _MOST_MARKDOWN:
            lines.append(f"| | | {len(changed) - number:,} more are in report.json. | |")
            break
        verdict = f"**{row['verdict']}**" if row["exit_code"] else row["verdict"]
        finding = "<br>".join(map(_as_text, details_of(row)))
        lines.append(f"| {_as_text(row['name'])} | {verdict} | {finding} | {seconds_of(row)} |")
    if names := [row["name"] for row in report["models"] if row not in changed]:
        lines += ["", f"Unchanged, and not run: {_as_text(', '.join(names), 4000)}"]
    return "\n".join(lines) + "\n"


def _as_text(text: str, longest: int = _LONGEST_CELL) -> str:
    """Only in a code span does GitHub make no link, mention or markup of anything."""
    plain = " ".join(printable(text).split())
    plain = plain if len(plain) <= longest else f"{plain[:longest]}…"
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    # A table is cut into cells before its code is read, whatever backslashes stand before a bar.
    cell = plain.replace("|", "\N{DIVIDES}")
    return f"{fence} {cell} {fence}" if "`" in cell else f"`{cell or ' '}`"
