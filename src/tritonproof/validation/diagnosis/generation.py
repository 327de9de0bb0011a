"""Finds which stage made a generation wrong, and when the fault shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritonproof.core.chat import Chat
from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import TextConnection
from tritonproof.core.generation import Generation, GenerationRequest
from tritonproof.core.results import Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.validation.diagnosis.chats import template_mistake
from tritonproof.validation.diagnosis.edits import EditDiagnosis
from tritonproof.validation.diagnosis.investigation import Explanation, Investigation
from tritonproof.validation.generation.probes import CROSSING, SHORT_PARTNER
from tritonproof.validation.generation.reference import DECODE, PREFILL, PROMPT_IDS, TEXT
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.request_log import Observation, RequestLog
from tritonproof.validation.tensors.stages import reference_boundaries

_LONG_CHECKS = {CheckName.LENGTHS, CheckName.LONG_DECODE, CheckName.THRESHOLDS, CheckName.PREFIXES}
_OPTIONAL_CHECKS = {CheckName.TOOLS, CheckName.RESPONSE_FORMAT}


class GenerationInvestigation(Investigation):
    """Tells the graphs from the decode loop, and both from the server's default settings."""

    def __init__(self, log: RequestLog, session: GenerationSession) -> None:
        super().__init__(log, session.client, session.comparator, session.deployment.reset)
        self._session = session
        self._seen = list(log.observations)

    def explain(self) -> Explanation:
        self._try_prompts_alone()
        diagnosis, rounds = super().explain()
        prompts = [list(p) if isinstance(p, tuple) else p for p in self._request.prompts]
        shown = prompts[0] if len(prompts) == 1 else prompts
        return replace(diagnosis, input=f"{shown!r:.160}"), rounds

    def _try_prompts_alone(self) -> None:
        """Before a batch is blamed, see whether one of its prompts fails by itself."""
        if len(self._request.prompts) < 2 and not self.failure.round.concurrent:
            return
        for prompt in self._request.prompts:
            round = Round([replace(self._request, prompts=(prompt,))])
            [comparison] = self.comparator.compare(round, self.client.send(round))
            if comparison.fails_by(self.cause):
                self._seen.append(Observation.of("alone", comparison))
                self.failure = replace(self.failure, round=round, comparison=comparison)
                return

    def blame_files(self) -> Explanation | None:
        local = self._session.in_process
        if local is None or self.passes(local):
            return None
        reason = "Its graphs and tokenizer show the error in process too, with no server."
        diagnosis, rounds = self._explanation("export", reason)
        if wrong := self._wrong_stage(local):
            diagnosis = replace(diagnosis, pipeline_stage=wrong[0], stage_model=wrong[1])
        return diagnosis, rounds

    def blame_server(self) -> Explanation:
        session = self._session
        if not session.comparator.features.takes_settings:
            if self.cause.kind == "error":
                return self._explanation("serving", "The script fails on what the reference takes.")
            settings = session.task.greedy
            reason = (
                "The script takes no settings, and the reference had "
                f"max_new_tokens={settings.max_new_tokens} and num_beams={settings.num_beams}. "
                "If the script means others, or sets a language, give them with --option."
            )
            return self._explanation("unknown", reason)
        if mistake := self._template_mistake():
            trigger = "Only through the chat endpoint." if self._plain_prompts_pass else None
            return Diagnosis("config", mistake, trigger=trigger), [self.failure.alone]
        told_everything = session.deployment.connect_text(session.task.defaults.stating_all)
        if self.passes(told_everything):
            reason = (
                "It is right when a request gives every setting, so the server's defaults are not "
                "the reference's."
            )
            return self._explanation("config", reason)
        if session.in_process:
            reason = "Its graphs are right in process; the error arises in the loop around them."
            return self._explanation("serving", reason)
        if _is_constrained(self._request):
            reason = "The engine does not hold the answer to what the request demands."
            return self._explanation("serving", reason)
        reason = "There are no graphs at hand to run in process, to tell export from serving."
        return self._explanation("unknown", reason)

    @property
    def _plain_prompts_pass(self) -> bool:
        plain = [each for each in self._seen if each.check == CheckName.LENGTHS]
        has_plain = bool(plain) and not self._session.comparator.features.only_chat
        return has_plain and all(each.passed for each in plain)

    def _template_mistake(self) -> str | None:
        failed = self.failure.comparison
        served = failed.answer
        if not (served and served.turn):
            return None
        # The prompt is right if its ids are, or if the logprobs are and only the text is wrong.
        if failed.worst.part != PROMPT_IDS and served.prompt_ids:
            return None
        if failed.worst.part == TEXT and (served.logprobs or _is_constrained(self._request)):
            return None
        first = replace(self._request, settings=replace(self._request.settings, max_new_tokens=1))
        only_in_chats = self._plain_prompts_pass and not self.passes(self.client, Round([first]))
        return template_mistake(self._session.comparator, failed, only_in_chats)

    @property
    def _request(self) -> GenerationRequest:
        return self.failure.comparison.request

    def _explanation(self, stage: str, reason: str) -> Explanation:
        edits = EditDiagnosis(
            self.log,
            self._session.run.constants,
            lambda request: not self.passes(self.client, Round([request])),
        )
        of_edits = edits.trigger()
        trigger = of_edits.words if of_edits else self._end_token_trigger()
        trigger = trigger or _trigger(self._seen, self._session.probes.thresholds)
        whole = replace(self._request, settings=replace(self._request.settings, stream=False))
        if whole != self._request and self.passes(self.client, Round([whole])):
            trigger = "Only in a stream. If no client streams, give --ignore stream."
        elif failed := {each.check for each in self._seen if not each.passed} & _OPTIONAL_CHECKS:
            trigger = f"If no client needs that, give --ignore {min(failed)}."
        return Diagnosis(stage, reason, trigger=trigger), [self.failure.alone]

    def _end_token_trigger(self) -> str | None:
        """Name the end token at which the reference stops and the engine goes on."""
        served = self.failure.comparison.answer
        request = self._request
        if served is None or request.settings.temperature or request.settings.forced_token_ids:
            return None
        reference = self._session.reference
        for prompt in map(self._session.comparator.features.sendable, request.prompts):
            [own] = reference.generate(prompt, request.settings)
            tokens = own.tokens or []
            if served.tokens:
                goes_on = served.tokens[: len(tokens)] == tokens != served.tokens
            else:
                goes_on = served.text.startswith(own.text) and served.text != own.text
            if goes_on and set(tokens[-1:]) & set(reference.task.facts.end_ids):
                return (
                    f"Only where the answer ends on {reference.spelt(tokens[-1])}, which it passes."
                )
        return None

    def _wrong_stage(self, local: TextConnection) -> tuple[int, str] | None:
        """Only wrong logprobs come from a graph, and not wrong prompt ids or stops."""
        round = self.failure.alone
        for comparison in self.comparator.compare(round, local.send(round)):
            if not comparison.passed and comparison.worst.part in (PREFILL, DECODE):
                return self._first_wrong_stage(comparison.answer)
        return None

    def _first_wrong_stage(self, wrong: Generation) -> tuple[int, str] | None:
        """Return the number and file of the first stage that is wrong on these tokens.

        Each stage is given the reference's hidden state, so an error in one does not spread. The
        logprobs are known to be wrong, so if every boundary is right, the last stage is at fault.
        """
        session = self._session
        decoder = session.decoder
        assert decoder
        files = decoder.stage_files()
        if len(files) < 2 or session.precision.quantised or not wrong.prompt_ids:
            return None
        names = decoder.boundaries()
        ids = np.array([[*wrong.prompt_ids, *(wrong.tokens or [])[:-1]]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        hidden = reference_boundaries(session.run.reference, session.precision, names, inputs)
        if hidden is None:
            return None
        known = {"input_ids": ids, "position_ids": np.arange(ids.size)[None], **hidden.values}
        for number, name in enumerate(names):
            given = decoder.run_stage(number, known, len(wrong.prompt_ids))
            if not hidden.compare(name, {name: given}).passed:
                return number + 1, files[number]
        return len(files), files[-1]


def _is_constrained(request: GenerationRequest) -> bool:
    return any(isinstance(each, Chat) and each.is_constrained for each in request.prompts)


def _trigger(seen: Sequence[Observation], thresholds: Sequence[int]) -> str:
    failures = [each for each in seen if not each.passed]
    compared = {part for each in seen for part in each.parts}
    parts = {part for each in failures for part in each.failed_parts}
    if not any(each.answered for each in failures):
        return f"Requests go wrong for {len(failures)} of {len(seen)} prompts."
    if PROMPT_IDS in parts:
        return "It starts in tokenising, before the model runs."
    if any(each.check == CheckName.THRESHOLDS for each in failures) and (
        threshold := _first_threshold(failures, thresholds)
    ):
        return f"Only past {threshold:,} tokens, where the model's config changes how it computes."
    if all(each.traits.rows > 1 or each.concurrent for each in failures):
        return "Only in a batch of unequal prompts. Each prompt alone is right."
    passing = [each.traits.length for each in seen if each.passed]
    shortest = min(each.traits.length for each in failures)
    if passing and max(passing) < shortest and failures[0].traits.unit == "samples":
        return (
            f"Only on longer sounds: {max(passing):,} samples are right, and {shortest:,} are not."
        )
    if {each.check for each in failures} <= _LONG_CHECKS:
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
        if each.check != CheckName.THRESHOLDS or each.traits.length > SHORT_PARTNER
    ]
    return max((n for n in thresholds if n <= min(lengths, default=0) + 2 * CROSSING), default=None)
