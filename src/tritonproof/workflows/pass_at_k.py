"""Judge a model that generates code by pass@k on both sides."""

import uuid
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import GenerationRequest
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import ask
from tritonproof.errors import RequestFailed
from tritonproof.files import fingerprint
from tritonproof.plan import Plan
from tritonproof.reports import folder as report_folder
from tritonproof.spec import Spec
from tritonproof.tasks.generation.code import CodeGeneration, Problem
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.quality.scores import ScorePairs, parity_check
from tritonproof.workflows import code_samples

# Samples vary so much that the usual margin could never be decided.
_MARGIN = 0.9


def pass_at_k_checks(plan: Plan) -> list[Check]:
    """Return the check, if the task is to generate code. Refuse settings that it cannot meet."""
    task = plan.judge.task
    spec = plan.spec
    if not isinstance(task, CodeGeneration):
        return []
    if spec.teacher:
        raise spec.mistake("teacher", "for code, run `score` on each model's samples instead.")
    if spec.golden_only:
        return []
    code_samples.open_sandbox(spec, task.options)
    return [PassAtKCheck(spec, task)]


@dataclass
class PassAtKCheck(Check):
    """Samples completions from both sides, runs them, and compares how many problems they solve."""

    name = CheckName.PASS_AT_K
    needs = ("generation", "no-failure")

    spec: Spec
    task: CodeGeneration

    def run(self, context: CheckContext) -> CheckResult:
        spec = self.spec
        session = cast(GenerationSession, context.session)
        problems: dict[str, Problem] = {each.id: each for each in session.fitting_examples}
        options = self.task.options
        try:
            drawn = self._draw(session, list(problems.values()))
        except RequestFailed as error:
            found = Diagnosis("serving", "Greedy decoding was right.")
            return CheckResult(self.name, "fail", f"sampling failed: {error}", 1, diagnosis=found)
        sandbox = code_samples.open_sandbox(spec, options)
        ran = {
            side: code_samples.run_samples(each, problems, sandbox) for side, each in drawn.items()
        }
        ours, theirs = (
            code_samples.chances({name: side[name] for name in problems}, 1)
            for side in ran.values()
        )
        margin = spec.margin if "margin" in spec.model_fields_set else _MARGIN
        scores = ScorePairs("pass@1", ours, theirs, list(problems))
        result = parity_check(self.name, "reference", scores, margin)
        metrics = {side: code_samples.pass_rates(each, options.k) for side, each in ran.items()}
        folder = report_folder.for_run(spec.report_dir, context.run.name)
        reason = "Its greedy decoding is right, and its samples solve fewer problems."
        return replace(
            result,
            headline=result.detail,
            sections={"metrics": metrics},
            notes=(f"The samples are in {report_folder.shown(folder)}.",),
            diagnosis=Diagnosis("serving", reason),
        )

    def _draw(
        self, session: GenerationSession, problems: list[Problem]
    ) -> dict[str, code_samples.Samples]:
        spec = self.spec
        task = self.task
        run = session.run
        count = task.options.samples
        folder = report_folder.for_run(spec.report_dir, run.name)
        report_folder.prepare(folder)
        shared = [vars(task.settings), spec.seed, count, [each.prompt for each in problems]]
        served = (run.files and run.files.hashes) or [session.client.description["url"], run.name]
        # A finished file says nothing of what a server runs today, so only a cut one is resumed.
        sides = {
            "reference": (
                task.identity or uuid.uuid4().hex,
                partial(self._own, session),
                spec.cache,
            ),
            "served": (served, partial(self._served, session), False),
        }
        return {
            side: code_samples.collect(
                folder / f"{side}-samples.jsonl",
                fingerprint([key, shared]),
                problems,
                count,
                sample,
                reusable,
            )
            for side, (key, sample, reusable) in sides.items()
        }

    def _own(self, session: GenerationSession, problem: Problem) -> list[str]:
        task = self.task
        count = task.options.samples
        settings = replace(task.settings, seed=self._seed(problem))
        wanted = count if settings.temperature else 1
        made = session.reference.generate(problem.prompt, settings, wanted)
        return [each.text for each in made] * (count // len(made))

    def _served(self, session: GenerationSession, problem: Problem) -> list[str]:
        task = self.task
        size = task.options.samples if session.client.generator.features.exact_seeds else 1
        texts = []
        for start in range(0, task.options.samples, size):
            settings = replace(task.settings, seed=self._seed(problem, start))
            made = ask(session.client, GenerationRequest((problem.prompt,) * size, settings))
            texts += [each.text for each in made]
        return texts

    def _seed(self, problem: Problem, *more: object) -> int:
        return int(fingerprint([self.spec.seed, problem.id, *more])[:7], 16)
