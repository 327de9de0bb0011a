"""What every backend of the embedded server does around a run of its model."""

import os
from collections.abc import Callable, Collection
from typing import Any

import triton_python_backend_utils as triton

from tritonproof.serving.inside.batching import Feed, RequestMerger
from tritonproof.serving.inside.sequence_states import SequenceStates
from tritonproof.triton.config_fields import Fields
from tritonproof.triton.onnx_completion import DEFAULT_MAX_BATCH_SIZE


def default_batch_size() -> int:
    """Return the batch size with which a config is completed."""
    return int(os.environ.get("TRITONPROOF_DEFAULT_MAX_BATCH_SIZE") or DEFAULT_MAX_BATCH_SIZE)


class Host:
    """Answers a batch of requests with one call of `run`. `scalars` names inputs with no axis."""

    def __init__(
        self, config: Fields, run: Callable[[Feed], Feed], scalars: Collection[str] = ()
    ) -> None:
        self._run = run
        self._merger = RequestMerger(config, scalars)
        self._states = SequenceStates(config)
        self._decoupled = triton.using_decoupled_model_transaction_policy(config)

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Do what Triton asks of the method of this name."""
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in r.inputs()} for r in requests]
        self._states.restore(requests, feeds)
        responses = []
        for request, feed, answer in zip(requests, feeds, self._answers(feeds), strict=True):
            self._states.update(request, feed, answer)
            responses.append(_response(request, answer))
        if not self._decoupled:
            return responses
        for request, response in zip(requests, responses, strict=True):
            final = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(response, flags=final)
        return None

    def _answers(self, feeds: list[Feed]) -> list[Feed | Exception]:
        try:
            return list(self._merger.split(self._run(self._merger.merge(feeds)), feeds))
        except Exception as error:  # The runtimes' errors share no base class.
            return [error] * len(feeds)


def _response(request: Any, answer: Feed | Exception) -> Any:
    if isinstance(answer, Exception):
        return triton.InferenceResponse(error=triton.TritonError(str(answer)))
    names = request.requested_output_names()
    return triton.InferenceResponse([triton.Tensor(name, answer[name]) for name in names])
