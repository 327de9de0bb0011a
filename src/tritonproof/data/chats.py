"""Reads a conversation in OpenAI's layout or in ShareGPT's, as the fields of a chat request."""

import json
from typing import Any

from tritonproof.data.records import Record

Json = dict[str, Any]

COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"} | {
    "bard": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
# What else a message may tell the template. Any other key is a data set's own note.
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


def read_chat(record: Record) -> tuple[Json, str | None]:
    """Return what is asked, and the assistant's last text if the conversation ends with one."""
    given = record.value(*COLUMNS)
    if not (isinstance(given, list) and given):
        raise record.mistake(f"the messages must be a list that is not empty, got {given!r:.40}.")
    messages = [_message(Record.of(each, record.where)) for each in given]
    if (system := record.value("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": str(system)})
    _link_results(messages)
    target = None
    while messages and messages[-1]["role"] == "assistant":
        target = text_of(messages.pop()) or None
    if not messages:
        raise record.mistake("every message is the assistant's, so nothing is asked. Remove it.")
    return {"messages": messages, **_request_fields(record)}, target


def text_of(message: Json) -> str:
    """Return a message's text. Engines put each of its parts on a line of its own."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _message(entry: Record) -> Json:
    said = entry.text("role", "from").strip().lower()
    content = entry.value("content", "value")
    if said == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(entry, "value")}
    role = _ROLES.get(said, said)
    if role not in _KNOWN_ROLES:
        raise entry.mistake(f"the role '{said:.40}' is unknown. Use {', '.join(_KNOWN_ROLES)}.")
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise entry.mistake("a message holds something that is not text. Only text is supported.")
    others = {key: entry.fields[key] for key in _MESSAGE_KEYS if entry.fields.get(key)}
    if "tool_calls" in others:
        others["tool_calls"] = _calls(entry, "tool_calls")
    return {"role": role, "content": _unpadded(content) or "", **others}


def _calls(entry: Record, key: str) -> list[Json]:
    """Return calls as OpenAI's API takes them: each with an id, and its arguments as text."""
    given = _parsed(entry, key)
    calls = []
    for number, call in enumerate(given if isinstance(given, list) else [given], 1):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise entry.mistake("each call of a tool must be an object with a 'name'.")
        arguments = function.get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        own = {"name": function["name"], "arguments": text}
        calls.append(
            {"id": call.get("id", f"call{number:05}"), "type": "function", "function": own}
        )
    return calls


def _link_results(messages: list[Json]) -> None:
    """Data sets leave out which call a result answers, which then goes by their order."""
    waiting: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _request_fields(record: Record) -> Json:
    fields = {
        "tools": _tools(record),
        "tool_choice": _tool_choice(record),
        "response_format": _response_format(record),
    }
    return {key: value for key, value in fields.items() if value}


def _tools(record: Record) -> list[Json]:
    tools = _parsed(record, "tools") or []
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise record.mistake("'tools' must be a list of objects.")
    # ShareGPT lists bare functions.
    functions = [each.get("function", each) for each in tools]
    for function in functions:
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise record.mistake("each of 'tools' must be a function with a 'name'.")
        if function.get("strict"):
            _require_schema(record, function.get("parameters", {}))
    return [{"type": "function", "function": function} for function in functions]


def _tool_choice(record: Record) -> Any:
    choice = _unpadded(record.value("tool_choice"))
    if (
        isinstance(choice, dict)
        and isinstance(choice.get("function"), dict)
        and "name" in choice["function"]
    ):
        return choice
    word = str((choice.get("type", "?") if isinstance(choice, dict) else choice) or "").lower()
    if word not in ("", "auto", "none", "required"):
        raise record.mistake("'tool_choice' must be auto, none, required, or name one function.")
    return word


def _response_format(record: Record) -> Json | None:
    wanted = _parsed(record, "response_format")
    if not wanted:
        return None
    inner = wanted.get("json_schema", {}) if isinstance(wanted, dict) else None
    if not isinstance(inner, dict):
        raise record.mistake("'response_format' must be an object, as OpenAI's API takes it.")
    _require_schema(record, inner.get("schema", {}))
    return dict(wanted)


def _require_schema(record: Record, schema: Any) -> None:
    import jsonschema

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise record.mistake(
            f"a JSON schema is not valid: {error.message:.120}. Mend it."
        ) from error


def _unpadded(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, with null for a value."""
    if isinstance(value, dict):
        return {key: _unpadded(each) for key, each in value.items() if each is not None}
    return list(map(_unpadded, value)) if isinstance(value, list) else value


def _parsed(record: Record, key: str) -> Any:
    """Data sets often keep JSON as text."""
    value = record.value(key)
    try:
        return json.loads(value) if value and isinstance(value, str) else _unpadded(value)
    except ValueError as error:
        raise record.mistake(f"'{key}' is not JSON ({error}). Mend or remove it.") from error
