"""Defines text generation with a causal model, and what all generating tasks share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from tritonproof.core.generation import Generation, GenerationDefaults, Prompt
from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.decoding.settings import BadRequest, Facts, Settings
from tritonproof.errors import InputError
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.skeleton import usable_length
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Random
from tritonproof.tasks.generation.prompts import Probing, PromptSpace, PromptTask, TextPrompts
from tritonproof.tasks.generation.rouge import likeness, rouge
from tritonproof.tasks.model_task import PretrainedTask
from tritonproof.tasks.sample_text import SAMPLES, random_texts
from tritonproof.tasks.text.plain_tokenizer import tokenizer_of
from tritonproof.tasks.thresholds import length_thresholds, rope_switch
from tritonproof.tensors import Arrays

_FROM_THE_MODEL = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "min_new_tokens",
    "max_new_tokens",
)
_NOT_HONOURED = (
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "encoder_no_repeat_ngram_size",
    "num_beam_groups",
    "renormalize_logits",
)


class GenerationOptions(Section):
    """The `task_options` of a generating task. A setting left at None is the model's own."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] | str | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

    top_logprobs: Annotated[int, Field(ge=2, le=20)] = 5
    min_rouge_l: Annotated[float, Field(ge=0, le=1)] | None = None
    # The longest probe. 0 leaves long prompts out. While this is not set, probes go further if
    # that takes them past a length that the model's config names.
    long_prompt_tokens: NonNegativeInt = 2048
    probed_token_ids: NonNegativeInt = 2048


@dataclass(frozen=True, slots=True)
class PromptExample:
    """A prompt, with the text that should follow it if the data has one."""

    id: str
    prompt: str
    target: str | None = None

    @property
    def labelled(self) -> bool:
        return self.target is not None

    @property
    def cluster(self) -> str:
        return self.prompt

    @property
    def summary(self) -> str:
        return self.prompt[:300]


