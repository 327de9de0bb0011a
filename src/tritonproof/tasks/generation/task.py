"""Defines text generation with a causal model, and what all generating tasks share."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from tritonproof.core.chat import Chat, user_turn
from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import Generation, GenerationDefaults, Prompt, shared_start
from tritonproof.data import chats
from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.decoding.settings import BadRequest, Facts, Settings
from tritonproof.disk_lists import spooled
from tritonproof.errors import InputError, first_line
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.skeleton import usable_length
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Random
from tritonproof.tasks.generation.chat_template import ChatTemplate, TemplateRefuses
from tritonproof.tasks.generation.config import SETTINGS, generation_config, stated_in, token_rules
from tritonproof.tasks.generation.prompts import Probing, PromptSpace, PromptTask, TextPrompts
from tritonproof.tasks.generation.rouge import likeness, rouge
from tritonproof.tasks.model_task import PretrainedTask
from tritonproof.tasks.sample_text import SAMPLES, random_texts
from tritonproof.tasks.text.plain_tokenizer import tokenizer_of
from tritonproof.tasks.thresholds import length_thresholds, rope_switch
from tritonproof.tensors import Arrays
from tritonproof.text_files import read_text

# In bytes of UTF-8.
_LONGEST_CHARACTER = 4
_LARGEST_TEMPLATE = 1 << 20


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


class ChatOptions(GenerationOptions):
    """The `task_options` of text generation. These say how the server is meant to be set up."""

    # A Jinja file that replaces the tokenizer's template, and the variables that it is given.
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PromptExample:
    """A prompt, with the text that should follow it if the data has one."""

    id: str
    prompt: str | Chat
    target: str | None = None

    @property
    def labelled(self) -> bool:
        return self.target is not None

    @property
    def cluster(self) -> str:
        return str(self.prompt)

    @property
    def summary(self) -> str:
        return str(self.prompt)[:300]


class GenerationTask(PretrainedTask, PromptTask):
    """The base of the tasks that turn a prompt into text under one generation config."""

    prompts: ClassVar[type[PromptSpace]] = TextPrompts
    quality_metric = "rougeL"
    options_class: ClassVar[type[GenerationOptions]] = GenerationOptions
    sample_name: ClassVar[str]
    prompt_columns: ClassVar[tuple[str, ...]]
    target_columns: ClassVar[tuple[str, ...]]
    # Unless the user sets a limit, a validation asks for no longer answers than this.
    _most_compared_tokens: ClassVar[int | None] = None

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.options = self._options(self.options_class)
        self.tokenizer = tokenizer_of(checkpoint)
        # The same tokenizer, as a server has it.
        self.served_tokenizer = self._served_tokenizer()
        # The reference generates by this. An export gets only what `facts` and `settings` hold.
        self._generation_config = generation_config(checkpoint, spec)
        self._adjust(self._generation_config)
        own = stated_in(self._generation_config)
        self.facts = self._facts(own)
        self.stated = self._task_settings() | self.options.model_dump(
            include=set(vars(Settings())), exclude_none=True
        )
        try:
            self.served_settings = Settings().changed(self._own_settings(own) | self.stated)
        except BadRequest as error:
            raise spec.mistake(
                "task_options", f"{error}. Change it under 'task_options'."
            ) from error
        most = self._most_compared_tokens
        if most and self.served_settings.max_new_tokens > most:
            self.stated = {"max_new_tokens": most, **self.stated}
        self.settings = self.served_settings.changed(self.stated)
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
        self._stop_strings = self._stop_string_criteria(own.get("stop_strings"))

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        model = super().load(attention, precision)
        model.generation_config = copy.deepcopy(self._generation_config)
        return model

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, tuple):
            return list(prompt)
        if isinstance(prompt, Chat):
            return list(prompt.ids)
        assert isinstance(prompt, str)
        if self.texts_are_messages and self.chat_template:
            return list(self.chat_template.chat(user_turn(prompt)).ids)
        limit = (
            {"truncation": True, "max_length": self.facts.max_input} if self.facts.max_input else {}
        )
        return list(self.tokenizer(self.facts.prefix + prompt, verbose=False, **limit)["input_ids"])

    def source_inputs(self, prompt: Sequence[int]) -> Arrays:
        ids = np.array([prompt], np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def text_of(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        before = [] if self.facts.has_encoder else list(prompt)
        own = [token for token in tokens if token not in self.facts.end_ids]
        whole = self._decoded(before + own)
        return whole[shared_start(self._decoded(before), whole) :]

    def ends_on_stop_string(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        import torch

        if self._stop_strings is None or not tokens:
            return False
        before = [self.facts.start_id] if self.facts.has_encoder else prompt
        return bool(self._stop_strings(torch.tensor([[*before, *tokens]]), None))

    @property
    def defaults(self) -> GenerationDefaults:
        stated = frozenset(self.stated)
        has_chat = self.chat_template is not None and CheckName.CHAT not in self._spec.ignore
        return GenerationDefaults(
            self.settings, stated, self.served_tokenizer, self.facts, has_chat
        )

    @cached_property
    def decoding_key(self) -> str:
        config = repr(sorted(stated_in(self._generation_config).items()))
        return fingerprint([self.served_tokenizer.to_str(), config])

    @property
    def longest_prompt(self) -> int:
        room = self.facts.max_input or self.facts.context - self.settings.max_new_tokens
        return min(room, self._spec.limits.max_length or room)

    def read_examples(self, records: Iterable[Record]) -> Sequence[PromptExample]:
        numbered = enumerate(records, 1)
        return spooled(self._example_with_room(record, number) for number, record in numbered)

    def _example_with_room(self, record: Record, number: int) -> PromptExample:
        example = self._example(record, number)
        size = len(self.encode(example.prompt))
        if not 0 < size <= self.longest_prompt:
            raise record.mistake(
                f"the prompt has {size} tokens, and there is room for {self.longest_prompt}. "
                "Shorten it, or lower 'task_options.max_new_tokens'."
            )
        return example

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

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(ids, **options))

    def _decoded(self, ids: list[int]) -> str:
        """Some decoders spoil a whole run of bytes that ends in half a character."""
        text = self._decode(ids)
        shorter = (self._decode(ids[:-count]) for count in range(1, _LONGEST_CHARACTER))
        if text.endswith("\ufffd"):
            whole = next((each for each in shorter if not each.endswith("\ufffd")), text)
            return text if text.startswith(whole) else f"{whole}\ufffd"
        return text

    def _stop_string_criteria(self, stops: Any) -> Any:
        from transformers import StopStringCriteria

        try:
            return StopStringCriteria(self.tokenizer, stops) if stops else None
        except ValueError as error:
            raise InputError(
                f"transformers cannot apply the 'stop_strings' of {self.checkpoint.label}: "
                f"{first_line(error)}. To generate without them, give --ignore stop_strings."
            ) from error

    def _adjust(self, config: Any) -> None:
        """Put into the generation config what this task's options say of it."""

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        return {key: own[key] for key in SETTINGS if key in own}

    def _task_settings(self) -> dict[str, Any]:
        return {}

    def _facts(self, own: dict[str, Any]) -> Facts:
        size = self.checkpoint.config.vocab_size
        switch = rope_switch(self.checkpoint.config)
        context = usable_length(self.skeleton())
        return Facts(size, context, rope_switch=switch, **token_rules(own, size))


