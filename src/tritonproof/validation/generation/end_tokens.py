"""Reach each end token of the generation config on purpose. An engine may know only the first."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import GenerationRequest, Prompt
from tritonproof.core.results import CheckResult
from tritonproof.decoding.settings import Settings
from tritonproof.tasks.generation.chat_probes import SHORT_ANSWER
from tritonproof.tasks.generation.chat_template import TemplateRefuses
from tritonproof.tasks.sample_text import random_text
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.generation.checks import GenerationCheck

_MOST_END_TOKENS = 8
_SEARCHED_LENGTH = 128
_RANDOM_SEQUENCES = 6
_TRIED_PLACES = 3
_LESSONS = 8
_TURNS = [
    {"role": "user", "content": "Reply with one word: what colour is snow?"},
    {"role": "assistant", "content": "White."},
]


class EndTokensCheck(GenerationCheck):
    """Searches with the reference for prompts whose answer ends on each, and sends those."""

    name = CheckName.END_TOKENS

    def applies(self, context: CheckContext) -> bool:
        return bool(self.session.task.facts.end_ids)

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        wanted = list(dict.fromkeys(session.task.facts.end_ids))[:_MOST_END_TOKENS]
        reached: dict[int, GenerationRequest] = {}
        for example, own in zip(session.examples, context.compare_data().reference, strict=False):
            # At the limit, an engine stops whether or not it knows the token.
            if own.tokens and len(own.tokens) < session.scored.max_new_tokens:
                reached.setdefault(
                    own.tokens[-1], GenerationRequest((example.prompt,), session.scored)
                )
        for token in wanted:
            if token not in reached and (request := self._search(token)):
                reached[token] = request
        spelt = {token: session.reference.spelt(token) for token in wanted}
        gaps = tuple(f"the end token {spelt[t]}" for t in wanted if t not in reached)
        ending = [token for token in wanted if token in reached]
        if not ending:
            detail = "no prompt was found whose answer ends on one"
            return CheckResult(self.name, "skipped", detail, untested=gaps)
        about = f"answers that end on {', '.join(spelt[token] for token in ending)}"
        result = context.compare(self.name, about, [reached[token] for token in ending])
        return replace(result, untested=gaps)

    def _search(self, token: int) -> GenerationRequest | None:
        session = self.session
        if session.task.facts.has_encoder:
            return None
        settings = session.probes.short_settings
        if request := self._ending_chat(token):
            return request
        for sequence in self._sequences(token):
            for place in self._places_before(token, sequence):
                prompt = self._as_prompt(sequence[:place])
                if not 0 < len(session.task.encode(prompt)) <= session.probes.space.room:
                    continue
                tokens = session.reference.generate(prompt, settings)[0].tokens or []
                if tokens[-1:] == [token] and len(tokens) < settings.max_new_tokens:
                    return GenerationRequest((prompt,), settings)
        return None

    def _ending_chat(self, token: int) -> GenerationRequest | None:
        """The end of a turn matters most at the endpoint that clients call."""
        session = self.session
        template = session.task.chat_template
        if not (template and session.comparator.features.chat):
            return None
        with suppress(TemplateRefuses):
            chat = template.chat(SHORT_ANSWER)
            tokens = session.reference.generate(chat, session.scored)[0].tokens or []
            if tokens[-1:] == [token] and len(tokens) < session.scored.max_new_tokens:
                return GenerationRequest((chat,), session.scored)
        return None

    def _sequences(self, token: int) -> Iterator[list[int]]:
        """A chat's turn ends on one, a trained model copies a pattern, and any other is chance."""
        task = self.session.task
        space = self.session.probes.space
        length = min(_SEARCHED_LENGTH, space.room)
        # A template is anyone's code, and a base model has none.
        with suppress(Exception):
            text = task.tokenizer.apply_chat_template(_TURNS, tokenize=False)
            yield task.tokenizer.encode(text, add_special_tokens=False)[:length]
        words = task.tokenizer.encode(random_text(3, space.random), add_special_tokens=False)
        yield [*words, token] * min(_LESSONS, length // (len(words) + 1))
        for _ in range(_RANDOM_SEQUENCES):
            yield task.encode(space.prompt(length))

    def _places_before(self, token: int, sequence: list[int]) -> list[int]:
        """Return the lengths of the starts of a sequence after which the token is the likeliest."""
        if len(sequence) < 2:
            return []
        reference = self.session.reference
        wanted = reference.own_tokens(sequence, [token], whole=True)
        scores = reference.score(sequence, [token], wanted, Settings(forced_token_ids=(token,)))
        return (np.flatnonzero(scores["top_ids"][:, 0] == token)[:_TRIED_PLACES] + 1).tolist()

    def _as_prompt(self, ids: list[int]) -> Prompt:
        session = self.session
        if session.comparator.features.token_prompts:
            return tuple(ids)
        return str(session.task.tokenizer.decode(ids))