class GenerationTask(PretrainedTask, PromptTask):
    """The base of the tasks that turn a prompt into text under one generation config."""

    prompts: ClassVar[type[PromptSpace]] = TextPrompts
    quality_metric = "rougeL"
    options_class: ClassVar[type[GenerationOptions]] = GenerationOptions
    sample_name: ClassVar[str]
    prompt_columns: ClassVar[tuple[str, ...]]
    target_columns: ClassVar[tuple[str, ...]]

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.options = self._options(self.options_class)
        self.tokenizer = tokenizer_of(checkpoint)
        # The same tokenizer, as a server has it.
        self.served_tokenizer = self._served_tokenizer()
        own = self._own_config()
        self.facts = self._facts(own)
        # What the task and the user set. Anything else a server must get right by itself.
        self.stated = self._task_settings() | self.options.model_dump(
            include=set(vars(Settings())), exclude_none=True
        )
        try:
            self.settings = Settings().changed(self._own_settings(own) | self.stated)
        except BadRequest as error:
            raise spec.mistake(
                "task_options", f"{error}. Change it under 'task_options'."
            ) from error
        if self.settings.max_new_tokens + 2 > self.facts.context:
            raise spec.mistake(
                "task_options",
                f"the model holds {self.facts.context} tokens. Lower 'max_new_tokens'.",
            )
        options = self.options
        self.probing = Probing(
            top_logprobs=options.top_logprobs,
            min_rouge_l=options.min_rouge_l,
            long_prompt_tokens=options.long_prompt_tokens,
            length_is_set="long_prompt_tokens" in options.model_fields_set,
            probed_token_ids=options.probed_token_ids,
            thresholds=length_thresholds(checkpoint.config),
        )
        if ignored := [key for key in _NOT_HONOURED if own.get(key) not in (None, 0, 1, [])]:
            checkpoint.warnings.append(f"Neither side applies the model's {', '.join(ignored)}.")

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, tuple):
            return list(prompt)
        assert isinstance(prompt, str)
        limit = (
            {"truncation": True, "max_length": self.facts.max_input} if self.facts.max_input else {}
        )
        return list(self.tokenizer(self.facts.prefix + prompt, verbose=False, **limit)["input_ids"])

    def source_inputs(self, prompt: Sequence[int]) -> Arrays:
        ids = np.array([prompt], np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def text_of(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:

        def decode(ids: list[int]) -> str:
            return self.tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

        return self.facts.text_of(decode, prompt, tokens)

    @property
    def defaults(self) -> GenerationDefaults:
        stated = frozenset(self.stated)
        return GenerationDefaults(self.settings, stated, self.served_tokenizer, self.facts)

    @cached_property
    def tokenizer_key(self) -> str:
        return fingerprint(self.served_tokenizer.to_str())

    @property
    def longest_prompt(self) -> int:
        room = self.facts.max_input or self.facts.context - self.settings.max_new_tokens
        return min(room, self._spec.limits.max_length or room)

    def read_examples(self, records: Iterable[Record]) -> Sequence[PromptExample]:
        examples = []
        for number, record in enumerate(records, 1):
            example = self._example(record, number)
            size = len(self.encode(example.prompt))
            if not 0 < size <= self.longest_prompt:
                raise record.mistake(
                    f"the prompt has {size} tokens, and there is room for {self.longest_prompt}. "
                    "Shorten it, or lower 'task_options.max_new_tokens'."
                )
            examples.append(example)
        return examples

    def sample_examples(self) -> Sequence[PromptExample]:
        records = enumerate(read_json(SAMPLES / f"{self.sample_name}.jsonl"), 1)
        return self._fitting(self._example(record, number) for number, record in records)

    def generated_examples(self, count: int, random: Random) -> Sequence[PromptExample]:
        texts = enumerate(random_texts(count, random, 64), 1)
        return self._fitting(PromptExample(f"generated-{number}", text) for number, text in texts)

    def score(self, example: PromptExample, prediction: Generation) -> dict[str, float]:
        return rouge(example.target or "", prediction.text)

    def agreement(
        self,
        examples: Sequence[PromptExample],
        ours: Sequence[Generation],
        theirs: Sequence[Generation],
    ) -> dict[str, list[float]]:
        pairs = [(a.text, b.text) for a, b in zip(ours, theirs, strict=True)]
        return {
            "rougeL": [likeness(*pair) for pair in pairs],
            "exact_match": [float(a == b) for a, b in pairs],
        }

    def _example(self, record: Record, number: int) -> PromptExample:
        target = record.text(*self.target_columns) if record.find(*self.target_columns) else None
        return PromptExample(record.identifier(number), record.text(*self.prompt_columns), target)

    def _fitting(self, examples: Iterable[PromptExample]) -> list[PromptExample]:
        return [each for each in examples if len(self.encode(each.prompt)) <= self.longest_prompt]

    def _served_tokenizer(self) -> Any:
        if not self.tokenizer.is_fast:
            raise InputError("The server tokenises with `tokenizers`. Use a fast tokenizer.")
        return self.tokenizer.backend_tokenizer

    def _own_config(self) -> dict[str, Any]:
        """Older models keep their generation settings in config.json."""
        checkpoint = self.checkpoint
        given = getattr(checkpoint.module, "generation_config", None)
        files = (checkpoint.json_file(name) for name in ("config.json", "generation_config.json"))
        parts = [given.to_dict()] if given else [*files, self._spec.config_overrides]
        merged = (
            item for part in (checkpoint.config.to_dict(), *parts) for item in (part or {}).items()
        )
        return {key: value for key, value in merged if value is not None}

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        return {key: own[key] for key in _FROM_THE_MODEL if key in own}

    def _task_settings(self) -> dict[str, Any]:
        return {}

    def _facts(self, own: dict[str, Any]) -> Facts:
        size = self.checkpoint.config.vocab_size
        ends = own.get("eos_token_id", [])
        ends = [token for token in (ends if isinstance(ends, list) else [ends]) if token < size]
        switch = rope_switch(self.checkpoint.config)
        return Facts(size, usable_length(self.skeleton()), ends, rope_switch=switch)


class TextGeneration(GenerationTask):
    """Continues a prompt with a causal language model."""

    name = "text-generation"
    auto_class = "AutoModelForCausalLM"
    architecture_suffixes = ("ForCausalLM", "LMHeadModel")
    sample_name = "prompts"
    prompt_columns = ("prompt", "text", "input")
    target_columns = ("target", "completion")
    columns: tuple[str, ...] = (*prompt_columns, *target_columns, "id")

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        # A chat model's own limit is thousands of tokens, which no check should wait for.
        return {k: v for k, v in super()._own_settings(own).items() if k != "max_new_tokens"}