class TextGeneration(GenerationTask):
    """Continues a prompt with a causal language model."""

    name = "text-generation"
    auto_class = "AutoModelForCausalLM"
    architecture_suffixes = ("ForCausalLM", "LMHeadModel")
    sample_name = "prompts"
    prompt_columns = ("prompt", "text", "input")
    target_columns = ("target", "completion")
    columns: tuple[str, ...] = (*prompt_columns, *target_columns, *chats.COLUMNS, "tools", "id")
    options_class: ClassVar[type[ChatOptions]] = ChatOptions
    options: ChatOptions

    # A chat model's own limit is thousands of tokens, which no check should wait for.
    _most_compared_tokens = Settings().max_new_tokens

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        options = self.options
        arguments = dict(options.chat_template_kwargs)
        if options.chat_template:
            arguments["chat_template"] = read_text(Path(options.chat_template), _LARGEST_TEMPLATE)
        if options.chat_template or self.tokenizer.chat_template:
            self.chat_template = ChatTemplate(self.tokenizer, arguments)
        if arguments and self.chat_template:
            try:
                self.chat_template.chat(user_turn("Hello"))
            except TemplateRefuses as error:
                raise spec.mistake(
                    "task_options", f"the chat template takes no plain message: {error}. Mend it."
                ) from error

    def _example(self, record: Record, number: int) -> PromptExample:
        # Some data sets repeat the first message as `prompt`.
        if not record.find(*chats.COLUMNS):
            return super()._example(record, number)
        if self.chat_template is None:
            raise record.mistake(
                f"this is a chat, and {self.checkpoint.label} has no chat template. Give finished "
                "prompts, or the server's template with --option chat_template=FILE."
            )
        fields, target = chats.read_chat(record)
        try:
            return PromptExample(record.identifier(number), self.chat_template.chat(fields), target)
        except TemplateRefuses as error:
            raise record.mistake(
                f"the model's chat template refuses it ({error}). Mend or remove it."
            ) from error

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        settings = super()._own_settings(own)
        if "max_new_tokens" in settings:
            # A prompt must fit beside the answer.
            settings["max_new_tokens"] = min(settings["max_new_tokens"], self.facts.context // 2)
        return settings

    def _facts(self, own: dict[str, Any]) -> Facts:
        # This length includes the prompt, and gives way to one that does not.
        is_replaced = "min_new_tokens" in own or self.options.min_new_tokens is not None
        return replace(
            super()._facts(own), min_length=0 if is_replaced else own.get("min_length", 0)
        )
