"""Sends JSON to the endpoints of an OpenAI-compatible server."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tritonproof.errors import RequestFailed, ServerError
from tritonproof.triton.http import Http

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
_NO_ENDPOINT = (404, 405, 501)
# A URL may name the server, its API or one endpoint.
_OWN_PATH = re.compile(r"(.*?)(?:/v1)?(?:/((?:chat/)?completions|embeddings|rerank))?")


class NoEndpoint(RequestFailed):
    """The server does not offer that endpoint for this model."""


class OpenAiHttp:
    """The API of one server. Threads may share it."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self.endpoint = http.endpoint
        parts = _OWN_PATH.fullmatch(http.endpoint.path)
        assert parts
        self._root = f"{parts[1]}/v1"
        # The endpoint that the URL ends in, if it does.
        self.named_path: str | None = parts[2]

    @contextmanager
    def post(self, path: str, body: dict[str, Any], expected: str) -> Iterator[Any]:
        """Yield the reply unread. A refusal, or a reply that the block cannot read, fails."""
        headers = {"content-type": "application/json"}
        with self._http.open(f"{self._root}/{path}", json.dumps(body).encode(), headers) as reply:
            if reply.status != 200:
                text = self.endpoint.redact(reply.read().decode(errors="replace"))
                kind = NoEndpoint if reply.status in _NO_ENDPOINT else RequestFailed
                raise kind(f"HTTP {reply.status}: {text:.300}")
            try:
                yield reply
            except _MALFORMED as error:
                raise RequestFailed(f"the reply is not {expected} ({error!r:.80})") from error

    def stated_context(self, model: str) -> int | None:
        """vLLM and SGLang list their limit with each model. A gateway may hide that list."""
        with (
            suppress(ServerError, *_MALFORMED),
            self._http.open(f"{self._root}/models", None, {}) as reply,
        ):
            cards = {card["id"]: card for card in json.loads(reply.read())["data"]}
            return int(cards[model]["max_model_len"])
        return None
