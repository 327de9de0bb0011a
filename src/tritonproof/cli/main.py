"""The entry point of the `tritonproof` command."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import traceback
from typing import Annotated, Any

import typer

from tritonproof.cli import machine, models, repo, tools
from tritonproof.cli.help import PlainHelpGroup
from tritonproof.cli.output import show_progress
from tritonproof.errors import EnvironmentProblem, TritonproofError
from tritonproof.redaction import redact
from tritonproof.reports.wording import printable

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _RootGroup(PlainHelpGroup):
    """Cleans the usage errors, which Typer prints by itself and which quote what was typed."""

    def invoke(self, ctx: Any) -> Any:
        has_header = any(re.match(r"--(reference-)?header\b", word) for word in ctx.args)
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = redact(error.message)
            if has_header and "unexpected extra argument" in error.message:
                error.message = "There are too many arguments. Quote a header as 'Name: value'."
            raise


app = typer.Typer(cls=_RootGroup, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(models.app)
app.add_typer(tools.app)
app.add_typer(machine.app)
app.add_typer(repo.app, name="repo")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tritonproof {version('tritonproof')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Prove that the model Triton serves is the model you trained, or find where it broke.

    Exit codes: 0 pass, 1 the model failed, 2 bad input, 3 the environment failed, 4 inconclusive.
    """


def main() -> None:
    """Run the command line, and turn errors and signals into a message and an exit code."""
    # Unwinding stops the server and clears scratch files, which the default action would not.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # oneDNN keeps a kernel for each shape that it meets, and its default 1,024 take some 200 MB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    show_progress()
    # Importing and tracing make millions of lasting objects. The collector would walk them all,
    # again and again, and once more on the way out.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tritonproof")
    except (TritonproofError, OSError) as error:
        print(printable(redact(f"Error: {error}")), file=sys.stderr)
        sys.exit(getattr(error, "exit_code", EnvironmentProblem.exit_code))
    except Exception:
        # Python's own exit code, 1, would read as a verdict on the model.
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        print("Error: this is a fault in tritonproof. Please report it.", file=sys.stderr)
        sys.exit(EnvironmentProblem.exit_code)
