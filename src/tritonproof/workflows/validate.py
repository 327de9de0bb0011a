"""Run `validate`, which compares a model in a repository or behind URLs with its reference."""

from dataclasses import replace
from typing import Any

from tritonproof.errors import InputError, TritonproofError
from tritonproof.progress import log
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.tasks import open_task
from tritonproof.validation.cluster.reading import load_examples
from tritonproof.validation.golden import require_golden_settings
from tritonproof.validation.run import Outcome, Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows import replicas, targets
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.random_weights import protect_real_weights
from tritonproof.workflows.reporting import deliver, error_report


def run_validate(
    name: str, spec: Spec, module: Any = None, server: OpenServer | None = None
) -> Report:
    """Validate the named model on each of its servers, and write its reports.

    Nothing in the repository changes. `module` is a reference that the caller has loaded.
    `server` replaces the spec's own.
    """
    # A given server is one server, and reading `url` refuses several.
    urls = [spec.url] if server or len(spec.urls) < 2 else list(spec.urls)
    if spec.update_golden and len(urls) > 1:
        raise InputError("A golden file is recorded from one server. Give one --url.")
    each = [spec.model_copy(update={"url": url}) if url else spec for url in urls]
    shown = [replicas.shown_url(given) for given in each if given.url]
    validation = _plan(name, each[0], module)
    if len(each) == 1:
        outcomes = [_run(validation, each[0], server)]
    else:
        outcomes = _run_on_replicas(validation, each)
    place = 0
    report = outcomes[0].report
    if shown:
        place, report = replicas.combine(shown, [outcome.report for outcome in outcomes])
    outcome = outcomes[place]
    return deliver(report, validation.target.spec, outcome.case, files=outcome.files)


def _plan(name: str, given: Spec, module: Any) -> Validation:
    require_golden_settings(given)
    spec, folder = targets.resolve(name, given, module is not None)
    if spec.model is None and module is None:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name the torch model with --reference."
        )
    task = open_task(spec, module)
    # A folder that has lost its weights is a mistake in the input, and not a wrong model.
    if folder and folder.readable_manifest(spec.model_version or folder.current_version()):
        protect_real_weights(task.checkpoint, spec, folder)
    return Validation.plan(ValidationTarget(name, spec, task, load_examples(task, spec), folder))


def _run(validation: Validation, given: Spec, server: OpenServer | None = None) -> Outcome:
    """Run the validation on the one server that `given` names."""
    target = validation.target
    if given.url:
        target = replace(target, spec=target.spec.model_copy(update={"url": given.url}))
    notes = [str(key) for key in unapplied_keys(target.name, given, target.folder)]
    start_server = replicas.server_opener(target.name, target.spec, server)
    outcome = replace(validation, target=target).run(start_server)
    return replace(outcome, report=replace(outcome.report, notes=[*outcome.report.notes, *notes]))


def _run_on_replicas(validation: Validation, each: list[Spec]) -> list[Outcome]:
    """Try every replica, even after one that fails or cannot be reached."""
    outcomes = []
    refusals = []
    for given in each:
        log.info("Validating %s", replicas.shown_url(given))
        try:
            outcomes.append(_run(validation, given))
        except TritonproofError as error:
            outcomes.append(Outcome(error_report(validation.target.name, error), None, {}))
            refusals += [error] if isinstance(error, InputError) else []
    # What every replica refuses is a mistake in the settings.
    if len(refusals) == len(each):
        raise refusals[0]
    return outcomes
