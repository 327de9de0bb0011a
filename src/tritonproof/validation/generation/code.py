"""Validates code generation by parity on a few prompts, and then by pass@k on both sides."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from tritonproof.errors import RequestFailed
from tritonproof.files import fingerprint
from tritonproof.reports import folder as report_folder
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.tasks.generation.code import CodeGeneration, Problem
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.generation import samples
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.generation.validator import GenerationValidator
from tritonproof.validation.quality.scores import parity_check
from tritonproof.validation.target import ValidationTarget

MARGIN = 0.9
_GREEDY_PROBLEMS = 4


class CodeSession(GenerationSession):
    """Compares greedy decoding on a few problems, and leaves quality to pass@k on them all."""

    task: CodeGeneration

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.problems = {each.id: cast(Problem, each) for each in self.examples}
        self.examples = self.examples[:_GREEDY_PROBLEMS]

    def quality_checks(self, context: CheckContext) -> Iterator[Check]:
        yield PassAtKCheck(self)


class CodeValidator(GenerationValidator):
    """The validator for every task whose `kind` is "code"."""

    session_class = CodeSession

    @classmethod
    def preflight(cls, target: ValidationTarget) -> None:
        spec = target.spec
        if spec.teacher:
            raise spec.mistake("teacher", "for code, run `score` on each model's samples instead.")
        if not spec.golden_only:
            samples.open_sandbox(spec, cast(CodeGeneration, target.task).options)


@dataclass
class PassAtKCheck(Check):
    """Samples completions from both sides, runs them, and compares how many problems they solve."""

    needs = ("reference", "no-failure")

    session: CodeSession
    name: str = "pass@k"

    def run(self, context: CheckContext) -> CheckResult:
        spec = context.spec
        problems = self.session.problems
        options = self.session.task.options
        try:
            drawn = self._draw()
        except RequestFailed as error:
            found = Diagnosis("serving", "Greedy decoding was right.")
            return CheckResult(self.name, "fail", f"sampling failed: {error}", 1, diagnosis=found)
        sandbox = samples.open_sandbox(spec, options)
        ran = {side: samples.run_samples(each, problems, sandbox) for side, each in drawn.items()}
        ours, theirs = (
            samples.chances({name: side[name] for name in problems}, 1) for side in ran.values()
        )
        margin = spec.margin if "margin" in spec.model_fields_set else MARGIN
        scores = (ours, theirs, list(problems))
        result = parity_check(self.name, "pass@1", "reference", scores, margin)
        metrics = {side: samples.pass_rates(each, options.k) for side, each in ran.items()}
        folder = report_folder.for_run(spec.report_dir, context.target.name)
        reason = "Its greedy decoding is right, and its samples solve fewer problems."
        return replace(
            result,
            headline=result.detail,
            sections={"metrics": metrics},
            notes=(f"The samples are in {report_folder.shown(folder)}.",),
            diagnosis=Diagnosis("serving", reason),
        )

    def _draw(self) -> dict[str, samples.Samples]:
        session = self.session
        target = session.target
        task = session.task
        count = task.options.samples
        folder = report_folder.for_run(target.spec.report_dir, target.name)
        report_folder.prepare(folder)
        problems = list(session.problems.values())
        shared = [vars(task.settings), target.spec.seed, count, [each.prompt for each in problems]]
        served = target.manifest.files if target.manifest else [session.server.url, target.name]
        # A finished file says nothing of what a server runs today, so only a cut one is resumed.
        sides = {
            "reference": (task.identity or uuid.uuid4().hex, self._own, target.spec.cache),
            "served": (served, self._served, False),
        }
        return {
            side: samples.collect(
                folder / f"{side}-samples.jsonl",
                fingerprint([key, shared]),
                problems,
                count,
                sample,
                reusable,
            )
            for side, (key, sample, reusable) in sides.items()
        }

    def _own(self, problem: Problem) -> list[str]:
        task = self.session.task
        count = task.options.samples
        settings = replace(task.settings, seed=self._seed(problem))
        wanted = count if settings.temperature else 1
        made = self.session.reference.generate(problem.prompt, settings, wanted)
        return [each.text for each in made] * (count // len(made))

    def _served(self, problem: Problem) -> list[str]:
        task = self.session.task
        deployment = self.session.deployment
        size = task.options.samples if deployment.generator.features.exact_seeds else 1
        return [
            each.text
            for start in range(0, task.options.samples, size)
            for each in deployment.generate(
                [problem.prompt] * size, replace(task.settings, seed=self._seed(problem, start))
            )
        ]

    def _seed(self, problem: Problem, *more: object) -> int:
        return int(fingerprint([self.session.target.spec.seed, problem.id, *more])[:7], 16)
