"""Read a gate's settings, judge what must be judged, and write its reports."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, did_you_mean
from tritonproof.model_repository.layout import model_names
from tritonproof.model_repository.origins import shown
from tritonproof.model_repository.storage import open_repository
from tritonproof.reports import folder as report_folder
from tritonproof.reports import gate
from tritonproof.reports.gate import ModelRow
from tritonproof.reports.report import Report
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import derived_name
from tritonproof.spec.locations import located
from tritonproof.spec.suite import Suite, load_suite
from tritonproof.workflows.gate.listing import Job, listing, models_in

# These name something of one model's.
_OF_ONE_MODEL = ("url", "model_version", "golden", "codec", "teacher")


def run_gate(suite_file: Path | None, options: Mapping[str, Any]) -> Report:
    """Validate every model of a repository. The option `reference` names its base."""
    given = {key: value for key, value in options.items() if key != "reference"}
    folder = Path(given.get("report_dir") or report_folder.DEFAULT_ROOT).absolute()
    gate.prepare(folder)
    for key in (key for key in _OF_ONE_MODEL if given.get(key)):
        flag = key.replace("_", "-")
        raise InputError(f"--{flag} is for one model. Leave --all out, or put it in a suite.")
    suite = load_suite(suite_file, given)
    folder = (suite.defaults.report_dir or folder).absolute()
    gate.prepare(folder)
    root = open_repository(suite.repository)
    base = _open_base(options.get("reference"), root)
    specs = _specs_by_name(suite, root)
    entries = list(listing(root, base, specs, suite.excused))
    rows = [each for each in entries if isinstance(each, ModelRow)]
    jobs = [
        (each, specs.get(each.name, suite.defaults)) for each in entries if isinstance(each, Job)
    ]
    if jobs:
        rows += _judged(jobs, suite, folder, root, base)
    name = root.name if isinstance(suite.repository, Path) else str(suite.repository)
    report = gate.report_of(name, rows, folder)
    gate.write(report, folder)
    return report


def _open_base(place: str | os.PathLike[str] | None, root: Path) -> Path | None:
    if place is None:
        return None
    text = os.fspath(place)
    if not (text.startswith("s3://") or Path(text).expanduser().is_dir()):
        raise InputError(
            "With --all, --reference is the repository as it was: a folder, or s3://bucket/prefix."
        )
    base = open_repository(located(os.path.expanduser(text), Path()))  # noqa: PTH111
    if base.resolve() == root.resolve():
        raise InputError("--reference is the repository itself, so nothing could differ from it.")
    if not models_in(base) and any(not name.startswith(".") for name in model_names(base)):
        raise InputError(f"{shown(base)} has folders, and no model. Name the repository inside it.")
    return base


def _specs_by_name(suite: Suite, root: Path) -> dict[str, Spec]:
    names = models_in(root)
    if not names:
        raise InputError(f"{shown(root)} holds no model. Check --repository.")
    specs: dict[str, Spec] = {}
    for spec in (layout for each in suite.specs for layout in each_layout(each)):
        if specs.setdefault(derived_name(spec), spec) is not spec:
            raise spec.mistake("name", f"'{derived_name(spec)}' is listed twice. Keep one.")
    # A misspelt name would leave its model with less than was meant for it.
    for name in (name for name in (*specs, *suite.excused) if name not in names):
        raise InputError(
            f"The suite names '{name}', which {shown(root)} lacks. {did_you_mean(name, names)}"
        )
    return specs


def _judged(
    jobs: Sequence[tuple[Job, Spec]], suite: Suite, folder: Path, root: Path, base: Path | None
) -> Iterator[ModelRow]:
    # A gate in which nothing has changed needs none of the engine.
    from tritonproof.workflows.gate.judging import Judges

    # Models with the same server settings come together, since they share a server.
    ordered = sorted(jobs, key=lambda pair: repr(pair[1].server))
    with closing(Judges(root, base, [job.name for job, _ in jobs])) as judges:
        for job, spec in ordered:
            own = {"repository": suite.repository, "report_dir": folder / job.name}
            yield judges.judge(job, spec.model_copy(update=own))
