"""Read the prompts in the input JSON that perf_analyzer sends to an OpenAI-compatible server."""

from collections.abc import Iterator
from typing import Any

from tritonproof.data.records import Record


def has_payload(entry: Any) -> bool:
    """Say whether an item of 'data' holds the body of a request, and not tensors."""
    payload = entry.get("payload") if isinstance(entry, dict) else None
    return isinstance(payload, list) and bool(payload) and isinstance(payload[0], dict)


def unwrapped(record: Record) -> Iterator[Record]:
    """Yield a record for each payload's prompt or chat. Any other record is yielded as it is."""
    entries = record.fields.get("data")
    if not (isinstance(entries, list) and entries and has_payload(entries[0])):
        yield record
        return
    for entry in record.children("data"):
        for body in entry.children("payload"):
            yield (
                body if "messages" in body.fields else Record({"prompt": _prompt(body)}, body.where)
            )


def _prompt(body: Record) -> str:
    prompt = body.fields.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        body = Record({"prompt": prompt[0]}, body.where)
    return body.text("prompt")
