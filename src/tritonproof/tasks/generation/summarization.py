"""Defines summarisation with an encoder-decoder model, under its own generation config."""

from dataclasses import replace
from typing import Any, ClassVar

from tritonproof.decoding.settings import Facts
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.tasks.generation.task import GenerationOptions, GenerationTask

_USUAL_NEW_TOKENS = 128


class SummaryOptions(GenerationOptions):
    """The `task_options` of summarisation, which add the text that goes before each source."""

    prefix: str | None = None
    probed_token_ids: int = 1024


class Summarization(GenerationTask):
    """Summarises a source text with a model such as T5 or BART."""

    name = "summarization"
    auto_class = "AutoModelForSeq2SeqLM"
    architecture_suffixes: ClassVar[tuple[str, ...]] = (
        "ForConditionalGeneration",
        "WithLMHeadModel",
    )
    options_class = SummaryOptions
    options: SummaryOptions
    sample_name = "articles"
    prompt_columns: ClassVar[tuple[str, ...]] = (
        "source",
        "article",
        "document",
        "text",
        "dialogue",
    )
    target_columns: ClassVar[tuple[str, ...]] = ("target", "summary", "highlights")
    columns: tuple[str, ...] = (*prompt_columns, *target_columns, "id")

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        has_encoder = getattr(checkpoint.config, "is_encoder_decoder", False)
        return has_encoder and super().suits(checkpoint) and checkpoint.modalities == {"text"}

    def _own_config(self) -> dict[str, Any]:
        own = super()._own_config()
        return own | (own.get("task_specific_params") or {}).get(self.name, {})

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        # transformers counts the decoder's start token in these lengths.
        longest = min(own.get("max_length", _USUAL_NEW_TOKENS + 1), self.facts.context - 1)
        lengths = {
            "max_new_tokens": longest - 1,
            "min_new_tokens": max(own.get("min_length", 0) - 1, 0),
        }
        return lengths | super()._own_settings(own)

    def _facts(self, own: dict[str, Any]) -> Facts:
        facts = super()._facts(own)
        last = own.get("forced_eos_token_id")
        return replace(
            facts,
            start_id=own.get(
                "decoder_start_token_id", own.get("bos_token_id", own.get("pad_token_id", 0))
            ),
            max_input=min(facts.context, self._spec.limits.max_length or facts.context),
            prefix=own.get("prefix", "") if self.options.prefix is None else self.options.prefix,
            forced_first_id=own.get("forced_bos_token_id"),
            forced_last_id=last[0] if isinstance(last, list) else last,
        )
