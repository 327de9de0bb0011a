"""Defines translation with an encoder-decoder model, such as Marian."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritonproof.core.generation import Generation
from tritonproof.data.records import Record
from tritonproof.decoding.settings import Facts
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

    def _own_config(self) -> dict[str, Any]:
        own = super()._own_config()
        source, target = self._languages
        tasks = own.get("task_specific_params") or {}
        pairs = [name for name in tasks if name.startswith(f"{self.name}_")]
        own |= tasks.get(f"{self.name}_{source}_to_{target}", {})
        if pairs and "prefix" not in own and self.options.prefix is None:
            raise self._spec.mistake(
                "task_options",
                f"the model knows {', '.join(pairs)}. Pick one with the options source_language "
                "and target_language, or give its 'prefix'.",
            )
        # A Marian model for several languages is told by a mark before the source.
        marks = getattr(self.tokenizer, "supported_language_codes", ())
        if marks and self.options.target_language:
            self._token_of(f">>{target}<<", "target_language")
            own["prefix"] = f">>{target}<< "
        # A model for many languages is told which to write by its first token.
        if self.options.target_language and hasattr(self.tokenizer, "src_lang"):
            own["forced_bos_token_id"] = self._token_of(str(target), "target_language")
        banned = own.get("bad_words_ids") or []
        if all(len(word) == 1 for word in banned):
            own |= {"bad_words_ids": None, "banned_ids": [word[0] for word in banned]}
        return own

    def _facts(self, own: dict[str, Any]) -> Facts:
        facts = super()._facts(own)
        banned = [token for token in own.get("banned_ids", ()) if token not in facts.end_ids]
        return replace(facts, banned_ids=tuple(banned))

    def _token_of(self, language: str, key: str) -> int:
        token = self.tokenizer.convert_tokens_to_ids(language)
        if token in (None, self.tokenizer.unk_token_id):
            raise self._spec.mistake(
                f"task_options.{key}",
                f"the tokenizer has no token for '{language}'. Use its own code, such as fra_Latn.",
            )
        return int(token)
