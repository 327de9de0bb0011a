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
        call = _parsed(entry, "value")
        if not (isinstance(call, dict) and "name" in call):
            raise entry.mistake("a function_call must hold one object with a 'name'.")
        function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    role = _ROLES.get(said, said)
    if role not in _KNOWN_ROLES:
        raise entry.mistake(f"the role '{said:.40}' is unknown. Use {', '.join(_KNOWN_ROLES)}.")
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise entry.mistake("a message holds something that is not text. Only text is supported.")
    others = {key: entry.fields[key] for key in _MESSAGE_KEYS if entry.fields.get(key)}
    return {"role": role, "content": content or "", **others}


def _request_fields(record: Record) -> Json:
    fields = {key: _parsed(record, key) for key in ("tools", "response_format")}
    fields["tool_choice"] = record.value("tool_choice")
    if tools := fields["tools"]:
        if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
            raise record.mistake("'tools' must be a list of objects.")
        # ShareGPT lists bare functions.
        fields["tools"] = [
            each if "function" in each else {"type": "function", "function": each} for each in tools
        ]
    return {key: value for key, value in fields.items() if value}


def _parsed(record: Record, key: str) -> Any:
    """Data sets often keep JSON as text."""
    value = record.value(key)
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except ValueError as error:
        raise record.mistake(f"'{key}' is not JSON ({error}). Mend or remove it.") from error
