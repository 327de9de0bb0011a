"""A server may retire a connection at any time, and that loses no request.

The scripted server follows "GOAWAY Frame" in grpc/grpc, doc/PROTOCOL-HTTP2.md. The other server is
gRPC's own core, whose class GracefulGoaway is in chttp2_transport.cc.
"""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tritonproof.benchmark.http2 import framed
from tritonproof.benchmark.transports import DirectGrpc

DATA, HEADERS, GOAWAY = 0, 1, 7
MESSAGES = [b"first", b"second"]


def frame(kind, flags, stream, body=b""):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


def calls_on(connection, count):
    calls = {}
    with connection.makefile("rb") as file:
        file.read(24)
        while len(calls) < count:
            word, _, stream = struct.unpack(">IBI", file.read(9))
            body = file.read(word >> 8)
            if word & 0xFF == DATA:
                calls[stream] = body
    return calls


def echo(stream, body):
    return frame(DATA, 0, stream, body) + frame(HEADERS, 5, stream)


def send_both(transport):
    for payload in range(2):
        transport.start(0, payload, tag=payload)
    ended = []
    deadline = time.monotonic() + 30
    while len(ended) < 2 and time.monotonic() < deadline:
        ended += transport.wait(0.05)
    return sorted(ended)


def transport_to(port):
    transport = DirectGrpc("127.0.0.1", port, 30, [framed(message) for message in MESSAGES])
    transport.open(connections=1, in_flight=2)
    return transport


def answer_one_call_on_each_connection(listener, error_code):
    listener.settimeout(30)
    with listener.accept()[0] as old:
        calls = calls_on(old, 2)
        old.sendall(frame(GOAWAY, 0, 0, struct.pack(">II", 1, error_code)) + echo(1, calls[1]))
    if not error_code:
        with listener.accept()[0] as new:
            new.sendall(echo(1, calls_on(new, 1)[1]))
            new.recv(1)


def test_accepted_call_is_answered_and_the_other_is_sent_again():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(answer_one_call_on_each_connection, listener, 0)
        transport = transport_to(listener.getsockname()[1])
        try:
            assert send_both(transport) == list(enumerate(MESSAGES))
        finally:
            transport._connections[0].socket.close()


def test_goaway_with_an_error_code_is_a_lost_server():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(answer_one_call_on_each_connection, listener, 2)
        with pytest.raises(ConnectionError, match="HTTP/2 error 2"):
            send_both(transport_to(listener.getsockname()[1]))


def test_load_goes_on_when_grpc_retires_old_connections():
    peers = set()
    handled = []

    def infer(message, context):
        peers.add(context.peer())
        handled.append(message)
        return message

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    options = [("grpc.max_connection_age_ms", 100)]
    server = grpc.server(ThreadPoolExecutor(2), [service], options=options)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        transport = transport_to(port)
        rounds = 0
        deadline = time.monotonic() + 60
        while len(peers) < 4 and time.monotonic() < deadline:
            assert send_both(transport) == list(enumerate(MESSAGES))
            rounds += 1
    finally:
        server.stop(None)
    assert (len(peers) >= 4, len(handled)) == (True, 2 * rounds)
