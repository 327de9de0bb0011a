"""Names the mistake in an engine's prompt for some messages."""

from dataclasses import replace

from tritonproof.core.chat import Chat, user_turn
from tritonproof.core.generation import Generation, GenerationRequest
from tritonproof.core.rounds import Round
from tritonproof.validation.comparison import Comparison
from tritonproof.validation.generation.comparator import GenerationComparator
from tritonproof.validation.generation.reference import PROMPT_IDS

_ANOTHER = "The engine applies another chat template than the reference's."


def template_mistake(
    comparator: GenerationComparator, failed: Comparison, shows_only_in_chats: bool
) -> str | None:
    """Find a wrong prompt to which the engine's answer is the right one.

    `shows_only_in_chats` says that plain prompts pass, and that this chat's first token fails.
    """
    template = comparator.reference.task.chat_template
    served: Generation | None = failed.answer
    request: GenerationRequest = failed.request
    if not (template and served and served.turn and len(request.prompts) == 1):
        return None
    [prompt] = request.prompts
    chat = prompt if isinstance(prompt, Chat) else template.chat(user_turn(str(prompt)))
    for sentence, ids in template.mistakes(chat):
        supposed = Round([replace(request, prompts=(replace(chat, ids=ids),))])
        [comparison] = comparator.compare(supposed, [[served]])
        if comparison.passed and comparison.differences:
            return sentence
    if failed.worst.part == PROMPT_IDS and served.prompt_ids:
        seen = template.tokenizer.decode(served.prompt_ids)
        return f"{_ANOTHER} Its prompt is {seen!r:.300}."
    return _ANOTHER if failed.worst.part == PROMPT_IDS or shows_only_in_chats else None
