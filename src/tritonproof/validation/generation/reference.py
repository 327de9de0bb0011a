"""Uses the reference as a generator and a scorer, behind the cache, and measures its rounding."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import DecodingRules, Generation, Prompt, cut_at_stop
from tritonproof.core.precisions import Precision
from tritonproof.core.reference import TextScorer
from tritonproof.core.reference_cache import CachedReference
from tritonproof.decoding.settings import Settings
from tritonproof.tasks.generation.prompts import PromptTask
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.tolerances import Rounding

# The parts of a generation that are compared.
PROMPT_IDS = CheckName.PROMPT_IDS
PREFILL = CheckName.PREFILL
DECODE = CheckName.DECODE
TEXT = CheckName.TEXT


@dataclass(frozen=True)
class GenerationReference:
    """Generates with the reference's model, and scores any tokens in one pass."""

    task: PromptTask
    cached: CachedReference
    scorer: TextScorer
    # False to follow an engine whose repetition penalty falls on generated tokens alone.
    penalises_prompt: bool = True
    # False to follow a script, whose limit leaves out the tokens with which Whisper opens.
    counts_opening: bool = True

    @property
    def uncached(self) -> "GenerationReference":
        """The same reference, computed anew for every prompt."""
        return replace(self, cached=self.cached.uncached)

    def generate(self, prompt: Prompt, settings: Settings, count: int = 1) -> list[Generation]:
        """Return `count` continuations of the prompt, as transformers generates them."""
        return self.continuations(self.task.encode(prompt), settings, count)

    def continuations(
        self, ids: list[int], settings: Settings, count: int = 1, begun: Sequence[int] = ()
    ) -> list[Generation]:
        """Do the same for an encoded prompt. With `begun`, each starts with those tokens."""
        task = self.task
        settings = self._as_decoded(settings)
        rules = replace(self._rules(settings, ids), begun=tuple(begun))
        stops = partial(self.has_stopped, ids, settings=settings)

        def run(source: Arrays) -> Arrays:
            return self.scorer.generate(rules, source, stops, count)

        key = ["generate", asdict(rules), count, task.decoding_key]
        made = self.cached.remembering(run, key).run(task.source_inputs(ids))
        known = ids if task.prompts.has_token_ids else None
        rows = ([token for token in row if token >= 0] for row in made["tokens"].tolist())
        seconds = [float(made["seconds"])]
        return [
            Generation(
                self.text(ids, row, settings), row, known, token_count=len(row), arrivals=seconds
            )
            for row in rows
        ]

    def has_stopped(self, prompt: Sequence[int], tokens: Sequence[int], settings: Settings) -> bool:
        """Say whether the tokens have reached a stop string of the request's, or of the model's."""
        if self.task.ends_on_stop_string(prompt, tokens):
            return True
        if not settings.stop:
            return False
        return cut_at_stop(self.task.text_of(prompt, tokens), settings.stop) is not None

    def text(self, prompt: Sequence[int], tokens: Sequence[int], settings: Settings) -> str:
        """Return what the tokens spell after the prompt, cut at any stop string."""
        text = self.task.text_of(prompt, tokens)
        cut = None if settings.forced_token_ids else cut_at_stop(text, settings.stop)
        return text if cut is None else cut

    def score(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        wanted: Array,
        settings: Settings,
        precision: str = "fp32",
        draw: int = 0,
        penalised: bool = False,
    ) -> Arrays:
        """Return the logprobs of the ids in `wanted`, and how each of `tokens` stands.

        With `penalised`, the logprobs of the generated steps are those after the penalties.
        """
        settings = replace(self._as_decoded(settings), seed=None, stop=())
        rules = replace(self._rules(settings, prompt), penalised_logprobs=penalised)
        run = partial(self.scorer.score, rules, precision, draw)
        inputs = self.task.source_inputs(prompt) | {"tokens": np.array(tokens), "wanted": wanted}
        key = ["score", precision, draw, asdict(rules), self.task.decoding_key]
        scores = self.cached.remembering(run, key).run(inputs)
        if precision == "fp32" and np.isnan(scores["top"]).any():
            raise ReferenceFailed("its logits hold NaN")
        return scores

    def _as_decoded(self, settings: Settings) -> Settings:
        """Return the settings without those that only change how a result is reported."""
        most = settings.max_new_tokens
        if not self.counts_opening:
            most += len(self.task.facts.opening_ids)
        return replace(
            settings, max_new_tokens=most, logprobs=0, prompt_logprobs=False, stream=False
        )

    def own_tokens(
        self, prompt: Sequence[int], tokens: Sequence[int], whole: bool = False
    ) -> Array:
        """Return a `wanted` that names each position's own token. `whole` adds the prompt's."""
        before = prompt[1:] if whole and not self.task.facts.has_encoder else ()
        return np.array([*before, *tokens])[:, None].repeat(self.task.probing.top_logprobs, axis=1)

    def sequence_score(
        self, prompt: Sequence[int], tokens: Sequence[int], settings: Settings
    ) -> float:
        """Return the score by which beam search ranks these tokens."""
        own = self.score(prompt, tokens, self.own_tokens(prompt, tokens), settings)["own"]
        return float(own.sum() / len(tokens) ** settings.length_penalty)

    def spelt(self, token: int) -> str:
        """Return a token's text and id, for a message."""
        return f"{self.task.tokenizer.decode([token])!r} ({token})"

    def rounding(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        precision: Precision,
        draws: int,
        whole: bool = True,
    ) -> dict[str, Rounding]:
        """Measure the rounding of the best logprobs, over `draws` runs that round differently."""
        errors, scale = self.rounding_by_position(prompt, tokens, precision, draws, whole)
        return {part: Rounding(float(errors.max()), scale) for part in (PREFILL, DECODE)}

    def rounding_by_position(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        precision: Precision,
        draws: int,
        whole: bool,
    ) -> tuple[Array, float]:
        """Return the largest rounding error at each position, and the largest logit."""
        forced = Settings(forced_token_ids=(0,))
        own = self.own_tokens(prompt, tokens, whole)
        wanted = np.hstack([own[:, :1], self.score(prompt, tokens, own, forced)["top_ids"]])
        fine = self.score(prompt, tokens, wanted, forced, precision.fine)
        rough = (
            self.score(prompt, tokens, wanted, forced, precision.rough, n) for n in range(draws)
        )
        errors = [np.abs(each["wanted"] - fine["wanted"]).max(axis=1) for each in rough]
        # A reference that overflows at this precision says nothing about honest rounding.
        finite = [each for each in errors if np.isfinite(each).all()]
        return np.max([np.zeros(len(wanted)), *finite], axis=0), float(fine["scale"])

    def _rules(self, settings: Settings, prompt: Sequence[int]) -> DecodingRules:
        task = self.task
        spared = not (self.penalises_prompt or task.facts.has_encoder)
        own = vars(task.settings)
        stated = [k for k, value in vars(settings).items() if k in task.stated or value != own[k]]
        return DecodingRules(task.facts, settings, tuple(stated), len(prompt) if spared else 0)
