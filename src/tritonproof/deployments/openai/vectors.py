"""OpenAI's embeddings, and the rerank endpoint beside it, as models from texts to tensors."""

import json
import re
from abc import abstractmethod
from base64 import b64decode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from tritonproof.core.deployment import ServingConfig, TensorConnection
from tritonproof.errors import Declined, RequestFailed
from tritonproof.runners.openai_http import OpenAiHttp
from tritonproof.tensors import Array, Arrays, Signature, TensorInfo, as_text

Json = dict[str, Any]

_MOST_ROWS = 32
_TRIAL_TEXT = "Hello there"
_OTHER_DOCUMENT = "A short note on something else."
# In the words of llama.cpp, vLLM, SGLang and text-embeddings-inference.
_TOO_LONG = re.compile(
    r"too (large|long)|(exceeds|larger than|longer than) .*(context|length)|maximum context"
    r"|must have less than"
)


class OpenAiConnection(TensorConnection):
    """One endpoint, whose rows are texts."""

    path: ClassVar[str]
    config = ServingConfig(batches=True)

    def __init__(self, http: OpenAiHttp, name: str, description: Mapping[str, Any]) -> None:
        """Sends a trial request. Raises NoEndpoint, or RequestFailed if that fails."""
        self._http = http
        self.name = name
        self.description = description
        self.signature = self._signature()

    @abstractmethod
    def _signature(self) -> Signature: ...

    def _post(self, body: Json, texts: Sequence[str], key: str) -> list[Json]:
        """Return the list that the reply has under `key`."""
        try:
            with self._http.post(self.path, {"model": self.name, **body}, "as expected") as reply:
                return [dict(each) for each in json.loads(reply.read())[key]]
        except RequestFailed as error:
            # OpenAI's own service refuses both, though a model's library takes them.
            is_blank = not all(map(str.strip, texts)) and str(error).startswith("HTTP 4")
            if is_blank or _TOO_LONG.search(str(error)):
                raise Declined(str(error)) from error
            raise


class Embeddings(OpenAiConnection):
    """Asks for a batch in Base64, as OpenAI's own client does, and for a lone text in numbers."""

    path = "embeddings"
    _batch_format = "float"

    def _signature(self) -> Signature:
        width = self._embed([_TRIAL_TEXT], "float").shape[1]
        with suppress(RequestFailed):
            self._embed([_TRIAL_TEXT], "base64")
            self._batch_format = "base64"
        return Signature(
            (TensorInfo("input", "BYTES", (-1, 1)),),
            (TensorInfo("embedding", "FP32", (-1, width)),),
            _MOST_ROWS,
        )

    def run(self, inputs: Arrays) -> Arrays:
        texts = _texts(inputs["input"])
        return {"embedding": self._embed(texts, self._batch_format if texts[1:] else "float")}

    def _embed(self, texts: list[str], encoding: str) -> Array:
        rows = self._post({"input": texts, "encoding_format": encoding}, texts, "data")
        indices = [row.get("index") for row in rows]
        # Most clients take the list as it comes.
        if indices != list(range(len(texts))):
            raise RequestFailed(f"{len(texts)} texts got embeddings in the order {indices!r:.80}")
        try:
            vectors = [row["embedding"] for row in rows]
            numbers = [
                np.frombuffer(b64decode(v), "<f4") if isinstance(v, str) else v for v in vectors
            ]
            table = np.array(numbers, np.float32)
        except (KeyError, ValueError, TypeError) as error:
            raise RequestFailed(f"its embeddings cannot be read ({error!r:.80})") from error
        if table.ndim != 2:
            raise RequestFailed("it gives no one vector for each text, so see to its pooling")
        return table


class Reranking(OpenAiConnection):
    """Sends one request for each query among the rows, with all of its documents."""

    path = "rerank"
    # The reply is sorted by score, and only a second document shows whether its indices are right.
    _adds_document = True

    def _signature(self) -> Signature:
        self._scores(_TRIAL_TEXT, [_TRIAL_TEXT])
        inputs = tuple(TensorInfo(name, "BYTES", (-1, 1)) for name in ("query", "document"))
        return Signature(inputs, (TensorInfo("relevance_score", "FP32", (-1, 1)),), _MOST_ROWS)

    def for_load(self) -> TensorConnection:
        plain = Reranking(self._http, self.name, self.description)
        plain._adds_document = False
        return plain

    def run(self, inputs: Arrays) -> Arrays:
        documents = _texts(inputs["document"])
        rows_of = defaultdict(list)
        for row, query in enumerate(_texts(inputs["query"])):
            rows_of[query].append(row)
        scores = np.zeros((len(documents), 1), np.float32)
        for query, rows in rows_of.items():
            added = [_OTHER_DOCUMENT] if self._adds_document and len(rows) == 1 else []
            given = self._scores(query, [*added, *(documents[row] for row in rows)])
            scores[rows, 0] = given[len(added) :]
        return {"relevance_score": scores}

    def _scores(self, query: str, documents: list[str]) -> list[float]:
        body = {"query": query, "documents": documents, "top_n": len(documents)}
        results = self._post(body, [query, *documents], "results")
        try:
            scores = {each["index"]: float(each["relevance_score"]) for each in results}
            ordered = [scores[index] for index in range(len(documents))]
        except (KeyError, ValueError, TypeError) as error:
            raise RequestFailed(f"it gives no score for each document ({error!r:.80})") from error
        if list(scores.values()) != sorted(ordered, reverse=True) and not np.isnan(ordered).any():
            raise RequestFailed("its results are not one for each document, with the best first")
        return ordered


def _texts(column: Array) -> list[str]:
    return list(as_text(column).ravel().tolist())
