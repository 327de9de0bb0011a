"""Send requests past the judge, and keep what is needed to explain a failure."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from tritonproof.decoding.settings import Settings
from tritonproof.errors import QueueFull, RequestFailed, ServerError
from tritonproof.reports.report import Json, check_result
from tritonproof.reports.wording import counted
from tritonproof.runners.generation import Generation, Generator, Prompt
from tritonproof.validation.generation.judge import PROMPT_IDS, TEXT, Finding, Judge, fault
from tritonproof.validation.generation.oracle import DECODE, PREFILL
from tritonproof.validation.generation.probes import Ask

Outcome = list[Generation] | RequestFailed


@dataclass(frozen=True)
class Seen:
    check: str
    ask: Ask
    prompt: Prompt
    served: Generation | None
    findings: list[Finding]

    def of(self, part: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.part == part]

    @property
    def worst(self) -> Finding:
        """Of two that fail, the earlier part explains the later."""
        failed = (finding for finding in self.findings if not finding.passed)
        return next(failed, None) or max(
            self.findings, key=lambda f: f.ratio, default=Finding(TEXT)
        )


def attempt(generator: Generator, ask: Ask) -> Outcome:
    try:
        return generator.generate(ask.prompts, ask.settings)
    except QueueFull as error:
        raise ServerError(f"The server is too busy to validate: {error}. Try it later.") from error
    except RequestFailed as error:
        return error


@dataclass
class Trial:
    generator: Generator
    judge: Judge
    # For an int8 model: the same files in process, which a lone request must repeat.
    twin: Generator | None = None
    seen: list[Seen] = field(default_factory=list)

    def send(self, check: str, asks: Sequence[Ask]) -> list[Seen]:
        with ThreadPoolExecutor(len(asks)) as threads:
            outcomes = list(threads.map(lambda ask: attempt(self.generator, ask), asks))
        judged = [
            each
            for ask, outcome in zip(asks, outcomes, strict=True)
            for each in self.rule(check, ask, outcome, alone=len(asks) == 1)
        ]
        self.seen += judged
        return judged

    def rule(self, check: str, ask: Ask, outcome: Outcome, alone: bool = False) -> list[Seen]:
        if isinstance(outcome, RequestFailed):
            failed = fault(TEXT, f"the request failed ({' '.join(str(outcome).split()):.240})")
            return [Seen(check, ask, prompt, None, [failed]) for prompt in ask.prompts]
        twins = attempt(self.twin, ask) if self.twin and alone else None
        judged = []
        for row, (prompt, served) in enumerate(zip(ask.prompts, outcome, strict=True)):
            findings = self.judge.rule(prompt, ask.settings, served)
            findings += _missing(ask.settings, served, self.judge) if self.generator.is_ours else []
            findings += self._against_twin(served, twins[row]) if isinstance(twins, list) else []
            judged.append(Seen(check, ask, prompt, served, findings))
        return judged

    @property
    def failures(self) -> list[Seen]:
        return [each for each in self.seen if not each.worst.passed]

    def result(self, check: str, about: str, part: str | None = None) -> Json:
        """Of a probe check; or of one part of what the data gave."""
        seen = [each for each in self.seen if each.check == check]
        if part:
            findings = [max(own, key=lambda f: f.ratio) for each in seen if (own := each.of(part))]
        else:
            # A prompt of the right length says nothing of what the probe is about.
            told = (
                s for s in seen if not s.worst.passed or len(s.of(PROMPT_IDS)) < len(s.findings)
            )
            findings = [each.worst for each in told]
        name, failed = part or check, [finding for finding in findings if not finding.passed]
        if not findings:
            return check_result(
                name, "skipped", "the engine does not return this" if seen else about
            )
        if not self.judge.tight and part != PROMPT_IDS:
            twinned = self.twin and check not in ("concurrency", "bad-request", "under-load")
            about = (
                "int8, held to its own files" if twinned else "int8, so only seen to be well formed"
            )
        counts = {"requests": len(findings), "failed": len(failed)}
        total = counted(len(findings), "prompt")
        if failed:
            return check_result(
                name, "fail", f"{failed[0].message}, in {len(failed)} of {total}", **counts
            )
        return check_result(name, "pass", f"{total}: {about}", **counts)

    def tolerance_table(self) -> Json:
        tolerances, table = self.judge.tolerances, {}
        for part in (PREFILL, DECODE):
            found = [f for each in self.seen for f in each.findings if f.part == part and f.allowed]
            closest = max(found, key=lambda finding: finding.ratio, default=None)
            allowed = closest.allowed if closest else tolerances.allowed(part)
            table[part] = {
                "error": closest.error if closest else None,
                "allowed": allowed,
                "margin": allowed / closest.error if closest and closest.error else None,
                "reason": tolerances.reason(part, allowed),
                "reference_rounding": tolerances.rounding.error,
                "largest_error": max((finding.error for finding in found), default=None),
            }
        return table

    def _against_twin(self, served: Generation, twin: Generation) -> list[Finding]:
        if served.tokens != twin.tokens:
            return [fault(TEXT, "its tokens are not those that its own files give in process")]
        findings = []
        pairs = {
            PREFILL: (served.prompt_logprobs, twin.prompt_logprobs),
            DECODE: (served.logprobs, twin.logprobs),
        }
        for part, (ours, theirs) in pairs.items():
            steps = zip(ours or (), theirs or (), strict=False)
            if errors := [abs(a.get(token, np.inf) - b[token]) for a, b in steps for token in b]:
                message = f"{part} logprobs are not those that its own files give in process"
                findings.append(
                    Finding(part, message, max(errors), self.judge.tolerances.allowed(part))
                )
        return findings


def _missing(settings: Settings, served: Generation, judge: Judge) -> list[Finding]:
    """Another engine may leave logprobs out. One of ours may not."""
    has_prefill = len(served.prompt_ids or ()) > 1 and not judge.oracle.task.facts.has_encoder
    due = {DECODE: settings.logprobs and not served.logprobs}
    due[PREFILL] = settings.prompt_logprobs and has_prefill and not served.prompt_logprobs
    return [
        fault(part, f"the {part} logprobs are missing") for part, absent in due.items() if absent
    ]
