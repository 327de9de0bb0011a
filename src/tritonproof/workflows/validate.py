"""Run `validate`, which compares a model in a repository or behind URLs with its reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tritonproof.cluster.reading import load_examples
from tritonproof.errors import InputError, TritonproofError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.plan import Plan
from tritonproof.progress import log
from tritonproof.reports.building import Draft
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.validation.engine import Validation
from tritonproof.validation.turns import run_in_turns
from tritonproof.workflows import replicas, targets
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.random_weights import protect_real_weights
from tritonproof.workflows.reporting import deliver, error_draft
from tritonproof.workflows.unreferenced import run_unreferenced
from tritonproof.workflows.validation_job import ValidationJob, require_golden_settings


def run_validate(
    name: str, spec: Spec, own_reference: Any = None, server: OpenServer | None = None
) -> Report:
    """Validate the named model on each of its servers, and write its reports.

    Nothing in the repository changes. `own_reference` is one that the caller has loaded.
    `server` replaces the spec's own.
    """
    require_golden_settings(spec)
    # A given server is one server, and reading `url` refuses several.
    each = [spec] if server else replicas.each_replica(spec)
    if spec.update_golden and len(each) > 1:
        raise InputError("A golden file is recorded from one server. Give one --url.")
    # A malformed URL is refused before any work is done.
    for given in (given for given in each if given.url):
        replicas.shown_url(given)
    resolved, folder = targets.resolve(name, each[0], own_reference)
    if resolved.model is None and own_reference is None and not resolved.golden:
        calls = [partial(_run_alone, name, resolved, given, folder, server) for given in each]
        return _deliver(name, each, _run_on_replicas(name, calls), resolved)
    with _planned(name, resolved, folder, own_reference) as plan:
        first = replicas.server_opener(name, plan.spec, server)
        with ValidationJob.full(plan).prepared(first, len(each)) as validation:
            calls = [partial(_run, validation, plan, given, server) for given in each]
            drafts = _run_on_replicas(name, calls)
    return _deliver(name, each, drafts, plan.spec)


def _deliver(name: str, each: Sequence[Spec], drafts: Sequence[Draft], spec: Spec) -> Report:
    draft = drafts[0]
    if shown := [replicas.shown_url(given) for given in each if given.url]:
        draft = replicas.combine(shown, drafts, [replicas.config_of(name, one) for one in each])
    return deliver(draft, spec).report


def _on_server_of(given: Spec, spec: Spec) -> Spec:
    if not given.url:
        return spec
    log.info("Validating %s", replicas.shown_url(given))
    return spec.model_copy(update={"url": given.url, "server": given.server})


def _run_alone(
    name: str, spec: Spec, given: Spec, folder: ModelFolder | None, server: OpenServer | None
) -> Draft:
    spec = _on_server_of(given, spec)
    return run_unreferenced(name, spec, folder, replicas.server_opener(name, spec, server))


@contextmanager
def _planned(
    name: str, spec: Spec, folder: ModelFolder | None, own_reference: Any
) -> Iterator[Plan]:
    with targets.opened_judge(name, spec, own_reference, folder) as judge:
        # A folder that has lost its weights is a mistake in the input, and not a wrong model.
        if folder and folder.readable_manifest(spec.model_version or folder.current_version()):
            protect_real_weights(judge.task.checkpoint, spec, folder)
        yield Plan(name, spec, judge, load_examples(judge.task, spec), folder)


def _run(validation: Validation, plan: Plan, given: Spec, server: OpenServer | None) -> Draft:
    """Run the validation on the one server that `given` names."""
    plan = replace(plan, spec=_on_server_of(given, plan.spec))
    notes = [str(key) for key in unapplied_keys(plan.name, given, plan.folder)]
    start_server = replicas.server_opener(plan.name, plan.spec, server)
    draft = ValidationJob.run_on(validation, plan, start_server)
    return draft.adding(notes=notes)


def _run_on_replicas(name: str, calls: Sequence[Callable[[], Draft]]) -> list[Draft]:
    """Try every replica, even if one fails or cannot be reached."""
    if len(calls) == 1:
        return [calls[0]()]
    refusals = []

    def attempt(call: Callable[[], Draft]) -> Draft:
        try:
            return call()
        except TritonproofError as error:
            if isinstance(error, InputError):
                refusals.append(error)
            return error_draft(name, error)

    drafts = run_in_turns([partial(attempt, call) for call in calls])
    # What every replica refuses is a mistake in the settings.
    if len(refusals) == len(calls):
        raise refusals[0]
    return drafts
