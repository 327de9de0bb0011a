"""The edits of a request for generated text, whose prompt is a text or a sound."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tritonproof.core.generation import GenerationRequest, Sound
from tritonproof.tasks.audio import sounds
from tritonproof.tasks.edits.base import Editor
from tritonproof.tasks.edits.sounds import SoundEditor
from tritonproof.tasks.edits.texts import TextEditor, Tokens, spelling
from tritonproof.tasks.generation.prompts import PromptSpace
from tritonproof.tasks.sample_text import shuffled_words
from tritonproof.tensors import Array


def prompt_editors(space: PromptSpace, longest: int) -> Sequence[Editor]:
    """Return the editor of the space's kind of prompt, which makes none over `longest` tokens."""
    task = space.task
    if task.facts.audio:
        return [_sound_editor(task.facts.audio.rate, space.room)]

    def count(_: GenerationRequest, text: str) -> int:
        return len(task.encode(text))

    def write(request: GenerationRequest, text: str) -> GenerationRequest | None:
        is_plain = not any(mark in text for mark in task.tokenizer.all_special_tokens)
        fits = bool(text.strip()) and count(request, text) <= longest
        return replace(request, prompts=(text,)) if is_plain and fits else None

    tokens = Tokens(count, partial(spelling, task.tokenizer))
    return [
        TextEditor(lambda r: str(r.prompts[0]), write, shuffled_words(space.random), "", tokens)
    ]


def _sound_editor(rate: int, room: int) -> SoundEditor:
    def read(request: GenerationRequest) -> Array:
        [sound] = request.prompts
        assert isinstance(sound, Sound)
        return sounds.read_sound(sound.content, rate)

    def write(request: GenerationRequest, samples: Array) -> GenerationRequest | None:
        prompt = Sound.of(sounds.saved(samples, rate))
        return replace(request, prompts=(prompt,)) if len(samples) <= room else None

    return SoundEditor(read, write, rate, None, has_free_length=True)
