"""Run a decoupled model as if it answered once, by joining the responses of its stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.errors import RequestFailed
from tritonproof.tensors import Array, Arrays, bytes_of, is_text, strings
from tritonproof.threads import in_background
from tritonproof.triton.client import Client, Request, Response
from tritonproof.triton.model import TritonModel


@dataclass(frozen=True)
class StreamRequest(Request):
    """A request that may get any number of responses."""

    def send(self, client: Client) -> tuple[Response, ...]:
        return tuple(response for response in client.stream(self) if response.outputs)


class StreamedModel(TritonModel):
    """A decoupled model. Its strings are joined, and its numbers follow on along the last axis."""

    def request(self, inputs: Arrays) -> Request:
        return StreamRequest(**vars(super().request(inputs)))

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        return in_background(lambda: self.run(inputs))

    def outputs(self, request: Request, response: Any) -> Arrays:
        pieces: dict[str, list[Array]] = {}
        for each in response:
            for name, array in super().outputs(request, each).items():
                pieces.setdefault(name, []).append(array)
        try:
            return {name: _whole(arrays) for name, arrays in pieces.items()}
        except ValueError:
            raise RequestFailed("the responses of one stream have unlike shapes") from None


def _whole(pieces: list[Array]) -> Array:
    if not is_text(pieces[0]):
        return np.concatenate(pieces, axis=-1)
    # Two right servers may cut one text in different places.
    texts = zip(*map(bytes_of, pieces), strict=True)
    return strings([b"".join(parts) for parts in texts], pieces[0].shape)
