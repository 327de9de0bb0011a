"""Which stage made a generation wrong, and when it shows."""

from collections.abc import Callable
from dataclasses import replace

from tritonproof.runners.generation import Generator
from tritonproof.validation.diagnosis.diagnose import Diagnosis
from tritonproof.validation.generation.judge import PROMPT_IDS, TEXT
from tritonproof.validation.generation.oracle import DECODE, PREFILL
from tritonproof.validation.generation.probes import Ask
from tritonproof.validation.generation.trial import Seen, Trial, attempt


def telling_failure(trial: Trial) -> Seen:
    def size(seen: Seen) -> tuple[bool, int, int]:
        ids = trial.judge.oracle.task.encode(seen.prompt)
        return (
            seen.check == "concurrency",
            len(seen.ask.prompts),
            len(ids) + len(seen.ask.settings.forced_token_ids),
        )

    return min(trial.failures, key=size)


def diagnose(
    trial: Trial, local: Generator | None, told_everything: Generator, reset: Callable[[], bool]
) -> Diagnosis:
    """`told_everything` is the server with no setting left to its own defaults."""
    failure = telling_failure(trial)

    def passes(generator: Generator, ask: Ask = failure.ask) -> bool:
        rulings = trial.rule("diagnosis", ask, attempt(generator, ask), alone=True)
        return all(each.worst.passed for each in rulings)

    prompt = failure.prompt if isinstance(failure.prompt, str) else list(failure.prompt)
    found = Diagnosis("serving", "", _trigger(trial), (f"Prompt: {prompt!r:.160}",))
    if failure.check == "sampling" and passes(trial.generator):
        return replace(found, reason="Each sample is allowed; together they are not.", trigger=None)
    if local and not passes(local):
        return replace(
            found,
            stage="export",
            reason="Its graphs and tokenizer show the error in process too, with no server.",
        )
    if (
        reset() and passes(trial.generator)
        if failure.check != "concurrency"
        else passes(trial.generator)
    ):
        when = (
            "requests are in flight together"
            if failure.check == "concurrency"
            else "other requests came before"
        )
        return replace(found, reason="The same request passes alone.", trigger=f"Only when {when}.")
    if told_everything is not trial.generator and passes(told_everything):
        reason = (
            "It is right when a request gives every setting, so the server's defaults are not "
            "the reference's."
        )
        return replace(found, stage="config", reason=reason)
    if local:
        return replace(
            found,
            reason="Its graphs are right in process; the error arises in the loop around them.",
        )
    return replace(
        found,
        stage="unknown",
        reason="There are no graphs at hand to run in process, to tell export from serving.",
    )


def _trigger(trial: Trial) -> str:
    failures = trial.failures
    parts = {finding.part for each in failures for finding in each.findings if not finding.passed}
    checks = {each.check for each in failures}
    if all(each.served is None for each in failures):
        return f"Requests fail for {len(failures)} of {len(trial.seen)} prompts."
    if PROMPT_IDS in parts:
        return "It starts in tokenising, before the model runs."
    if all(len(each.ask.prompts) > 1 or each.check == "concurrency" for each in failures):
        return "Only in a batch of unequal prompts. Each prompt alone is right."
    if checks <= {"lengths", "long-decode", "vocabulary"} and "vocabulary" not in checks:
        return "Only in long sequences."
    if parts == {TEXT} and any(f.part == DECODE for each in trial.seen for f in each.findings):
        return (
            "The logprobs are right, and the choice of tokens is not: look at penalties and stops."
        )
    if (
        DECODE in parts
        and PREFILL not in parts
        and any(f.part == PREFILL for each in trial.seen for f in each.findings)
    ):
        return "Only in cached steps. The prompt's own logprobs are right."
    return f"On {len(failures)} of {len(trial.seen)} prompts."
