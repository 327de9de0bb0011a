"""Defines summarisation with an encoder-decoder model, under its own generation config."""

from dataclasses import replace
from typing import Any, ClassVar

from tritonproof.decoding.settings import Facts
from tritonproof.errors import InputError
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
        start = own.get("decoder_start_token_id", own.get("bos_token_id"))
        if start is None:
            raise InputError(
                f"The generation config of {self.checkpoint.label} has no "
                "'decoder_start_token_id'. Add it to generation_config.json."
            )
        prefix = self._own_prefix() if self.options.prefix is None else self.options.prefix
        return replace(facts, start_id=start, max_input=facts.context, prefix=prefix)

    def _own_prefix(self) -> str:
        return self._jobs().get(self.name, {}).get("prefix") or self._stored("prefix") or ""

    def _jobs(self) -> dict[str, Any]:
        """Only their prefixes count. `generate` reads none of the settings beside those."""
        return self._stored("task_specific_params") or {}

    def _stored(self, key: str) -> Any:
        in_file = (self.checkpoint.json_file("config.json") or {}).get(key)
        return getattr(self.checkpoint.config, key, in_file)
