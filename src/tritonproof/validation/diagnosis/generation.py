"""Finds which stage made a generation wrong, and when the fault shows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tritonproof.reports.results import Diagnosis
from tritonproof.validation.diagnosis.decoder_stages import first_wrong_stage
from tritonproof.validation.diagnosis.investigation import Explanation, Investigation
from tritonproof.validation.generation.deployment import GenerationDeployment, GenerationRequest
from tritonproof.validation.generation.probes import CROSSING, SHORT_PARTNER
from tritonproof.validation.generation.reference import DECODE, PREFILL, PROMPT_IDS, TEXT
from tritonproof.validation.request_log import Observation, RequestLog

if TYPE_CHECKING:
    from tritonproof.validation.generation.session import GenerationSession


class GenerationInvestigation(Investigation):
    """Tells the graphs from the decode loop, and both from the server's default settings."""

    def __init__(
        self, log: RequestLog, session: "GenerationSession", reset: Callable[[], bool]
    ) -> None:
        super().__init__(log, session.deployment, session.comparator, reset)
        self._session = session

    def explain(self) -> Explanation:
        diagnosis, rounds = super().explain()
        prompts = [list(p) if isinstance(p, tuple) else p for p in self._request.prompts]
        shown = prompts[0] if len(prompts) == 1 else prompts
        return diagnosis.hinting(f"Prompt: {shown!r:.160}"), rounds

    def blame_files(self) -> Explanation | None:
        local = self._session.local
        if local is None or self.passes(local):
            return None
        reason = "Its graphs and tokenizer show the error in process too, with no server."
        diagnosis, rounds = self._explanation("export", reason)
        if wrong := self._wrong_stage(local):
            diagnosis = replace(diagnosis, pipeline_stage=wrong[0], stage_model=wrong[1])
        return diagnosis, rounds

    def blame_server(self) -> Explanation:
        session = self._session
        target = session.target
        defaults = session.task.defaults.stating_all
        told_everything = GenerationDeployment.on(
            session.server, target.name, target.spec.model_version, defaults
        )
        if self.passes(told_everything):
            reason = (
                "It is right when a request gives every setting, so the server's defaults are not "
                "the reference's."
            )
            return self._explanation("config", reason)
        if session.local:
            reason = "Its graphs are right in process; the error arises in the loop around them."
            return self._explanation("serving", reason)
        reason = "There are no graphs at hand to run in process, to tell export from serving."
        return self._explanation("unknown", reason)

    @property
    def _request(self) -> GenerationRequest:
        return self.failure.comparison.request

    def _explanation(self, stage: str, reason: str) -> Explanation:
        trigger = _trigger(self.log.observations, self._session.probes.thresholds)
        return Diagnosis(stage, reason, trigger=trigger), [self.failure.alone]

    def _wrong_stage(self, local: GenerationDeployment) -> tuple[int, str] | None:
        """Only wrong logprobs come from a graph, and not wrong prompt ids or stops."""
        session = self._session
        files = session.target.files
        round = self.failure.alone
        for comparison in self.comparator.compare(round, local.send(round)):
            if files and not comparison.passed and comparison.worst.part in (PREFILL, DECODE):
                made = comparison.answer
                reference = session.reference.cached
                return first_wrong_stage(files, reference, session.precision, made)
        return None


def _trigger(seen: Sequence[Observation], thresholds: Sequence[int]) -> str:
    failures = [each for each in seen if not each.passed]
    compared = {part for each in seen for part in each.parts}
    parts = {part for each in failures for part in each.failed_parts}
    if not any(each.answered for each in failures):
        return f"Requests go wrong for {len(failures)} of {len(seen)} prompts."
    if PROMPT_IDS in parts:
        return "It starts in tokenising, before the model runs."
    if any(each.check == "thresholds" for each in failures) and (
        threshold := _first_threshold(failures, thresholds)
    ):
        return f"Only past {threshold:,} tokens, where the model's config changes how it computes."
    if all(each.traits.rows > 1 or each.concurrent for each in failures):
        return "Only in a batch of unequal prompts. Each prompt alone is right."
    if {each.check for each in failures} <= {"lengths", "long-decode", "thresholds"}:
        return "Only in long sequences."
    if parts == {TEXT} and DECODE in compared:
        return "The logprobs are right, and the choice of tokens is not: see penalties and stops."
    if DECODE in parts and PREFILL in compared - parts:
        return "Only in cached steps. The prompt's own logprobs are right."
    return f"On {len(failures)} of {len(seen)} prompts."


def _first_threshold(failures: Sequence[Observation], thresholds: Sequence[int]) -> int | None:
    """Return the last threshold that every failed request reached, if there is one."""
    # The short prompt that goes with a long one says nothing of where the fault starts.
    lengths = [
        each.traits.length
        for each in failures
        if each.check != "thresholds" or each.traits.length > SHORT_PARTNER
    ]
    return max((n for n in thresholds if n <= min(lengths, default=0) + 2 * CROSSING), default=None)
