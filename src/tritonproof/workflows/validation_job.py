"""Refuse what can be refused early, choose a validation's further checks, and run it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tritonproof.benchmark.alternation import speed_checks
from tritonproof.cluster.driver import compare_on_cluster
from tritonproof.core.deployment import Deployment
from tritonproof.deployments import deployment_on
from tritonproof.errors import InputError
from tritonproof.plan import Plan
from tritonproof.reports.building import Draft
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.spec.fields import SOURCE_KEYS
from tritonproof.validation import golden
from tritonproof.validation.checks import Check, installed_checks
from tritonproof.validation.engine import Validation
from tritonproof.validation.golden_checks import GoldenCheck, GoldenRecording
from tritonproof.validation.modality import Modality
from tritonproof.validation.session import Session
from tritonproof.workflows.pass_at_k import pass_at_k_checks
from tritonproof.workflows.teacher import measure_teacher, teacher_of


@dataclass(frozen=True)
class ValidationJob:
    """A validation that is ready to start."""

    plan: Plan
    # These run after the modality's own.
    further_checks: Sequence[Check] = ()
    teacher: Plan | None = None
    golden_files: golden.GoldenFiles | None = None
    # Picks the checks that compare answers, in place of the modality's own.
    choose_checks: Callable[[Session], Iterable[Check]] | None = None

    @classmethod
    def full(cls, plan: Plan, compares_speed: bool = True) -> "ValidationJob":
        """Return a full validation, or raise for settings that should not cost an export."""
        _require_compatible(plan)
        further = [*pass_at_k_checks(plan), *installed_checks()]
        if compares_speed:
            further += speed_checks(plan)
        return cls(plan, further, teacher_of(plan), _golden_files(plan))

    def run(self, start_server: OpenServer) -> Draft:
        """Open the reference, start the server, and validate the model there."""
        with self.prepared(start_server) as validation:
            return self.run_on(validation, self.plan, start_server)

    @contextmanager
    def prepared(self, first_server: OpenServer, replicas: int = 1) -> Iterator[Validation]:
        """Open the reference, and do all the work that must come before any server starts."""
        plan = self.plan
        with plan.opened(asked_again=replicas > 1) as modality:
            closing = list(self.further_checks)
            if self.teacher:
                closing.append(measure_teacher(self.teacher, modality))
            if self.golden_files:
                closing.append(_golden_check(plan, self.golden_files, modality))
            if plan.reference_first:
                modality.run_reference_first(partial(_deployment, plan, first_server))
            yield Validation(modality, closing, self.choose_checks)

    @staticmethod
    def run_on(validation: Validation, plan: Plan, start_server: OpenServer) -> Draft:
        """Run a prepared validation on one server, which is the one that `plan` names."""
        data_pass = partial(compare_on_cluster, plan) if plan.spec.ray else None
        with _deployment(plan, start_server) as deployment:
            return validation.on(deployment, plan.spec, data_pass)


def require_golden_settings(spec: Spec) -> None:
    """Refuse golden flags that lack a file, or that contradict each other."""
    if (spec.golden_only or spec.update_golden) and not spec.golden:
        raise InputError("No golden file is named. Add --golden FILE.")
    if spec.golden_only and spec.update_golden:
        raise InputError(
            "Outputs are recorded only once they match the reference. Drop --golden-only."
        )


@contextmanager
def _deployment(plan: Plan, start_server: OpenServer) -> Iterator[Deployment]:
    with start_server() as server:
        yield deployment_on(server, plan.name, plan.spec.model_version)


def _require_compatible(plan: Plan) -> None:
    spec = plan.spec
    if spec.ray and plan.reference_first:
        raise spec.mistake(
            "ray", "each worker runs the reference beside its server, so it cannot run first."
        )
    ahead = {"ray": spec.ray, "teacher": spec.teacher, "reference-first": plan.reference_first}
    for flag, is_set in ahead.items():
        if spec.stop_early and is_set:
            raise spec.mistake(
                "stop_early", f"--{flag} runs all of the data ahead. Leave one of the two out."
            )


def _golden_files(plan: Plan) -> golden.GoldenFiles | None:
    """Refuse a bad file. A precision that is left unsaid is only known once the model answers."""
    if not plan.spec.golden:
        return None
    files = golden.GoldenFiles(plan.spec.golden)
    precision = plan.standard.declared_precision
    if plan.spec.update_golden:
        if precision:
            files.require_replaceable(precision)
        return files
    recorded = files.read(precision)
    if precision or files.is_one_file:
        golden.require_same_data(recorded, files.path(recorded.precision), plan.examples)
    return files


def _golden_check(plan: Plan, files: golden.GoldenFiles, modality: Modality) -> Check:
    if not plan.spec.update_golden:
        return GoldenCheck(files, modality)
    keys = {*SOURCE_KEYS, "task_options"}
    if plan.judge.opaque:
        # It has no say in how examples are encoded, and its URL may hold a password.
        keys -= {"model", "example_inputs"}
    settings: dict[str, Any] = plan.spec.model_dump(
        mode="json", include=keys, exclude_defaults=True
    )
    return GoldenRecording(files, modality, settings)
