"""Judges what a chat endpoint adds to generating: the fields that it parses, and constraints."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from tritonproof.core.chat import Chat, Json, ToolCall, Turn
from tritonproof.core.generation import Generation, comparable
from tritonproof.errors import InputError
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
        return all(each in written for each in pieces) and _are_written(turn.tool_calls, written)
    if pieces == ["", written.strip()]:
        return True
    if turn.reasoning and not pieces[1] and re.search(r"</\w+>\s*[^\s<]", written):
        return False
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
    for name, arguments in _calls_in(served.text):
        if name not in _schemas(chat):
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


def _are_written(calls: Sequence[ToolCall], written: str) -> bool:
    """Most templates write a call as JSON. Of any other, only the words can be looked for."""
    own = _calls_in(written)
    try:
        given = [(call.name, json.loads(call.arguments)) for call in calls]
    except ValueError:
        # The token limit has cut one short.
        return all(call.name in written for call in calls)
    if own:
        return given == own
    leaves = (leaf for _, arguments in given for leaf in _leaves(arguments))
    return all(name in written for name, _ in given) and all(
        _is_in(each, written) for each in leaves
    )


def _calls_in(text: str) -> list[tuple[str, Any]]:
    calls = []
    end = 0
    for opening in re.finditer(r"\{", text):
        with suppress(ValueError):
            found, stop = json.JSONDecoder().raw_decode(text, opening.start())
            arguments = found.get("arguments", found.get("parameters"))
            is_call = isinstance(found.get("name"), str) and isinstance(arguments, dict)
            if is_call and opening.start() >= end:
                calls.append((found["name"], arguments))
                end = stop
    return calls


def _is_in(value: Any, written: str) -> bool:
    if isinstance(value, str):
        return value in written or json.dumps(value)[1:-1] in written
    if isinstance(value, bool):
        return str(value).lower() in written.lower()
    return value in map(float, re.findall(r"-?\d+\.?\d*(?:[eE][-+]?\d+)?", written))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif value is not None:
        yield value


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
    except Unresolvable as error:
        raise InputError(
            f"A schema in the data refers to {error.ref!r:.80}. Put that inside it."
        ) from error
    except jsonschema.ValidationError as error:
        return f"{what} does not fit the schema: {error.message:.120}"
    return None
