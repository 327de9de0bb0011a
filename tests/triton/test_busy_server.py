"""How the HTTP clients treat a server, or a gateway before it, that is busy or down."""

import json
from contextlib import closing

import numpy as np
import pytest

from tests.support.openai_engines import listening
from tritonproof.errors import QueueFull, RequestFailed, ServerError
from tritonproof.spec import ServerSpec
from tritonproof.triton import connect, http
from tritonproof.triton.client import Request
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.wire import pack

REQUEST = Request("m", "", "1", (pack("text_input", np.array(["a"])),))
CALLS = {
    "lookup": lambda client: client.server_metadata(),
    "infer": lambda client: client.infer(REQUEST),
    "stream": lambda client: list(client.stream(REQUEST)),
}


@pytest.fixture(params=CALLS)
def call(request, monkeypatch):
    """Makes one kind of call, which gets these statuses and then 200. It keeps the pauses."""

    def run(statuses, message="try later"):
        replies = iter(statuses)
        with (
            listening(lambda _: (next(replies, 200), json.dumps({"error": message}))) as url,
            closing(connect(parse_url(url, ServerSpec()), 30)) as client,
        ):
            CALLS[request.param](client)

    run.pauses = []
    monkeypatch.setattr(http, "sleep", run.pauses.append)
    return run


def test_429_and_503_are_tried_again_after_growing_pauses(call):
    call([429, 503, 429])
    assert call.pauses == [0.25, 0.5, 1.0]


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_outage_is_never_the_fault_of_the_model(call, status):
    with pytest.raises(ServerError, match=f"HTTP {status}"):
        call([status] * 5)


def test_request_that_the_scheduler_sheds_is_left_to_the_caller(call):
    """The status follows HttpCodeFromError in src/http_server.cc of Triton's server."""
    with pytest.raises(QueueFull):
        call([503], "Exceeds maximum queue size")


def test_error_of_the_model_is_not_tried_again(call):
    with pytest.raises(RequestFailed):
        call([500])
    assert not call.pauses
