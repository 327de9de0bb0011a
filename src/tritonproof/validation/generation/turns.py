"""Judges what a chat endpoint adds to generating: the fields that it parses, and constraints."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jsonschema
from referencing import Registry

from tritonproof.core.chat import Chat, Json, ToolCall, Turn
from tritonproof.core.generation import Generation, comparable
from tritonproof.tasks.generation.chat_template import ChatTemplate, TemplateRefuses
from tritonproof.validation.comparison import Difference
from tritonproof.validation.generation.reference import TEXT

# What opens and closes reasoning or a call, such as <think> or [TOOL_CALLS].
_MARKUP = re.compile(r"<[^<>]{1,40}>|\[/?[A-Z_]+]")


def holds_text(served: Generation, written: str) -> bool:
    """Say whether a chat's answer has what the model wrote, once that is split into its fields."""
    turn = served.turn or Turn()
    written = comparable(written)
    pieces = [comparable(each).strip() for each in (turn.reasoning, served.text)]
    if "\ufffd" in served.text and "\ufffd" not in written:
        return False
    if turn.tool_calls:
        return all(each in written for each in pieces) and all(
            _is_written(call, written) for call in turn.tool_calls
        )
    if pieces == ["", written.strip()]:
        return True
    # An engine that parses reasoning drops its markup, and the space around that.
    return bool(_MARKUP.search(written)) and _bare("".join(pieces)) == _bare(written)


def with_reasoning(served: Generation, own: str) -> str:
    """Put the reasoning back before the text, inside the markup that the reference's own has."""
    reasoning = served.turn.reasoning.strip() if served.turn else ""
    if not reasoning:
        return served.text
    marks = list(re.finditer(rf"\s*(?:{_MARKUP.pattern})\s*", own))
    opening = marks.pop(0)[0] if marks and marks[0].start() == 0 else ""
    closing = marks[0][0] if marks and served.text else ""
    return opening + reasoning + closing + served.text.lstrip()


def constraint_differences(chat: Chat, served: Generation) -> list[Difference]:
    """Hold an answer to its schema. One that the token limit cut short is the model's weakness."""
    is_cut = served.finish_reason == "length"
    if chat.must_call:
        problem = _call_problem(chat, served.turn or Turn())
    else:
        problem = _schema_problem("its answer", served.text, chat.answer_schema or {})
        # No JSON starts so, however it would have gone on.
        is_cut = is_cut and served.text.lstrip()[:1] in '{["'
    if problem is None:
        return [Difference(TEXT)]
    return [] if is_cut else [Difference.fault(TEXT, problem)]


def unparsed_call(template: ChatTemplate, chat: Chat, served: Generation) -> str | None:
    """Name a call that the model wrote just as its template does, and that came back as text."""
    fields = chat.fields
    if fields.get("tool_choice") == "none" or served.finish_reason == "length":
        return None
    for found in _objects_in(served.text):
        name = found.get("name")
        arguments = found.get("arguments", found.get("parameters"))
        if not (isinstance(name, str) and name in _schemas(chat) and isinstance(arguments, dict)):
            continue
        function = {"name": name, "arguments": arguments}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        messages = [*fields["messages"], {"role": "assistant", "content": "", "tool_calls": calls}]
        with suppress(TemplateRefuses):
            ids = template.chat(fields | {"messages": messages}, generation_prompt=False).ids
            proper = template.tokenizer.decode(ids[len(chat.ids) :], skip_special_tokens=True)
            if proper.strip() == served.text.strip():
                return f"the model calls '{name}' as its template says, and that came back as text"
    return None


def _bare(text: str) -> str:
    return "".join(_MARKUP.sub("", text).split())


def _is_written(call: ToolCall, written: str) -> bool:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        # The token limit has cut it short.
        return call.name in written
    forms = ((each, json.dumps(each)[1:-1]) for each in _leaves(arguments))
    lower = written.lower()
    return call.name in written and all(any(f.lower() in lower for f in each) for each in forms)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif value is not None:
        yield f"{value:g}" if isinstance(value, float) else str(value)


def _schemas(chat: Chat) -> dict[str, Json]:
    """Return the schema that each tool's arguments must fit. Only a strict tool has one."""
    functions = (tool["function"] for tool in chat.fields.get("tools", ()))
    return {f["name"]: f.get("parameters", {}) if f.get("strict") else {} for f in functions}


def _call_problem(chat: Chat, turn: Turn) -> str | None:
    schemas = _schemas(chat)
    choice = chat.fields["tool_choice"]
    allowed = [choice["function"]["name"]] if isinstance(choice, dict) else list(schemas)
    if not turn.tool_calls:
        return "a call of a tool was required, and it made none"
    for call in turn.tool_calls:
        if call.name not in allowed:
            return f"it calls {call.name!r:.60}, which it was not offered"
        what = f"its call of '{call.name}'"
        if problem := _schema_problem(what, call.arguments, schemas.get(call.name, {})):
            return problem
    return None


def _schema_problem(what: str, text: str, schema: Json) -> str | None:
    try:
        # With a registry of its own, a schema's references are never fetched.
        jsonschema.Draft202012Validator(schema, registry=Registry()).validate(json.loads(text))
    except ValueError:
        return f"{what} is not JSON: {text!r:.80}"
    except jsonschema.ValidationError as error:
        return f"{what} does not fit the schema: {error.message:.120}"
    return None


def _objects_in(text: str) -> Iterator[Json]:
    for opening in re.finditer(r"\{", text):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(text, opening.start())[0]
