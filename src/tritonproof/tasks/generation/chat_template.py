"""Makes the prompt of a conversation as transformers does, and as engines do by mistake."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tritonproof.core.chat import Chat, Json
from tritonproof.data.chats import text_of
from tritonproof.errors import first_line


class TemplateRefuses(Exception):
    """The template takes no such conversation, such as one with a system message."""


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer of transformers, with what `apply_chat_template` is told besides the messages."""

    tokenizer: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def chat(self, fields: Json, generation_prompt: bool = True) -> Chat:
        """Return the chat that has these fields of a request. Raises TemplateRefuses."""
        try:
            text = self.tokenizer.apply_chat_template(
                list(map(_for_template, fields["messages"])),
                tools=fields.get("tools"),
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self.arguments,
            )
        except Exception as error:  # A template is anyone's code.
            raise TemplateRefuses(first_line(error)) from error
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        start = self.tokenizer.bos_token
        if start and self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id:
            text = text.removeprefix(start)
        return Chat(json.dumps(fields, ensure_ascii=False), tuple(ids), text)

    def mistakes(self, chat: Chat) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each usual mistake, as a sentence, with the token ids that it would give."""
        start = self.tokenizer.bos_token_id
        if start is not None and chat.ids[0] == start:
            yield (
                "The start token is doubled: the template and the engine each add one.",
                (
                    start,
                    *chat.ids,
                ),
            )
            yield "The template's start token is missing.", chat.ids[1:]
        elif start is not None:
            yield "The engine adds a start token, which the template has not.", (start, *chat.ids)
        fields = chat.fields
        messages = fields["messages"]
        others = [each for each in messages if each["role"] != "system"]
        changes: dict[str, tuple[Json, bool]] = {
            "The generation prompt, which opens the assistant's turn, is missing.": ({}, False),
            "The system message is lost.": ({"messages": others}, True),
            "The tools do not reach the prompt.": ({"tools": None}, True),
            "Only the last message reaches the prompt.": ({"messages": messages[-1:]}, True),
        }
        for sentence, (change, generation_prompt) in changes.items():
            with suppress(TemplateRefuses):
                ids = self.chat(fields | change, generation_prompt).ids
                if ids != chat.ids:
                    yield sentence, ids


def _for_template(message: Json) -> Json:
    """Templates take content as one text, and arguments as objects, where requests need not."""
    plain = message | {"content": text_of(message)}
    if "tool_calls" in message:
        plain["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return plain


def _with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
