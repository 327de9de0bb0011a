"""The two ways in which a load worker sends requests to the server."""

import queue
import selectors
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tritonproof.benchmark.http2 import Connection

if TYPE_CHECKING:
    from tritonproof.triton.client import Request
    from tritonproof.triton.endpoint import Endpoint

# A call's tag, and its response or the text of an error.
Ended = tuple[Any, Any]


class Transport(Protocol):
    """Starts prepared requests without waiting, and later says which of them have ended."""

    def open(self, connections: int, in_flight: int) -> None:
        """Connect to the server. This is called in the worker's own process."""

    def start(self, connection: int, payload: int, tag: object) -> None:
        """Send the payload of that number on the connection of that number."""

    def wait(self, seconds: float) -> list[Ended]:
        """Wait up to `seconds` for calls to end. Raise OSError once the server is lost."""


@dataclass
class DirectGrpc:
    """Sends prepared bytes over plain gRPC on loopback, and returns serialised responses."""

    host: str
    port: int
    timeout: float
    messages: list[bytes]

    def open(self, connections: int, in_flight: int) -> None:
        # epoll rounds a wait up to a whole millisecond, which would delay an open loop's requests.
        self._selector = (
            selectors.SelectSelector() if connections < 64 else selectors.DefaultSelector()
        )
        self._unflushed: set[Connection] = set()
        self._connections = [self._connect(number) for number in range(connections)]

    def start(self, connection: int, payload: int, tag: object) -> None:
        self._start(connection, self.messages[payload], tag)

    def wait(self, seconds: float) -> list[Ended]:
        while self._unflushed:
            self._unflushed.pop().flush()
        ended = []
        for key, _ in self._selector.select(seconds):
            number, connection = key.data
            ended += connection.receive()
            while connection.unprocessed:
                self._start(number, *connection.unprocessed.pop(0))
            if connection.is_drained:
                self._selector.unregister(connection.socket)
                connection.socket.close()
            else:
                self._unflushed.add(connection)
        return ended

    def _connect(self, number: int) -> Connection:
        connection = Connection(self.host, self.port, self.timeout)
        self._selector.register(connection.socket, selectors.EVENT_READ, (number, connection))
        return connection

    def _start(self, number: int, message: bytes, tag: object) -> None:
        # A server retires a connection that is too old or has carried too many calls.
        if self._connections[number].draining:
            self._connections[number] = self._connect(number)
        self._connections[number].start(message, tag)
        self._unflushed.add(self._connections[number])


@dataclass
class ThroughClient:
    """Sends requests through the ordinary clients, in threads, and returns decoded responses.

    This serves HTTP, TLS and other hosts, where a proxy may be in the way, and any request that is
    more than one call: a sequence or a stream.
    """

    endpoint: "Endpoint"
    timeout: float
    requests: "list[Request]"

    def open(self, connections: int, in_flight: int) -> None:
        from tritonproof.triton import connect

        self._clients = [connect(self.endpoint, self.timeout) for _ in range(connections)]
        self._threads = ThreadPoolExecutor(in_flight)
        self._ended: queue.SimpleQueue[Ended] = queue.SimpleQueue()

    def start(self, connection: int, payload: int, tag: object) -> None:
        self._threads.submit(self._call, connection, payload, tag)

    def wait(self, seconds: float) -> list[Ended]:
        try:
            ended = [self._ended.get(timeout=seconds)]
        except queue.Empty:
            return []
        ended += [self._ended.get() for _ in range(self._ended.qsize())]
        for _, outcome in ended:
            if isinstance(outcome, Exception):
                raise ConnectionError(str(outcome))
        return ended

    def _call(self, connection: int, payload: int, tag: object) -> None:
        from tritonproof.errors import RequestFailed

        try:
            self._ended.put((tag, self.requests[payload].send(self._clients[connection])))
        except RequestFailed as error:
            self._ended.put((tag, str(error)))
        except Exception as error:
            self._ended.put((tag, error))
