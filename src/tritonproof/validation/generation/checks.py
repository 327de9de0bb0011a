"""Holds those checks of generating models that need the data, or the reference's own text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tritonproof.decoding.settings import Settings
from tritonproof.reports.results import CheckResult, Diagnosis, pass_if
from tritonproof.reports.wording import counted
from tritonproof.runners.generation import comparable
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.deployment import Round
from tritonproof.validation.generation import figures
from tritonproof.validation.generation.deployment import GenerationRequest
from tritonproof.validation.generation.probes import GenerationProbes
from tritonproof.validation.generation.reference import DECODE, PREFILL, PROMPT_IDS, TEXT

if TYPE_CHECKING:
    from tritonproof.validation.generation.session import GenerationSession

PARTS = {
    PROMPT_IDS: "the server tokenises as the reference does",
    PREFILL: "the best logprobs at each position of the prompt",
    DECODE: "the best logprobs at each decoded step",
    TEXT: "the text is the reference's, but for near-ties",
}


@dataclass
class StopsCheck(Check):
    """Tries the token limit, streaming, and a stop string from the reference's own text."""

    session: "GenerationSession"
    name: str = "stops"

    def run(self, context: CheckContext) -> CheckResult:
        prompt = self.session.examples[0].prompt
        plain = _short(self.session.scored, 16)
        text = comparable(self.session.reference.generate(prompt, plain)[0].text)
        stop = (text[len(text) // 2 :][:3] or "\n",)
        features = self.session.comparator.features
        changes: dict[str, dict[str, object]] = {
            "the token limit": {"max_new_tokens": 1},
            "streaming": {"stream": True},
            "a stop string": {"stop": stop},
        }
        changes = {name: each for name, each in changes.items() if not each.keys() & features.lacks}
        tried = list(changes.values())
        # A stop string may not be found in pieces that were spelt alone.
        if not ({"stop", "stream"} & features.lacks or features.streams_tokens_alone):
            tried.append({"stop": stop, "stream": True})
        requests = [GenerationRequest((prompt,), plain.changed(each)) for each in tried]
        return context.compare(self.name, ", ".join(changes), requests)


@dataclass
class BadRequestCheck(Check):
    """Sends a prompt that is too long between two good ones. A server may log that as an error."""

    needs = ("reference", "managed-server")

    session: "GenerationSession"
    probes: GenerationProbes
    name: str = "bad-request"

    def run(self, context: CheckContext) -> CheckResult:
        if not self.session.comparator.features.whole_context:
            return CheckResult(self.name, "skipped", "the engine sets its own limit on prompts")
        good = GenerationRequest((self.probes.prompt(6),), _short(self.session.scored, 2))
        bad = GenerationRequest((self.probes.too_long(),), good.settings, must_fail=True)
        rounds = [Round.together([good, bad, good])]
        return context.compare_rounds(self.name, "an over-long prompt fails alone", rounds)


@dataclass
class PromptsCheck(Check):
    """Sends the user's prompts, and gives a result for each part of their answers."""

    session: "GenerationSession"
    name: str = TEXT

    def run(self, context: CheckContext) -> Iterator[CheckResult]:
        session = self.session
        probes = len(context.log.observations)
        data = context.data
        results = []
        for part in session.parts:
            tally = data.tallies[part]
            about = PARTS[part]
            about = about if tally.compared else "the engine does not return this"
            results.append(tally.result(part, about, session.unit))
        *others, text = results
        generator = session.deployment.generator
        notes = []
        if ties := data.near_ties:
            notes.append(
                f"{counted(len(ties), 'text')} left the reference's. In the first, {ties[0]}."
            )
        skipped = [result.name for result in results if result.status == "skipped"]
        if skipped and any(data.served) and not generator.features.promises_logprobs:
            notes.append(
                f"Not checked, since the engine does not return them: {', '.join(skipped)}."
            )
        prompts = counted(len(session.examples), session.unit)
        headline = f"{prompts} and {probes} probes match the reference"
        text = context.scores.added_to(replace(text, headline=headline, notes=tuple(notes)))
        yield from others
        yield figures.with_figures(
            text, context.scores, session.reference, generator, session.examples
        )


@dataclass
class RougeCheck(Check):
    """Holds the mean ROUGE-L between the two sides to the least that the spec allows."""

    least: float
    name: str = "rouge"

    def run(self, context: CheckContext) -> CheckResult:
        found = context.scores.agreement.get("rougeL", 0) / 100
        return CheckResult(
            self.name,
            pass_if(found >= self.least),
            f"ROUGE-L against the reference is {found:.3f} (least allowed {self.least:g})",
            len(context.scores.examples),
            judges_quality=True,
            diagnosis=Diagnosis("unknown", "The spec's 'min_rouge_l' was missed."),
        )


@dataclass
class TextQualityCheck(Check):
    """Judges texts that may rightly differ: by ROUGE-L against targets, or else token by token."""

    session: "GenerationSession"
    name: str = "quality"

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        margin = context.spec.margin
        data = context.data
        result = None
        well_formed = not any(tally.failed for tally in data.tallies.values())
        if well_formed and not any(example.labelled for example in session.examples):
            result = figures.token_agreement(
                session.reference, session.greedy, session.examples, data.served, margin
            )
        stage = "export" if session.local else "unknown"
        diagnosis = Diagnosis(stage, "Its text has lost more quality than the margin allows.")
        return replace(result or context.scores.quality_check(margin), diagnosis=diagnosis)


def _short(settings: Settings, tokens: int) -> Settings:
    limit = min(tokens, settings.max_new_tokens)
    return replace(settings, num_beams=1, stop=(), min_new_tokens=0, max_new_tokens=limit)
