"""The reference as a generator and a scorer, behind the cache, and its measured rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tritonproof.decoding.settings import Settings, cut_at_stop
from tritonproof.errors import did_you_mean
from tritonproof.runners import torch_generator
from tritonproof.runners.generation import Generation, Prompt
from tritonproof.spec import Spec
from tritonproof.tasks.generation.task import GenerationTask
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.judge import OracleFailed
from tritonproof.validation.reference import Reference
from tritonproof.validation.tolerances import DRAWS, RULES, Rounding

PREFILL, DECODE = "prefill", "decode"
# For an input that was measured itself. In a trained language model, some random prompts magnify
# rounding hundreds of times.
_CEILING = 0.03


@dataclass(frozen=True)
class Oracle:
    task: GenerationTask
    reference: Reference
    cached: bool = True

    def generate(self, prompt: Prompt, settings: Settings, count: int = 1) -> list[Generation]:
        task, ids = self.task, self.task.encode(prompt)
        settings = _as_decoded(settings)

        def stops(tokens: list[int]) -> bool:
            return cut_at_stop(task.text_of(ids, tokens), settings.stop) is not None

        def run(_: Arrays) -> Arrays:
            runner = self.reference.uncached()
            return torch_generator.generate(runner, task.facts, settings, ids, stops, count)

        key = [
            "generate",
            vars(settings),
            vars(task.facts),
            count,
            settings.stop and task.tokenizer_key,
        ]
        inputs = {"prompt": np.array(ids)}
        made = self.reference.cached(run, key).run(inputs) if self.cached else run(inputs)
        rows = ([token for token in row if token >= 0] for row in made["tokens"].tolist())
        seconds = [float(made["seconds"])]
        return [
            Generation(
                self.text(ids, row, settings), row, ids, token_count=len(row), arrivals=seconds
            )
            for row in rows
        ]

    def text(self, prompt: Sequence[int], tokens: Sequence[int], settings: Settings) -> str:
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
    ) -> Arrays:
        settings = replace(_as_decoded(settings), seed=None, stop=())
        run = partial(
            torch_generator.score,
            self.reference.uncached(precision),
            self.task.facts,
            settings,
            draw,
        )
        inputs = {"prompt": np.array(prompt), "tokens": np.array(tokens), "wanted": wanted}
        key = ["score", precision, draw, vars(settings), vars(self.task.facts)]
        scores = self.reference.cached(run, key).run(inputs) if self.cached else run(inputs)
        if precision == "fp32" and np.isnan(scores["top"]).any():
            raise OracleFailed("its logits hold NaN")
        return scores

    def own_tokens(
        self, prompt: Sequence[int], tokens: Sequence[int], whole: bool = False
    ) -> Array:
        """As `wanted`: each position's own token, in as many columns as there are top logprobs."""
        before = prompt[1:] if whole and not self.task.facts.has_encoder else ()
        return np.array([*before, *tokens])[:, None].repeat(self.task.options.top_logprobs, axis=1)


def _as_decoded(settings: Settings) -> Settings:
    """Without what only changes how a result is reported."""
    return replace(settings, logprobs=0, prompt_logprobs=False, stream=False)


class LogprobTolerances:
    def __init__(self, oracle: Oracle, precision: str, spec: Spec) -> None:
        for name in spec.tolerances.keys() - {PREFILL, DECODE}:
            hint = did_you_mean(name, (PREFILL, DECODE))
            raise spec.mistake(f"tolerances.{name}", f"there is no tolerance '{name}'. {hint}")
        self.rule = RULES[precision]
        self.rounding = Rounding()
        self._oracle = oracle
        self._overrides: Mapping[str, float] = spec.tolerances

    def calibrate(self, prompt: Sequence[int], tokens: Sequence[int]) -> None:
        self.rounding = self._including(prompt, tokens, draws=1)

    def allowed(self, part: str, rounding: Rounding | None = None) -> float:
        rule = (
            replace(self.rule, ceiling=max(self.rule.ceiling, _CEILING)) if rounding else self.rule
        )
        rounding = rounding or self.rounding
        return self._overrides.get(part, rule.allowed(rounding.error, rounding.scale))

    def could_excuse(self, part: str, error: float) -> bool:
        return error <= self.allowed(part, Rounding(np.inf, 2 * self.rounding.scale))

    def second_look(self, prompt: Sequence[int], tokens: Sequence[int]) -> Rounding:
        """Some inputs magnify rounding. Before one is failed, it is measured too."""
        return self._including(prompt, tokens, DRAWS)

    def reason(self, part: str, allowed: float) -> str:
        if part in self._overrides:
            return "set in the spec"
        if allowed != self.allowed(part):
            return f"from the reference's {self.rule.rough} rounding on that very input"
        return self.rule.reason(self.rounding.error, self.rounding.scale)

    def _including(self, prompt: Sequence[int], tokens: Sequence[int], draws: int) -> Rounding:
        oracle, forced = self._oracle, Settings(forced_token_ids=(0,))
        own = oracle.own_tokens(prompt, tokens, whole=True)
        wanted = np.hstack([own[:, :1], oracle.score(prompt, tokens, own, forced)["top_ids"]])
        fine = oracle.score(prompt, tokens, wanted, forced, self.rule.fine)
        rough = (
            oracle.score(prompt, tokens, wanted, forced, self.rule.rough, n) for n in range(draws)
        )
        errors = [float(np.abs(each["wanted"] - fine["wanted"]).max()) for each in rough]
        # A reference that overflows at this precision says nothing about honest rounding.
        error = max((error for error in errors if np.isfinite(error)), default=0.0)
        return Rounding(error, float(fine["scale"])).worst(self.rounding)
