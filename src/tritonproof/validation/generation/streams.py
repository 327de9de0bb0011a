"""Holds a streamed answer to the whole one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritonproof.core.deployment import TextOutcome
from tritonproof.core.generation import Generation, GenerationRequest, Prompt, comparable
from tritonproof.core.rounds import Round
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.validation.comparison import Difference, contrast
from tritonproof.validation.generation.reference import TEXT


def both_ways(prompt: Prompt, settings: Settings) -> Round:
    """Ask twice each way, since an engine's cache may turn a near-tie from one time to the next."""
    plain = replace(settings, logprobs=0, prompt_logprobs=False)
    ways = (replace(plain, stream=is_streamed) for is_streamed in (False, True, False, True))
    return Round([GenerationRequest((prompt,), each) for each in ways])


def stream_differences(
    requests: Sequence[GenerationRequest], outcomes: Sequence[TextOutcome]
) -> Iterator[Difference]:
    """Compare the two ways, for each prompt of a round whose answers repeat in each way."""
    answers: dict[GenerationRequest, list[Generation]] = defaultdict(list)
    for request, outcome in zip(requests, outcomes, strict=True):
        if not (isinstance(outcome, RequestFailed) or request.settings.temperature):
            answers[request].append(outcome[0])
    for request, streamed in answers.items():
        whole = answers.get(replace(request, settings=replace(request.settings, stream=False)), [])
        if not request.settings.stream or min(len(whole), len(streamed)) < 2:
            continue
        if not (_problem(*whole[:2]) or _problem(*streamed[:2])):
            problem = _problem(streamed[0], whole[0])
            yield Difference.fault(TEXT, f"in a stream, {problem}") if problem else Difference(TEXT)


def _problem(streamed: Generation, whole: Generation) -> str | None:
    if comparable(streamed.text).strip() != comparable(whole.text).strip():
        return f"its text {contrast(streamed.text, whole.text)}"
    # An answer that is cut short may end in half a character, which either way may drop.
    if streamed.text.rstrip("\ufffd").count("\ufffd") > whole.text.count("\ufffd"):
        return f"a character is broken: its text {contrast(streamed.text, whole.text)}"
    for (name, one), other in zip(_fields(streamed).items(), _fields(whole).values(), strict=True):
        if None not in (one, other) and one != other:
            return f"its {name} is {one!r:.80}, not {other!r:.80}"
    return None


def _fields(made: Generation) -> dict[str, object]:
    turn = made.turn
    calls = None
    # Engines differ in what they make of half a call.
    if turn and made.finish_reason != "length":
        calls = [(call.name, "".join(call.arguments.split())) for call in turn.tool_calls]
    return {
        "reasoning": turn and comparable(turn.reasoning).strip(),
        "list of tool calls": calls,
        "finish reason": made.finish_reason or "none",
        "count of the prompt's tokens": made.prompt_count,
        "count of its own tokens": made.token_count,
    }
