"""The `doctor` and `provision` commands, which examine and prepare this machine."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tritonproof.cli import flags
from tritonproof.cli.flags import with_flags
from tritonproof.cli.models import Options, SpecFile
from tritonproof.cli.output import AsJson, say, say_json

app = typer.Typer()


@app.command()
@with_flags(("Reference", [flags.DEVICE]), flags.REMOTE, flags.LAUNCH)
def doctor(spec: SpecFile = None, as_json: AsJson = False, *, options: Options) -> None:
    """Say what works on this machine, and how to mend what does not.

    Example: tritonproof doctor --url grpc://localhost:8001
    """
    from tritonproof.api import load_settings
    from tritonproof.workflows.doctor import examine

    results = []
    for result in examine(load_settings(spec, options)):
        results.append(result)
        if not as_json:
            state = "ok" if result.works else "BROKEN" if result.required else "absent"
            say(f"{state:<7} {result.name}: {result.detail}")
    healthy = all(result.works for result in results if result.required)
    if as_json:
        say_json({"schema_version": 1, "ok": healthy, "checks": [asdict(r) for r in results]})
    raise typer.Exit(0 if healthy else 3)


@app.command()
@with_flags(("Runtime", [flags.PACKAGES]))
def provision(
    download: Annotated[
        Path | None, typer.Option(help="Also save its wheels in this folder.")
    ] = None,
    wheels: Annotated[Path | None, typer.Option(help="Install from saved wheels only.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build it anew.")] = False,
    spec: SpecFile = None,
    *,
    options: Options,
) -> None:
    """Set up the embedded Triton ahead of time, or for a machine with no network.

    Example: tritonproof provision --download wheels
    """
    from tritonproof.api import load_settings
    from tritonproof.serving.embedded import prove
    from tritonproof.serving.runtime import Runtime

    runtime = Runtime.locate(load_settings(spec, options).server.packages)
    runtime.ensure(prove, wheels, force)
    say(f"The runtime in {runtime.folder} is ready.")
    if download:
        runtime.download(download)
        say(f"Its wheels, for Python {runtime.interpreter.version}, are in {download}.")
