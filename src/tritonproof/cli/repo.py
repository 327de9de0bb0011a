"""Define the `repo` commands, which list, verify, lint, roll back and prune a repository."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritonproof.cli import flags
from tritonproof.cli.flags import with_flags
from tritonproof.cli.output import AsJson, say, say_json
from tritonproof.progress import log
from tritonproof.reports.wording import counted

if TYPE_CHECKING:
    from tritonproof.model_repository.layout import ModelFolder
    from tritonproof.spec import Spec

app = typer.Typer(help="Look after a model repository.", no_args_is_help=True)

AnyName = Annotated[str | None, typer.Argument(help="One model. Default: all.")]
Options = dict[str, Any]


def _spec_and_folders(
    name: str | None, options: Options, stages: bool = False
) -> tuple["Spec", list["ModelFolder"]]:
    from tritonproof.model_repository.storage import mirror_at, open_repository
    from tritonproof.model_repository.upkeep import folders
    from tritonproof.spec.loading import load_spec

    spec = load_spec(None, options)
    root = open_repository(spec.repository)
    mirror = mirror_at(root)
    unfinished = mirror.unfinished if mirror else ()
    for key in sorted(key for key in unfinished if "/" not in key):
        log.warning(
            "%s/%s is unfinished. Unless it is being published, export it again or delete it.",
            spec.repository,
            key,
        )
    return spec, folders(root, name, stages)


def _print_result(as_json: bool, result: dict[str, Any], lines: list[str]) -> None:
    if as_json:
        say_json({"schema_version": 1} | result)
    else:
        say("\n".join(lines) or "The repository holds no model.")


@app.command("list")
@with_flags(("Repository", [flags.REPOSITORY]))
def list_models(name: AnyName = None, as_json: AsJson = False, *, options: Options) -> None:
    """Show each model's versions and verdicts. A star marks the one that is served.

    Example: tritonproof repo list --repository models
    """
    from tritonproof.model_repository.upkeep import describe

    models = [describe(folder) for folder in _spec_and_folders(name, options)[1]]
    lines = []
    for model in models:
        lines.append(model["name"])
        for entry in model["versions"]:
            star = "*" if entry["version"] == model["current"] else " "
            facts = (entry.get(key) or "" for key in ("precision", "created", "source"))
            remarks = [entry.get("caveat"), entry.get("released") is False and "not released"]
            verdict = entry["verdict"] or "no manifest"
            line = f"  {star} {entry['version']:<3} {verdict:<12} {'  '.join(facts)}".rstrip()
            lines.append(line + "".join(f"  ({remark})" for remark in remarks if remark))
    _print_result(as_json, {"models": models}, lines)


@app.command()
@with_flags(("Repository", [flags.REPOSITORY]))
def verify(name: AnyName = None, as_json: AsJson = False, *, options: Options) -> None:
    """Check every file against the hashes in its manifest.

    Example: tritonproof repo verify my-model
    """
    from tritonproof.model_repository import upkeep

    models = [upkeep.verify(folder) for folder in _spec_and_folders(name, options)[1]]
    lines = []
    for model in models:
        state = "DAMAGED" if model["problems"] else "ok" if model["verified"] else "unverified"
        lines.append(
            f"{state}  {model['name']} · {counted(len(model['verified']), 'version')} hashed"
        )
        lines += [f"    {line}" for line in (*model["problems"], *model["notes"])]
    intact = not any(model["problems"] for model in models)
    _print_result(as_json, {"ok": intact, "models": models}, lines)
    raise typer.Exit(0 if intact else 1)


@app.command()
@with_flags(("Repository", [flags.REPOSITORY, flags.RELEASE]))
def lint(name: AnyName = None, as_json: AsJson = False, *, options: Options) -> None:
    """Find what Triton would refuse, with no server.

    Example: tritonproof repo lint --repository models --triton-release 24.10
    """
    from tritonproof.model_repository.lint import lint as lint_model
    from tritonproof.model_repository.releases import release
    from tritonproof.model_repository.storage import fetch

    spec, folders = _spec_and_folders(name, options, stages=True)
    target = release(spec.triton_release) if spec.triton_release else None
    findings = [finding for folder in folders for finding in lint_model(fetch(folder), target)]
    errors = sum(finding.severity == "error" for finding in findings)
    total = (
        f"{counted(len(folders), 'model')}: {counted(errors, 'error')}, "
        f"{counted(len(findings) - errors, 'warning')}"
    )
    result = {"ok": not errors, "findings": [asdict(finding) for finding in findings]}
    _print_result(as_json, result, [*map(str, findings), total])
    raise typer.Exit(1 if errors else 0)


@app.command()
@with_flags(("Repository", [flags.REPOSITORY, flags.OVERWRITE, flags.LOCK_TIMEOUT]))
def rollback(
    name: Annotated[str, typer.Argument(help="The model.")],
    to: Annotated[int | None, typer.Option(help="Default: the last pass before.")] = None,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Serve an earlier version, with the config that it was published with.

    Example: tritonproof repo rollback my-model --to 2
    """
    from tritonproof.model_repository.upkeep import roll_back

    spec, [folder] = _spec_and_folders(name, options)
    result = roll_back(folder, to, spec.lock_timeout, spec.overwrite_config)
    _print_result(
        as_json, result, [f"{name} now serves version {result['to']} ({result['verdict']})"]
    )


@app.command()
@with_flags(("Repository", [flags.REPOSITORY, flags.LOCK_TIMEOUT]))
def prune(
    name: AnyName = None,
    keep: Annotated[int, typer.Option(min=0, help="How many of the newest releases to keep.")] = 3,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Delete old versions. What is served, pinned or made by others always stays.

    So does the newest pass, and unless --keep is 0, the version that a rollback would go to.

    Example: tritonproof repo prune my-model --keep 3
    """
    from tritonproof.model_repository import upkeep

    spec, folders = _spec_and_folders(name, options)
    models = [upkeep.prune(folder, keep, spec.lock_timeout) for folder in folders]
    lines = [f"{m['name']}: removed {m['removed'] or 'none'}, kept {m['kept']}" for m in models]
    _print_result(as_json, {"models": models}, lines)
