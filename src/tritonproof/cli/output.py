"""Print results to standard output, and progress to standard error."""

import json
import logging
import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from tritonproof.progress import log
from tritonproof.redaction import redact, redact_values
from tritonproof.reports.wording import printable

if TYPE_CHECKING:
    from tritonproof.reports.report import Report

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_COLOURS = {"pass": "green", "fail": "red", "error": "red"}


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr, flush=True)


def show_progress() -> None:
    """Send the package's progress messages and warnings to standard error."""
    log.handlers[:] = [_Lines()]
    log.setLevel(logging.INFO)
    log.propagate = False


def say(text: str) -> None:
    """Print text to standard output, made safe for a terminal."""
    print(printable(redact(text)), flush=True)


def say_json(value: object) -> None:
    """Print a value to standard output as JSON."""
    print(json.dumps(redact_values(value), indent=2, default=str), flush=True)


def finish(report: "Report", as_json: bool) -> NoReturn:
    """Print a report, and end the command with the report's exit code."""
    if as_json:
        say_json(report.to_dict())
    else:
        from rich.console import Console
        from rich.text import Text

        text = Text(str(report))
        text.stylize(f"bold {_COLOURS.get(report.verdict, 'yellow')}", 0, len(report.verdict))
        Console(soft_wrap=True).print(text)
    raise typer.Exit(report.exit_code)
