"""Defines translation with an encoder-decoder model, such as Marian."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritonproof.core.generation import Generation
from tritonproof.data.records import Record
from tritonproof.models.marian_tokenizer import marian_tokenizer
from tritonproof.tasks.generation.summarization import Summarization, SummaryOptions
from tritonproof.tasks.generation.task import PromptExample

# Data sets on the hub keep each pair under this column, by the codes of its languages.
_PAIR = "translation"


class TranslationOptions(SummaryOptions):
    """The `task_options` of translation. A model for one pair of languages needs neither."""

    source_language: str | None = None
    target_language: str | None = None


class Translation(Summarization):
    """Translates a source text, and scores the result by chrF and BLEU."""

    name = "translation"
    architecture_suffixes = ("MarianMTModel",)
    quality_metric = "chrf"
    options_class = TranslationOptions
    options: TranslationOptions
    sample_name = "sentences"
    prompt_columns = ("source", "text", "sentence")
    target_columns = ("target", "reference")
    columns = (*prompt_columns, *target_columns, _PAIR, "id")

    def score(self, example: PromptExample, prediction: Generation) -> dict[str, float]:
        from sacrebleu import sentence_chrf

        return {"chrf": sentence_chrf(prediction.text, [example.target or ""]).score / 100}

    def pooled_metrics(
        self, examples: Sequence[PromptExample], predictions: Sequence[Generation | None]
    ) -> dict[str, float]:
        from sacrebleu import corpus_bleu, corpus_chrf

        texts = [each.text if each else "" for each in predictions]
        targets = [[example.target or "" for example in examples]]
        return {
            "chrf": corpus_chrf(texts, targets).score / 100,
            "bleu": corpus_bleu(texts, targets, force=True).score / 100,
        }

    def _example(self, record: Record, number: int) -> PromptExample:
        pair = record.value(_PAIR)
        if not isinstance(pair, dict):
            return super()._example(record, number)
        source, target = self._languages
        if source not in pair:
            raise record.mistake(
                f"'{_PAIR}' has {' and '.join(pair):.60}. Say which is which, with --option "
                "source_language=CODE and --option target_language=CODE."
            )
        sides = {"source": pair[source]} | ({"target": pair[target]} if target in pair else {})
        return super()._example(replace(record, fields={**record.fields, **sides}), number)

    @property
    def _languages(self) -> tuple[str | None, str | None]:
        return (
            self.options.source_language or getattr(self.tokenizer, "source_lang", None),
            self.options.target_language or getattr(self.tokenizer, "target_lang", None),
        )

    def _served_tokenizer(self) -> Any:
        if hasattr(self.tokenizer, "spm_source"):
            return marian_tokenizer(self.tokenizer)
        if self.options.source_language and hasattr(self.tokenizer, "src_lang"):
            self._token_of(self.options.source_language, "source_language")
            self.tokenizer.src_lang = self.options.source_language
        return super()._served_tokenizer()

    def _adjust(self, config: Any) -> None:
        # A model for many languages is told which to write by its first token.
        target = self.options.target_language
        if target and hasattr(self.tokenizer, "src_lang"):
            config.forced_bos_token_id = self._token_of(target, "target_language")

    def _own_prefix(self) -> str:
        source, target = self._languages
        # A Marian model for several languages is told by a mark before the source.
        marks = getattr(self.tokenizer, "supported_language_codes", ())
        if marks and self.options.target_language:
            self._token_of(f">>{target}<<", "target_language")
            return f">>{target}<< "
        jobs = self._jobs()
        prefix = jobs.get(f"{self.name}_{source}_to_{target}", {}).get("prefix")
        prefix = prefix or super()._own_prefix()
        pairs = [name for name in jobs if name.startswith(f"{self.name}_")]
        if pairs and not prefix:
            raise self._spec.mistake(
                "task_options",
                f"the model knows {', '.join(pairs)}. Pick one with the options source_language "
                "and target_language, or give its 'prefix'.",
            )
        return prefix

    def _token_of(self, language: str, key: str) -> int:
        token = self.tokenizer.convert_tokens_to_ids(language)
        if token in (None, self.tokenizer.unk_token_id):
            raise self._spec.mistake(
                f"task_options.{key}",
                f"the tokenizer has no token for '{language}'. Use its own code, such as fra_Latn.",
            )
        return int(token)
