"""Holds those checks of generating models that need the data, or the reference's own text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import GenerationRequest, Prompt, comparable
from tritonproof.core.results import CheckResult, Diagnosis, pass_if
from tritonproof.core.rounds import Round
from tritonproof.decoding.settings import Settings
from tritonproof.reports.wording import counted
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.generation import figures
from tritonproof.validation.generation.reference import DECODE, PREFILL, PROMPT_IDS, TEXT
from tritonproof.validation.generation.session import GenerationSession

_SEARCHED_EXAMPLES = 32
_STREAMED_EXAMPLES = 3
_ABOUT = {
    PROMPT_IDS: "the server tokenises as the reference does",
    PREFILL: "the best logprobs at each position of the prompt",
    DECODE: "the best logprobs at each decoded step",
    TEXT: "the text is the reference's, but for near-ties",
}


@dataclass
class GenerationCheck(Check):
    """A check that works with the session of a generating model."""

    session: GenerationSession


class StopsCheck(GenerationCheck):
    """Tries the token limit, streaming, and a stop string from the reference's own text."""

    name = CheckName.STOPS

    def run(self, context: CheckContext) -> CheckResult:
        if not self.session.comparator.features.takes_settings:
            return CheckResult(self.name, "skipped", "the script takes no settings")
        prompt = self.session.comparator.features.sendable(self.session.examples[0].prompt)
        plain = _short(self.session.scored, 16)
        text = comparable(self.session.reference.generate(prompt, plain)[0].text)
        stop = (text[len(text) // 2 :][:3] or "\n",)
        left_out = self.session.comparator.features.lacks | context.run.standard.ignored
        changes: dict[str, dict[str, object]] = {
            "the token limit": {"max_new_tokens": 1},
            "streaming": {"stream": True},
            "a stop string": {"stop": stop},
        }
        changes = {name: each for name, each in changes.items() if not each.keys() & left_out}
        tried = list(changes.values())
        if not {"stop", "stream"} & left_out:
            tried.append({"stop": stop, "stream": True})
        requests = [GenerationRequest((prompt,), plain.changed(each)) for each in tried]
        if "stream" not in left_out:
            streamed = replace(self.session.scored, stream=True)
            requests += [GenerationRequest((each,), streamed) for each in self._splitting_prompts()]
        return context.compare(self.name, ", ".join(changes), requests)

    def _splitting_prompts(self) -> list[Prompt]:
        """Find examples whose answer has a character that lies in several tokens."""
        session = self.session
        found = []
        for example in session.examples[:_SEARCHED_EXAMPLES]:
            prompt = session.comparator.features.sendable(example.prompt)
            [own] = session.reference.generate(prompt, session.task.greedy)
            if any("\ufffd" in session.task.text_of([], [token]) for token in own.tokens or ()):
                found.append(example.prompt)
        return found[:_STREAMED_EXAMPLES]


class BadRequestCheck(GenerationCheck):
    """Sends a prompt that is too long between two good ones. A server may log that as an error."""

    name = CheckName.BAD_REQUEST
    needs = ("reference", "managed-server")

    def run(self, context: CheckContext) -> CheckResult:
        if not self.session.comparator.features.whole_context:
            return CheckResult(self.name, "skipped", "the engine sets its own limit on prompts")
        good = GenerationRequest(
            (self.session.probes.space.prompt(6),), _short(self.session.scored, 2)
        )
        bad = GenerationRequest(
            (self.session.probes.space.too_long(),), good.settings, must_fail=True
        )
        rounds = [Round.together([good, bad, good])]
        return context.compare_rounds(self.name, "an over-long prompt fails alone", rounds)


class PromptsCheck(GenerationCheck):
    """Sends the user's prompts, and gives a result for each part of their answers."""

    name = TEXT

    def run(self, context: CheckContext) -> Iterator[CheckResult]:
        session = self.session
        probes = len(context.log.observations)
        data = context.compare_data()
        results = []
        for part in session.parts:
            tally = data.tallies[part]
            about = _ABOUT[part] if tally.compared else "the engine does not return this"
            results.append(tally.result(part, about, session.unit))
        *others, text = results
        generator = session.client.generator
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
        text = context.score_data().added_to(replace(text, headline=headline, notes=tuple(notes)))
        yield from others
        yield figures.with_figures(
            text, context.score_data(), session.reference, generator, session.examples
        )


class RougeCheck(GenerationCheck):
    """Holds the mean ROUGE-L between the two sides to the least that the spec allows."""

    name = CheckName.ROUGE

    def applies(self, context: CheckContext) -> bool:
        return self.session.task.probing.min_rouge_l is not None

    def run(self, context: CheckContext) -> CheckResult:
        least = self.session.task.probing.min_rouge_l or 0
        found = context.score_data().agreement.get("rougeL", 0) / 100
        return CheckResult(
            self.name,
            pass_if(found >= least),
            f"ROUGE-L against the reference is {found:.3f} (least allowed {least:g})",
            len(context.score_data().examples),
            judges_quality=True,
            diagnosis=Diagnosis("unknown", "The spec's 'min_rouge_l' was missed."),
        )


class TextQualityCheck(GenerationCheck):
    """Judges texts that may rightly differ: by ROUGE-L against targets, or else token by token."""

    name = CheckName.QUALITY

    def applies(self, context: CheckContext) -> bool:
        session = self.session
        if session.task.most_compared:
            return False
        # With no targets, its divergence says all that could be known of its quality.
        if _has_divergence(context) and not any(each.labelled for each in session.examples):
            return context.compare_data().tallies[TEXT].needs_quality
        return (
            self.session.precision.quantised or context.compare_data().tallies[TEXT].needs_quality
        )

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        margin = context.run.standard.margin
        data = context.compare_data()
        result = None
        well_formed = not any(tally.failed for tally in data.tallies.values())
        if well_formed and not any(example.labelled for example in session.examples):
            result = figures.token_agreement(
                session.reference, session.task.greedy, session.examples, data.served, margin
            )
        stage = "export" if session.in_process else "unknown"
        diagnosis = Diagnosis(stage, "Its text has lost more quality than the margin allows.")
        result = result or context.score_data().quality_check(margin)
        if (
            _has_divergence(context)
            and session.precision.quantised
            and result.status == "inconclusive"
        ):
            return CheckResult(self.name, "skipped", f"'divergence' decides, as {result.detail}")
        return replace(result, diagnosis=diagnosis)


def _short(settings: Settings, tokens: int) -> Settings:
    limit = min(tokens, settings.max_new_tokens)
    return replace(settings, num_beams=1, stop=(), min_new_tokens=0, max_new_tokens=limit)


def _has_divergence(context: CheckContext) -> bool:
    judged = (each for each in context.results if each.status != "skipped")
    return any(each.name == CheckName.DIVERGENCE for each in judged)
