"""Code generation: parity on a few prompts, and then pass@k from both sides' samples."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from tritonproof.errors import RequestFailed
from tritonproof.files import fingerprint
from tritonproof.reports import folder as report_folder
from tritonproof.serving.server import Server
from tritonproof.tasks.generation.code import CodeGeneration, Problem
from tritonproof.tasks.generation.task import PromptExample
from tritonproof.validation.diagnosis.diagnose import Diagnosis
from tritonproof.validation.generation import samples
from tritonproof.validation.generation.trial import Seen
from tritonproof.validation.generation.validator import GenerationValidator
from tritonproof.validation.quality import Scores, parity_check
from tritonproof.validation.reference import Reference
from tritonproof.validation.target import ValidationTarget

MARGIN = 0.9
_GREEDY_PROBLEMS = 4


class CodeValidator(GenerationValidator):
    _task: CodeGeneration

    @classmethod
    def preflight(cls, subject: ValidationTarget) -> None:
        super().preflight(subject)
        assert isinstance(subject.task, CodeGeneration)
        if subject.spec.teacher:
            raise subject.spec.mistake(
                "teacher", "for code, run `score` on each model's samples instead."
            )
        if not subject.spec.golden_only:
            samples.open_sandbox(subject.spec, subject.task.options)

    def __init__(self, subject: ValidationTarget, reference: Reference) -> None:
        super().__init__(subject, reference)
        self._problems = {each.id: each for each in subject.examples if isinstance(each, Problem)}

    @property
    def _compared(self) -> Sequence[PromptExample]:
        return super()._compared[:_GREEDY_PROBLEMS]

    def _judge_quality(self, scores: Scores, seen: list[Seen]) -> None:
        """pass@k does that, on all the problems."""

    def _compare(self, server: Server) -> None:
        super()._compare(server)
        if self.report.diagnosis:
            return self._record("pass@k", "skipped", "an earlier check failed")
        spec, report, options = self._subject.spec, self.report, self._task.options
        try:
            drawn = self._draw(server)
        except RequestFailed as error:
            return self._fail(
                "pass@k",
                f"sampling failed: {error}",
                Diagnosis("serving", "Greedy decoding was right."),
            )
        sandbox = samples.open_sandbox(spec, options)
        results = {
            side: samples.run_samples(each, self._problems, sandbox) for side, each in drawn.items()
        }
        report.metrics = {
            side: samples.pass_rates(each, options.k) for side, each in results.items()
        }
        report.examples = len(self._problems)
        self.files = {}
        ours, theirs = (
            samples.chances({name: side[name] for name in self._problems}, 1)
            for side in results.values()
        )
        margin = spec.margin if "margin" in spec.model_fields_set else MARGIN
        result = parity_check(
            "pass@k", "pass@1", "reference", (ours, theirs, list(self._problems)), margin
        )
        report.summary = result["detail"]
        return self.add_quality(
            result, "Its greedy decoding is right, and its samples solve fewer problems.", "serving"
        )

    def _draw(self, server: Server) -> dict[str, samples.Samples]:
        subject, task, count = self._subject, self._task, self._task.options.samples
        folder = report_folder.for_run(subject.spec.report_dir, subject.name)
        report_folder.prepare(folder)
        self.report.notes.append(f"The samples are in {report_folder.shown(folder)}.")
        problems = list(self._problems.values())
        manifest = subject.folder.manifest(subject.version) if subject.folder else None
        shared = [vars(task.settings), subject.spec.seed, count, [each.prompt for each in problems]]

        def seed(problem: Problem, *more: object) -> int:
            return int(fingerprint([subject.spec.seed, problem.id, *more])[:7], 16)

        def from_reference(problem: Problem) -> list[str]:
            settings = replace(task.settings, seed=seed(problem))
            made = self._oracle.generate(
                problem.prompt, settings, count if settings.temperature else 1
            )
            return [each.text for each in made] * (count // len(made))

        def from_server(problem: Problem) -> list[str]:
            # Our engine gives each row of a request its own stream, from the seed and its place.
            size = count if self._generator.is_ours else 1
            return [
                each.text
                for start in range(0, count, size)
                for each in self._generator.generate(
                    [problem.prompt] * size, replace(task.settings, seed=seed(problem, start))
                )
            ]

        # A finished file says nothing of what a server runs today, so only a cut one is resumed.
        sides = {
            "reference": (task.identity or uuid.uuid4().hex, from_reference, subject.spec.cache),
            "served": (
                manifest.files if manifest else [server.url, subject.name],
                from_server,
                False,
            ),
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
