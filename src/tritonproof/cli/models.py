"""Define the commands that export, validate, benchmark and serve models."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritonproof.cli import flags
from tritonproof.cli.flags import with_flags
from tritonproof.cli.output import AsJson, finish, say, say_json
from tritonproof.errors import InputError, ServerError

if TYPE_CHECKING:
    from tritonproof.workflows.export import Export

app = typer.Typer()

Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face id, a folder, a YAML spec, an ONNX file, or package.module:factory."
    ),
]
Name = Annotated[str, typer.Argument(help="A model in the repository or on the server.")]
SpecFile = Annotated[Path | None, typer.Option("--spec", help="Settings, as a YAML spec.")]
BenchmarkOnly = Annotated[
    bool, typer.Option("--benchmark-only", help="Only measure: load no reference, compare nothing.")
]
Options = dict[str, Any]

_COMPARING = (flags.DATA, flags.VALIDATION, flags.REFERENCE_SERVER)
_FOR_ANY_RUN = ("data", "limit", "precision", "task", "repository", "report-dir")
_DEPLOYED = (flags.MODEL, *_COMPARING, flags.BENCHMARK, flags.REMOTE, flags.LAUNCH)


@app.command()
@with_flags(
    flags.MODEL,
    flags.ARTIFACT,
    flags.PUBLISHING,
    *_COMPARING,
    flags.CLUSTER,
    flags.LAUNCH,
    common=(*_FOR_ANY_RUN, "name", "reference", "interface", "golden", "no-cache"),
)
def check(model: Model, as_json: AsJson = False, *, options: Options) -> None:
    """Export, serve and validate a model, and publish it only if it passed.

    Example: tritonproof check ./my-model --data dev.csv
    """
    from tritonproof import api

    finish(api.check(model, **options), as_json)


@app.command()
@with_flags(
    flags.MODEL,
    flags.ARTIFACT,
    flags.SERVING,
    ("Model", [flags.REFERENCE]),
    common=("name", "repository", "precision", "interface", "format", "stages", "serve"),
)
def export(
    model: Model,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the stages.")] = False,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Export a model, marked as unvalidated. A version that passed stays served.

    Example: tritonproof export ./my-model --precision fp16
    """
    from tritonproof import api

    if dry_run:
        from tritonproof.spec.layouts import each_layout
        from tritonproof.spec.loading import load_spec
        from tritonproof.workflows.dry_run import describe, plan_export

        plans = [plan_export(layout) for layout in each_layout(load_spec(model, options))]
        if as_json:
            say_json(plans[0] | {"layouts": plans[1:]})
        else:
            say("\n".join(map(describe, plans)))
        return
    result = api.export(model, **options)
    if as_json:
        say_json(asdict(result))
    else:
        say("\n".join(map(_describe_export, (result, *result.layouts))))


def _describe_export(result: "Export") -> str:
    """Say what was exported, and what that changed about the version that is served."""
    change = ""
    verdict = result.previous_verdict or "no manifest"
    if not result.served:
        change = f"Version {result.previous_version} ({verdict}) is still served."
    elif result.previous_version not in (None, result.version):
        change = (
            f"It is now served. Version {result.previous_version} ({verdict}) was served before."
        )
    elif result.previous_verdict not in (None, result.verdict):
        change = f"Its verdict was {result.previous_verdict}, under other settings. Check it again."
    unchanged = result.previous_version and not change
    word = "EXPORTED" if not result.reused else "UNCHANGED" if unchanged else "UPDATED"
    if not result.served:
        word = "HELD"
    standing = ", ".join(filter(None, [result.verdict, result.caveat]))
    line = f"{word}  {result.name} v{result.version} · {standing} · {result.path}"
    return f"{line}\n      {change}" if change else line


@app.command()
@with_flags(*_DEPLOYED, flags.CLUSTER, common=("reference", "url", *_FOR_ANY_RUN, "ignore"))
def validate(
    name: Annotated[
        str | None, typer.Argument(help="A model in the repository or on the server.")
    ] = None,
    every_model: Annotated[
        bool,
        typer.Option("--all", help="Every model. --reference is then the repository as it was."),
    ] = False,
    spec: SpecFile = None,
    benchmark_only: BenchmarkOnly = False,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Compare a model in a repository, or behind --url, with its reference.

    Example: tritonproof validate reviews --repository models --reference ./my-model
    """
    from tritonproof import api

    if benchmark_only:
        if every_model or name is None:
            raise InputError("--benchmark-only measures one model. Name it, and leave --all out.")
        finish(api.bench(name, spec=spec, benchmark_only=True, **options), as_json)
    if "benchmark" in options and "compare_speed" not in options:
        raise InputError("Flags about load need `bench`, or `validate --benchmark-only`.")
    finish(api.validate(name, spec=spec, all=every_model, **options), as_json)


@app.command()
@with_flags(
    *_DEPLOYED,
    common=("url", "repository", "data", "clients", "batch-size", "rate", "max-p99", "report-dir"),
)
def bench(
    name: Name,
    spec: SpecFile = None,
    benchmark_only: BenchmarkOnly = False,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Measure a model under load, and check what it answers there.

    Example: tritonproof bench my-model --clients 1,8 --max-p99 300
    """
    from tritonproof import api

    finish(api.bench(name, spec=spec, benchmark_only=benchmark_only, **options), as_json)


@app.command()
@with_flags(
    flags.TUNING,
    flags.MODEL,
    flags.DATA,
    flags.VALIDATION,
    flags.LAUNCH,
    common=("latency-bound", "precisions", "publish", "repository", "data", "report-dir"),
)
def tune(name: Name, spec: SpecFile = None, as_json: AsJson = False, *, options: Options) -> None:
    """Find the config that serves the most under a latency bound, and is still right.

    Example: tritonproof tune my-model --latency-bound 200
    """
    from tritonproof import api

    finish(api.tune(name, spec=spec, **options), as_json)


@app.command()
@with_flags(("Model", [flags.REPOSITORY, flags.CODEC]), flags.REMOTE, flags.LAUNCH)
def replay(
    case: Annotated[Path, typer.Argument(help="A case-N.npz from a report folder.")],
    spec: SpecFile = None,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Send the requests of a saved failing case again.

    Example: tritonproof replay tritonproof-reports/my-model/case-1.npz
    """
    from tritonproof import api

    finish(api.replay(case, spec=spec, **options), as_json)


@app.command()
@with_flags(("Model", [flags.REPOSITORY]), flags.LAUNCH)
def serve(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all that load.")] = None,
    poll: Annotated[
        bool, typer.Option("--poll", help="Take up new versions as they come.")
    ] = False,
    spec: SpecFile = None,
    *,
    options: Options,
) -> None:
    """Run Triton on the repository, on loopback, until Ctrl-C.

    Example: tritonproof serve my-model --http-port 8000
    """
    from tritonproof import api
    from tritonproof.workflows.serve import host

    with host(api.load_settings(spec, options), names or (), poll) as (server, managed):
        say(
            f"Serving {', '.join(server.models) or 'no model yet'}\n"
            f"  grpc://{server.grpc_address}\n  http://{server.http_address}\n"
            f"  Log: {managed.log.path}"
        )
        while managed.log.exit_status() is None:
            time.sleep(0.2)
        raise ServerError("Triton stopped.")
