"""A minimal HTTP/2 client, which sends prepared unary gRPC calls to a Triton on this machine.

grpcio spends longer on a call than Triton does on a small model, so it would be what is measured.
This sends bytes that were made once, and parses no header unless a call fails.
"""

import socket
import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

# The types of frame, and then their flags.
_DATA = 0
_HEADERS = 1
_RESET = 3
_SETTINGS = 4
_PING = 6
_GOAWAY = 7
_WINDOW = 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SETTING = 4
_NO_ERROR = 0
_DEFAULT_WINDOW = 65_535
_MAX_WINDOW = 2**31 - 1
_MAX_FRAME = 16_384
_HEADER = struct.Struct(">IBI")
_METHOD = "/inference.GRPCInferenceService/ModelInfer"


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(len(body) << 8 | kind, flags, stream) + body


def _hpack_text(text: str) -> bytes:
    """Encode a header's name or value, which must be shorter than 127 bytes."""
    return bytes([len(text)]) + text.encode()


def framed(message: bytes) -> bytes:
    """Return a serialised request with the prefix that gRPC puts before each message."""
    return struct.pack(">BI", 0, len(message)) + message


@dataclass(slots=True)
class _Call:
    tag: object
    message: bytes
    unsent: bytes | memoryview
    window: int
    received: list[bytes] = field(default_factory=list)


class Connection:
    """One HTTP/2 connection, which carries any number of ModelInfer calls at once."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self.socket = socket.create_connection((host, port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fields = {":method": "POST", ":scheme": "http", ":path": _METHOD, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        # The first call puts the fixed fields in the server's table, and later ones point at them.
        literal = (b"\x40" + _hpack_text(k) + _hpack_text(v) for k, v in fields.items())
        self._first_headers = b"".join(literal)
        self._later_headers = bytes(0x80 | 61 + n for n in range(len(fields), 0, -1))
        # Set once the server has asked that no more calls be started here.
        self.draining = False
        # The message and tag of each call that the server then said it will never process.
        self.unprocessed: list[tuple[bytes, object]] = []
        self._calls: dict[int, _Call] = {}
        self._blocked: deque[int] = deque()
        self._next_stream = 1
        self._window = self._stream_window = _DEFAULT_WINDOW
        self._unacknowledged = 0
        self._incoming = b""
        self._outgoing = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SETTING, _MAX_WINDOW)),
            _frame(_WINDOW, 0, 0, struct.pack(">I", _MAX_WINDOW - _DEFAULT_WINDOW)),
        ]

    @property
    def is_drained(self) -> bool:
        """Say whether the server has retired this connection, and no call is left on it."""
        return self.draining and not self._calls

    def start(self, message: bytes, tag: object) -> None:
        """Queue a call for `flush` to send. `receive` later returns its outcome with `tag`."""
        stream = self._next_stream
        self._next_stream += 2
        block = self._first_headers if stream == 1 else self._later_headers
        self._outgoing.append(_frame(_HEADERS, _END_HEADERS, stream, block))
        self._calls[stream] = _Call(tag, message, memoryview(message), self._stream_window)
        self._blocked.append(stream)

    def flush(self) -> None:
        """Send as much as the server's flow control allows."""
        for _ in range(len(self._blocked)):
            stream = self._blocked.popleft()
            call = self._calls.get(stream)
            while (
                call and (size := min(len(call.unsent), call.window, self._window, _MAX_FRAME)) > 0
            ):
                part = call.unsent[:size]
                call.unsent = call.unsent[size:]
                call.window -= size
                self._window -= size
                flags = 0 if call.unsent else _END_STREAM
                self._outgoing.append(_frame(_DATA, flags, stream, bytes(part)))
            if call and call.unsent:
                self._blocked.append(stream)
        if self._outgoing:
            # If the server has closed its end, `receive` learns whether it did so gracefully.
            with suppress(BrokenPipeError, ConnectionResetError):
                self.socket.sendall(b"".join(self._outgoing))
            self._outgoing.clear()

    def receive(self) -> list[tuple[object, bytes | str]]:
        """Read from the socket, and return a pair for each call that has ended.

        A pair holds the call's tag, and either its response or the text of its error.
        """
        chunk = self.socket.recv(1 << 18)
        if not chunk:
            raise ConnectionError("the server closed the connection")
        data = self._incoming + chunk
        at = 0
        ended = []
        while len(data) - at >= _HEADER.size:
            word, flags, stream = _HEADER.unpack_from(data, at)
            kind = word & 0xFF
            end = at + _HEADER.size + (word >> 8)
            if end > len(data):
                break
            body = data[at + _HEADER.size : end]
            at = end
            if kind == _DATA:
                self._on_data(stream, body)
            elif kind not in (_HEADERS, _RESET):
                self._on_control(kind, flags, stream, body)
            elif (kind == _RESET or flags & _END_STREAM) and stream in self._calls:
                call = self._calls.pop(stream)
                ended.append((call.tag, b"".join(call.received)[5:] or _error_in(body)))
        self._incoming = data[at:]
        return ended

    def _on_data(self, stream: int, body: bytes) -> None:
        if stream in self._calls:
            self._calls[stream].received.append(body)
        self._unacknowledged += len(body)
        if self._unacknowledged > _MAX_WINDOW // 2:
            self._outgoing.append(_frame(_WINDOW, 0, 0, struct.pack(">I", self._unacknowledged)))
            self._unacknowledged = 0

    def _on_control(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        if kind == _WINDOW and stream == 0:
            self._window += int.from_bytes(body)
        elif kind == _WINDOW and stream in self._calls:
            self._calls[stream].window += int.from_bytes(body)
        elif kind == _PING and not flags & _ACK:
            self._outgoing.append(_frame(_PING, _ACK, 0, body))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            window = settings.get(_INITIAL_WINDOW_SETTING, self._stream_window)
            for call in self._calls.values():
                call.window += window - self._stream_window
            self._stream_window = window
            self._outgoing.append(_frame(_SETTINGS, _ACK, 0))
        elif kind == _GOAWAY:
            self._on_goaway(*struct.unpack_from(">II", body))

    def _on_goaway(self, last_stream: int, error_code: int) -> None:
        if error_code != _NO_ERROR:
            raise ConnectionError(f"the server ended the connection with HTTP/2 error {error_code}")
        self.draining = True
        for stream in [stream for stream in self._calls if stream > last_stream]:
            call = self._calls.pop(stream)
            self.unprocessed.append((call.message, call.tag))


def _error_in(trailers: bytes) -> str:
    """Triton writes grpc-message last, as plain text."""
    _, found, rest = trailers.partition(b"grpc-message")
    if not found or not rest or rest[0] & 0x80:
        return "an error with no readable message"
    start = 1 if rest[0] < 127 else 2 + next(i for i, byte in enumerate(rest[1:]) if byte < 128)
    return unquote(rest[start:].decode(errors="replace"))
