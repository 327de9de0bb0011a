"""A conversation as a prompt, and what a chat endpoint makes of the model's turn."""

import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Chat:
    """Messages, with the prompt that the reference's template makes of them."""

    # As JSON, the fields of OpenAI's request that say what is asked: `messages`, and any `tools`,
    # `tool_choice` and `response_format`.
    request: str
    ids: tuple[int, ...]
    # The prompt for an engine that applies no template. Such an engine adds the start token.
    text: str

    def __repr__(self) -> str:
        return self.request

    @property
    def fields(self) -> Json:
        return dict(json.loads(self.request))

    @property
    def must_call(self) -> bool:
        """Whether the answer must be a call of a tool."""
        return self.fields.get("tool_choice", "auto") not in ("auto", "none")

    @property
    def answer_schema(self) -> Json | None:
        """The JSON schema that the answer's text must fit, if there is one."""
        wanted = self.fields.get("response_format", {})
        if wanted.get("type") == "json_object":
            return {"type": "object"}
        return dict(wanted["json_schema"].get("schema", {})) if "json_schema" in wanted else None

    @property
    def is_constrained(self) -> bool:
        """Whether the engine is to rule tokens out, so that the answer is not the model's alone."""
        return self.must_call or self.answer_schema is not None


def user_turn(text: str) -> Json:
    """Return the fields of a chat that holds one message."""
    return {"messages": [{"role": "user", "content": text}]}


@dataclass(frozen=True)
class ToolCall:
    """A function's name, and its arguments as the JSON text that the engine gave."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    """What a chat endpoint took out of the generated text, and gave in fields of their own."""

    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
