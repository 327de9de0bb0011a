"""The `init`, `schema` and `score` commands, which need no server."""

from pathlib import Path
from typing import Annotated

import typer

from tritonproof.cli import flags
from tritonproof.cli.flags import with_flags
from tritonproof.cli.models import Options, SpecFile
from tritonproof.cli.output import AsJson, say, say_json
from tritonproof.errors import InputError
from tritonproof.reports.wording import counted

app = typer.Typer()


@app.command()
@with_flags(("Model", [flags.NAME, *flags.MODEL[1], flags.REFERENCE]))
def init(
    model: Annotated[str | None, typer.Argument(help="As for `check`.")] = None,
    every_model: Annotated[
        bool, typer.Option("--all", help="Write a suite for the repository.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="Default: NAME.yaml, or suite.yaml.")] = None,
    *,
    options: Options,
) -> None:
    """Write a commented spec for a model, and its JSON Schema beside it.

    Example: tritonproof init ./my-model --output release.yaml
    """
    from tritonproof.spec.loading import load_spec
    from tritonproof.workflows.gate.init import write_suite
    from tritonproof.workflows.init import write_spec

    if every_model == (model is not None) or (model and "repository" in options):
        raise InputError("Name one model, or give --all and its --repository.")
    write = write_suite if every_model else write_spec
    say(f"Wrote {write(load_spec(model, options), output)}")


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema.

    Example: tritonproof schema
    """
    from tritonproof.spec.schema import json_schema

    say_json(json_schema())


@app.command()
@with_flags(("Problems", [flags.SOURCE, flags.RUN_CODE]))
def score(
    samples: Annotated[Path, typer.Argument(help="JSON Lines with task_id and completion.")],
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one a core.")] = None,
    spec: SpecFile = None,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Run saved completions against their problems' tests, and print pass@k.

    Example: tritonproof score samples.jsonl --data HumanEval.jsonl.gz --run-code
    """
    from tritonproof.spec.loading import load_spec
    from tritonproof.workflows.score import run_score

    result = run_score(samples, load_spec(spec, options), workers)
    if as_json:
        say_json(result)
        return
    rates = "  ".join(f"{name} {rate:.3f}" for name, rate in result["metrics"].items())
    say(f"{rates} on {counted(result['problems'], 'problem')}")
    say("\n".join(f"  {count:>6,}  {outcome}" for outcome, count in result["outcomes"].items()))
    if left := result["problems_without_samples"]:
        say(f"Left out for having no samples: {counted(left, 'problem')}")
