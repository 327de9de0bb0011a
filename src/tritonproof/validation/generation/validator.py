"""One validation of a model that generates text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version as library_version

import numpy as np

from tritonproof import progress
from tritonproof.decoding.settings import FACTS_FILE, Settings
from tritonproof.errors import LoadRefused, RequestFailed
from tritonproof.reports.report import check_result
from tritonproof.reports.wording import brief, counted
from tritonproof.runners.generation import Generation, Generator, LocalGenerator
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.base import Example
from tritonproof.tasks.generation.task import GenerationTask, PromptExample
from tritonproof.validation import golden
from tritonproof.validation.generation import behaviour, diagnosis, figures
from tritonproof.validation.generation.judge import PROMPT_IDS, TEXT, Finding, Judge
from tritonproof.validation.generation.oracle import DECODE, PREFILL, LogprobTolerances, Oracle
from tritonproof.validation.generation.probes import Ask, Prober
from tritonproof.validation.generation.trial import Seen, Trial, attempt
from tritonproof.validation.judge import OracleFailed
from tritonproof.validation.plan import load_for
from tritonproof.validation.quality import Scores
from tritonproof.validation.reference import Reference
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.validator import Validator

_PARTS = {
    PROMPT_IDS: "the server tokenises as the reference does",
    PREFILL: "the best logprobs at each position of the prompt",
    DECODE: "the best logprobs at each decoded step",
    TEXT: "the text is the reference's, but for near-ties",
}


class GenerationValidator(Validator):
    def __init__(self, subject: ValidationTarget, reference: Reference) -> None:
        super().__init__(subject, reference)
        assert isinstance(subject.task, GenerationTask)
        self._task = subject.task
        self._oracle = Oracle(self._task, reference)
        self._precision: str = subject.spec.precision or "fp32"
        # Sampled text cannot be compared, so the data is decoded greedily.
        self._greedy = replace(self._task.settings, temperature=0.0)
        self._scored = replace(
            self._greedy, logprobs=self._task.options.top_logprobs, prompt_logprobs=True
        )

    def run_reference_first(self, start_server: OpenServer) -> None:
        self.report.notes.append(
            "The reference scores the served tokens, so it ran beside the server."
        )

    def predict_in_process(self, examples: Sequence[Example]) -> list[Generation]:
        oracle = replace(self._oracle, cached=False)
        return [oracle.generate(each.prompt, self._greedy)[0] for each in _prompted(examples)]

    @property
    def _compared(self) -> Sequence[PromptExample]:
        return _prompted(self._subject.examples)

    def _load(self, server: Server) -> None:
        subject, report = self._subject, self.report
        self._generator, report.server, report.version = server.generator(
            subject.name, subject.spec.model_version, self._task
        )
        plain = vars(Settings())
        shown = {
            k: v
            for k, v in vars(self._task.settings).items()
            if v != plain[k] or k in ("max_new_tokens", "temperature")
        }
        report.generation = shown | {
            k: v
            for k, v in vars(self._task.facts).items()
            if v not in (None, "") and k.startswith(("prefix", "forced"))
        }

    def _compare(self, server: Server) -> None:
        trial, report = self._start_trial(server), self.report
        prober = Prober(self._task, self._subject.spec.seed, self._generator.is_ours)
        checks = prober.checks(load_for(self._subject.spec).in_flight)
        with progress.counting("Probing", sum(len(c.rounds) for c in checks), "rounds") as advance:
            for check in checks:
                for asks in check.rounds:
                    trial.send(check.name, asks)
                    advance(1)
                report.checks.append(trial.result(check.name, check.about))
        report.checks.append(behaviour.sampling(trial, prober))
        report.checks.append(behaviour.stops(trial, self._compared[0].prompt, self._scored))
        # Only on a server of our own, since it may be logged as an error.
        if server.managed:
            report.checks.append(behaviour.bad_request(trial, prober, self._scored))
        probes = len(trial.seen)
        self._run_data(trial)
        if not (report.quality and report.quality["status"] != "pass"):
            report.summary = (
                f"{counted(report.examples, 'prompt')} and {probes} probes match the reference"
            )
        self._finish(trial, server)

    def _start_trial(self, server: Server) -> Trial:
        task, oracle, report = self._task, self._oracle, self.report
        progress.log.info("Measuring the reference's own rounding")
        tolerances = LogprobTolerances(oracle, self._precision, self._subject.spec)
        prober, first = (
            Prober(task, self._subject.spec.seed + 1, ours=True),
            self._compared[0].prompt,
        )
        short = replace(
            self._greedy,
            num_beams=1,
            max_new_tokens=min(16, self._greedy.max_new_tokens),
            min_new_tokens=0,
        )
        ids, tokens = task.encode(first)[-128:], oracle.generate(first, short)[0].tokens or [0]
        for sample in (
            (ids, tokens),
            (task.encode(prober.prompt(48)), prober.ids(short.max_new_tokens)),
        ):
            tolerances.calibrate(*sample)
        wanted = oracle.own_tokens(ids, tokens)
        once, again = (
            o.score(ids, tokens, wanted, short)["wanted"]
            for o in (oracle, replace(oracle, cached=False))
        )
        if (gap := float(np.abs(once - again).max())) > 1e-4 * tolerances.rounding.scale:
            raise OracleFailed(f"it changes from run to run: logprobs differ by {brief(gap)}")
        self._reference.release(keep="fp32")
        self._record("reference", "pass", "it gave the same logprobs twice")
        report.precision = self._precision
        lossy = self._precision == "int8"
        same = lossy and server.onnxruntime == library_version("onnxruntime")
        if lossy and not (same and self._local):
            report.notes.append(
                "int8 serving is not proved tightly: its files were not run in process."
            )
        return Trial(
            self._generator, Judge(oracle, tolerances, not lossy), self._local if same else None
        )

    def _run_data(self, trial: Trial) -> None:
        examples, report = self._compared, self.report
        ours, seen, unsettled = [], [], 0
        with progress.counting("Comparing", len(examples), "prompts") as advance:
            for example in examples:
                ours.append(self._oracle.generate(example.prompt, self._greedy)[0])
                [each] = trial.send("data", [Ask((example.prompt,), self._scored)])
                unsettled += not self._settle_beams(trial.judge, each, ours[-1])
                seen.append(each)
                advance(1)
        report.checks += [trial.result("data", about, part) for part, about in _PARTS.items()]
        self.predictions = [each.served for each in seen]
        scores = Scores(self._task, examples, ours, self.predictions)
        scores.add_to(report)
        self.files = figures.add(
            report, self._oracle, self._generator, examples, ours, self.predictions
        )
        ties = [f.message for each in seen for f in each.findings if f.tie and f.passed]
        if ties:
            report.notes.append(
                f"{counted(len(ties), 'text')} left the reference's. In the first, {ties[0]}."
            )
        self._hold_to_threshold()
        if self._precision == "int8" or unsettled:
            self._judge_quality(scores, seen)

    def _judge_quality(self, scores: Scores, seen: list[Seen]) -> None:
        margin = self._subject.spec.margin
        labelled = any(example.labelled for example in scores.examples)
        by_token = (
            None if labelled else figures.token_agreement(self._oracle, self._greedy, seen, margin)
        )
        reason = "Its text has lost more quality than the margin allows."
        self.add_quality(
            by_token or scores.quality_check(margin), reason, "export" if self._local else "unknown"
        )

    def _settle_beams(self, judge: Judge, seen: Seen, ours: Generation) -> bool:
        """False if only the quality of many such texts can tell whether this one is right."""
        tokens = seen.served and seen.served.tokens
        if (
            self._greedy.num_beams == 1
            or not tokens
            or tokens == ours.tokens
            or not seen.worst.passed
        ):
            return True
        if self._precision != "fp32":
            # At a coarse precision, a near-tie in pruning can lead to a clearly other text.
            return False
        ids = self._task.encode(seen.prompt)
        gap = abs(
            judge.sequence_score(ids, ours.tokens or [], self._greedy)
            - judge.sequence_score(ids, tokens, self._greedy)
        )
        message = f"beam search gave another text, whose score differs by {brief(gap)}"
        seen.findings.append(
            Finding(TEXT, message, gap, 2 * judge.tolerances.allowed(DECODE), tie=True)
        )
        return True

    def _hold_to_threshold(self) -> None:
        least, found = self._task.options.min_rouge_l, self.report.agreement.get("rougeL", 0) / 100
        if least is not None:
            detail = f"ROUGE-L against the reference is {found:.3f} (least allowed {least:g})"
            result = check_result("rouge", "pass" if found >= least else "fail", detail)
            self.add_quality(result, "The spec's 'min_rouge_l' was missed.", "unknown")

    def _finish(self, trial: Trial, server: Server) -> None:
        report, subject = self.report, self._subject
        report.tolerances = trial.tolerance_table()
        report.observations = [
            {
                "check": s.check,
                "rows": len(s.ask.prompts),
                "length": len(self._task.encode(s.prompt)),
                "ratio": s.worst.ratio,
                "passed": s.worst.passed,
            }
            for s in trial.seen[:1500]
        ]
        if skipped := [
            c["name"]
            for c in report.checks
            if c["name"] in _PARTS
            and c["status"] == "skipped"
            and not self._generator.is_ours
            and any(self.predictions)
        ]:
            report.notes.append(
                f"Not checked, since the engine does not return them: {', '.join(skipped)}."
            )
        if trial.failures:
            progress.log.info("Finding where it broke")
            summary = (
                f"{diagnosis.telling_failure(trial).worst.message}, in {len(trial.failures)} of "
                f"{counted(len(trial.seen), 'prompt')}"
            )
            told = (
                server.generator(
                    subject.name, subject.spec.model_version, self._task, tell_all=True
                )[0]
                if self._generator.is_ours
                else self._generator
            )
            self._diagnosed(
                summary,
                diagnosis.diagnose(trial, self._local, told, lambda: server.reset(subject.name)),
            )

    @cached_property
    def _local(self) -> Generator | None:
        files = self._subject.files
        with suppress(LoadRefused):
            return LocalGenerator(files) if files and (files / FACTS_FILE).is_file() else None
        return None

    def _golden_entry(self, example: Example) -> golden.Entry:
        [prompted] = _prompted([example])
        outcome = attempt(
            self._generator, Ask((prompted.prompt,), replace(self._scored, prompt_logprobs=False))
        )
        if isinstance(outcome, RequestFailed):
            raise outcome
        [served], ids = outcome, self._task.encode(prompted.prompt)
        if self._generator.is_ours and not served.logprobs:
            raise RequestFailed("the logprobs are missing")
        tokens = served.tokens or []
        steps = list(zip(tokens, served.logprobs or (), strict=False))
        tie = 2 * self.report.tolerances.get(DECODE, {}).get("allowed", 0)
        ties = [
            golden.Tie(step=at, token=other, text=self._task.text_of(ids, [*tokens[:at], other]))
            for at, (own, step) in enumerate(steps)
            for other, logprob in step.items()
            if other != own and abs(logprob - step[own]) <= tie and self._greedy.num_beams == 1
        ]
        # Not every engine scores the end token.
        values = [step[own] for own, step in steps if own not in self._task.facts.end_ids]
        entry = golden.Entry.of(
            example, served, {DECODE: np.array(values[: golden.MAX_VALUES])} if steps else {}
        )
        return entry.model_copy(update={"tokens": tokens, "near_ties": ties})


def _prompted(examples: Sequence[Example]) -> list[PromptExample]:
    return [each for each in examples if isinstance(each, PromptExample)]
