"""Speak to Triton over gRPC, through tritonclient's stubs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, service_pb2, service_pb2_grpc

from tritonproof.errors import RequestFailed, TritonproofError
from tritonproof.triton import client
from tritonproof.triton.client import Json, Request, Response
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.wire import WireTensor, pack_values

_LOOKUP_SECONDS = 20
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"

MakeError = Callable[[str], TritonproofError]


def open_channel(endpoint: Endpoint) -> Any:
    """Open a gRPC channel to the endpoint, with TLS if it asks for that."""
    options: list[tuple[str, int | str]] = [
        ("grpc.max_send_message_length", MAX_GRPC_MESSAGE_SIZE),
        ("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_SIZE),
        # A shared connection would carry over its back-off from before the server was up.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(not endpoint.is_local)),
    ]
    if not endpoint.secure:
        return grpc.insecure_channel(endpoint.address, options)
    if endpoint.server_name:
        options.append(("grpc.ssl_target_name_override", endpoint.server_name))
    files = (endpoint.ca, endpoint.key, endpoint.certificate)
    credentials = grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in files))
    return grpc.secure_channel(endpoint.address, credentials, options)


def encode_request(request: Request) -> Any:
    """Return the ModelInferRequest message for a request."""
    message = service_pb2.ModelInferRequest(
        model_name=request.model, model_version=request.version, id=request.id
    )
    for tensor in request.inputs:
        message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_input_contents.append(tensor.content)
    for name, value in request.parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    if request.classify:
        output, count = request.classify
        message.outputs.add(name=output).parameters["classification"].int64_param = count
    return message


def decode_response(message: Any) -> Response:
    """Return the response that a ModelInferResponse message holds."""
    if not message.raw_output_contents:
        listed = tuple(map(_from_typed_contents, message.outputs))
        return Response(message.id, message.model_version, listed)
    if len(message.outputs) != len(message.raw_output_contents):
        raise RequestFailed("the response names outputs that it holds no data for")
    outputs = tuple(
        WireTensor(output.name, output.datatype, tuple(output.shape), content)
        for output, content in zip(message.outputs, message.raw_output_contents, strict=True)
    )
    return Response(message.id, message.model_version, outputs)


def _from_typed_contents(output: Any) -> WireTensor:
    values = [value for _, contents in output.contents.ListFields() for value in contents]
    return pack_values(output.name, output.datatype, output.shape, values)


def decode_bytes(data: bytes) -> Response:
    """Return the response that a serialised ModelInferResponse message holds."""
    return decode_response(service_pb2.ModelInferResponse.FromString(data))


class GrpcClient:
    """Implements `Client` over one gRPC channel."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._channel = open_channel(endpoint)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._infer_serialised = self._channel.unary_unary(_MODEL_INFER)
        self._headers = tuple(endpoint.headers.items())

    def close(self) -> None:
        self._channel.close()

    def server_metadata(self) -> Json:
        return self._look_up(self._stub.ServerMetadata, service_pb2.ServerMetadataRequest())

    def model_metadata(self, model: str, version: str) -> Json:
        request = service_pb2.ModelMetadataRequest(name=model, version=version)
        return self._look_up(self._stub.ModelMetadata, request)

    def model_config(self, model: str, version: str) -> Json:
        request = service_pb2.ModelConfigRequest(name=model, version=version)
        return self._look_up(self._stub.ModelConfig, request)["config"]

    def model_statistics(self, model: str) -> list[Json]:
        request = service_pb2.ModelStatisticsRequest(name=model)
        return self._look_up(self._stub.ModelStatistics, request).get("model_stats", [])

    def infer(self, request: Request) -> Response:
        with self._translating_errors(self._timeout, client.inference_error):
            message = encode_request(request)
            return decode_response(self._stub.ModelInfer(message, self._timeout, self._headers))

    def infer_serialised(self, message: bytes) -> bytes:
        """Send a serialised ModelInferRequest, and return its response for `decode_bytes`."""
        # A context manager would take a few per cent of a fast model's round trip.
        try:
            return self._infer_serialised(message, self._timeout, self._headers)
        except grpc.RpcError as error:
            raise self._translated(error, self._timeout, client.inference_error) from None

    def submit(self, request: Request) -> Callable[[], Response]:
        future = self._stub.ModelInfer.future(encode_request(request), self._timeout, self._headers)

        def result() -> Response:
            with self._translating_errors(self._timeout, client.inference_error):
                return decode_response(future.result())

        return result

    def stream(self, request: Request) -> Iterator[Response]:
        call = self._stub.ModelStreamInfer(
            iter([encode_request(request)]), self._timeout, self._headers
        )
        try:
            with self._translating_errors(self._timeout, client.inference_error):
                for message in call:
                    if message.error_message:
                        raise client.inference_error(self.endpoint.redact(message.error_message))
                    yield decode_response(message.infer_response)
        finally:
            call.cancel()

    def _look_up(self, method: Any, request: Any) -> Json:
        seconds = min(self._timeout, _LOOKUP_SECONDS)
        with self._translating_errors(seconds, RequestFailed):
            reply = method(request, seconds, self._headers)
        return MessageToDict(reply, preserving_proto_field_name=True)

    @contextmanager
    def _translating_errors(self, seconds: float, make_error: MakeError) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translated(error, seconds, make_error) from None

    def _translated(self, error: Any, seconds: float, make_error: MakeError) -> TritonproofError:
        code = error.code().name
        reason = self.endpoint.redact(error.details() or "")
        from_triton = type(client.inference_error(reason)) is not RequestFailed
        if code == "DEADLINE_EXCEEDED":
            return client.timed_out(self.endpoint, seconds)
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") or "expecting header" in reason:
            return client.refused(self.endpoint, reason)
        if code in ("UNAVAILABLE", "CANCELLED", "RESOURCE_EXHAUSTED") and not from_triton:
            return client.unreachable(self.endpoint, reason)
        return make_error(reason.strip())
