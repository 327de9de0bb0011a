"""Decide which models of a repository are run, and say why each of the others is not."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tritonproof.model_repository.changes import Changes, breaking_changes, is_model
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder, top_models
from tritonproof.model_repository.storage import open_repository
from tritonproof.reports.gate import ModelRow
from tritonproof.spec.locations import Location


@dataclass(frozen=True)
class Job:
    """A model that is to be run."""

    name: str
    # Against a base: "new", or the first file that differs.
    change: str | None = None
    is_in_base: bool = False
    breaking: tuple[str, ...] = ()


def models_in(root: Path) -> list[str]:
    """Return the models' names, without our own stages, and folders that hold no model."""
    return [name for name in top_models(root) if is_model(ModelFolder(root, name))]


def ensembles_of_steps(root: Path, excused: Collection[str]) -> dict[str, list[str]]:
    """For each step whose served versions are all run by ensembles, return those ensembles."""
    owners = defaultdict(list)
    run = defaultdict(set)
    steps = {
        name: {each.name: version for each, version in members(ModelFolder(root, name), None)}
        for name in models_in(root)
        if name not in excused
    }
    for name, own in steps.items():
        # Ensembles that hold each other would leave none to be run.
        for step in (each for each in own if name not in steps.get(each, ())):
            owners[step].append(name)
            run[step].add(own[step])
    served = {step: set(ModelFolder(root, step).served_versions()) for step in owners}
    return {step: names for step, names in owners.items() if served[step] <= run[step]}


def uncovered_models(
    place: Location, named: Collection[str], excused: Collection[str]
) -> list[str]:
    """Return the models that are neither named nor excused, and are no ensemble's step."""
    root = open_repository(place)
    if not root.is_dir():
        return []
    accounted = {*named, *excused, *ensembles_of_steps(root, excused)}
    return [name for name in models_in(root) if name not in accounted]


def listing(
    root: Path, base: Path | None, named: Collection[str], excused: Mapping[str, str]
) -> Iterator[Job | ModelRow]:
    """Yield a job or a finished row for each model. A step that the suite has `named` is run."""
    changes = Changes(root, base) if base else None
    names = models_in(root)
    before = models_in(base) if base else []
    owners = ensembles_of_steps(root, excused)
    for name in sorted({*names, *before}):
        if name not in names:
            yield ModelRow(name, "removed", "the base has it, so its clients would fail")
            continue
        job = _job(name, changes, name in before)
        if name in excused:
            yield ModelRow(name, "excused", excused[name], change=job.change, breaking=job.breaking)
        elif changes and not job.change:
            yield ModelRow(name, "unchanged", "its files, config and steps are those of the base")
        elif name in owners and name not in named:
            summary = f"a step of {', '.join(owners[name])}"
            yield ModelRow(name, "covered", summary, change=job.change, breaking=job.breaking)
        else:
            yield job


def _job(name: str, changes: Changes | None, is_in_base: bool) -> Job:
    if changes is None:
        return Job(name)
    if not is_in_base:
        return Job(name, "new")
    change = changes.reason_to_run(name)
    configs = (ModelFolder(root, name).config() for root in (changes.base, changes.root))
    return Job(name, change, True, tuple(breaking_changes(*configs)) if change else ())
