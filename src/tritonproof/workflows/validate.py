"""Run `validate`, which compares a model in a repository or behind URLs with its reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tritonproof.benchmark.alternation import with_speed_check
from tritonproof.errors import InputError, TritonproofError
from tritonproof.progress import log
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.validation.cluster.reading import load_examples
from tritonproof.validation.golden_checks import require_golden_settings
from tritonproof.validation.run import Outcome, RunOnServer, Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.turns import run_in_turns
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
    require_golden_settings(spec)
    # A given server is one server, and reading `url` refuses several.
    each = [spec] if server else replicas.each_replica(spec)
    if spec.update_golden and len(each) > 1:
        raise InputError("A golden file is recorded from one server. Give one --url.")
    shown = [replicas.shown_url(given) for given in each if given.url]
    with _planned(name, each[0], module) as validation:
        target = validation.target
        first = replicas.server_opener(name, target.spec, server)
        with validation.prepared(first, len(each)) as run:
            calls = [partial(_run, run, target, given, server) for given in each]
            outcomes = [calls[0]()] if len(calls) == 1 else _run_on_replicas(name, calls)
    place = 0
    report = outcomes[0].report
    if shown:
        configs = [replicas.config_of(name, given) for given in each]
        place, report = replicas.combine(shown, [outcome.report for outcome in outcomes], configs)
    outcome = outcomes[place]
    return deliver(report, target.spec, outcome.case, files=outcome.files)


@contextmanager
def _planned(name: str, given: Spec, module: Any) -> Iterator[Validation]:
    spec, folder = targets.resolve(name, given, module)
    if spec.model is None and module is None and not spec.golden:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name a torch model, a factory, an ONNX file or another server with --reference."
        )
    with targets.opened_task(name, spec, module, folder) as task:
        # A folder that has lost its weights is a mistake in the input, and not a wrong model.
        if folder and folder.readable_manifest(spec.model_version or folder.current_version()):
            protect_real_weights(task.checkpoint, spec, folder)
        target = ValidationTarget(name, spec, task, load_examples(task, spec), folder)
        yield with_speed_check(Validation.plan(target))


def _run(
    run: RunOnServer, target: ValidationTarget, given: Spec, server: OpenServer | None
) -> Outcome:
    """Run the validation on the one server that `given` names."""
    if given.url:
        log.info("Validating %s", replicas.shown_url(given))
        own = {"url": given.url, "server": given.server}
        target = replace(target, spec=target.spec.model_copy(update=own))
    notes = [str(key) for key in unapplied_keys(target.name, given, target.folder)]
    outcome = run(target, replicas.server_opener(target.name, target.spec, server))
    return replace(outcome, report=replace(outcome.report, notes=[*outcome.report.notes, *notes]))


def _run_on_replicas(name: str, calls: Sequence[Callable[[], Outcome]]) -> list[Outcome]:
    """Try every replica, even if one fails or cannot be reached."""
    refusals = []

    def attempt(call: Callable[[], Outcome]) -> Outcome:
        try:
            return call()
        except TritonproofError as error:
            refusals.extend([error] if isinstance(error, InputError) else [])
            return Outcome(error_report(name, error), None, {})

    outcomes = run_in_turns([partial(attempt, call) for call in calls])
    # What every replica refuses is a mistake in the settings.
    if len(refusals) == len(calls):
        raise refusals[0]
    return outcomes
