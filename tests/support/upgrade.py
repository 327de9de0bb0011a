"""Two servers, as on the day of an upgrade, and what is needed to watch their traffic."""

import json
import select
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tritonproof
from tests.support import deployments as deploy
from tests.support.ensembles.trials import SharedTriton, shared_triton


@dataclass(frozen=True)
class ServerPair:
    old: SharedTriton
    new: SharedTriton

    def plant(self, name, old, new=None):
        """Write a model into each side's repository, by functions of that folder, and load it."""
        for side, write in ((self.old, old), (self.new, new or old)):
            write(side.root)
            side.server.load(name)

    def compare(self, name, **options):
        urls = {"url": self.new.server.url, "reference": self.old.server.url}
        return tritonproof.validate(name, **urls | options)


@contextmanager
def server_pair(workshop, folder):
    with shared_triton(workshop, folder / "old") as old:  # noqa: SIM117
        with shared_triton(workshop, folder / "new") as new:
            yield ServerPair(old, new)


def script(name, expression, *methods, **changes):
    """Return what writes a model that gives a NumPy expression of `x`."""
    answer = f"def answer(self, feed):\n    x = feed['x']\n    return {{'y': {expression}}}"
    return lambda root: deploy.identity_model(root, answer, *methods, name=name, **changes)


def token_requests(path, count=24):
    """Write token ids of several lengths in perf_analyzer's format."""
    random = np.random.default_rng(0)

    def request(length):
        values = (random.integers(4, 90, length), np.ones(length, int), np.zeros(length, int))
        tensors = ({"content": each.tolist(), "shape": [length]} for each in values)
        return dict(zip(deploy.TOKENS, tensors, strict=True))

    Path(path).write_text(json.dumps({"data": [request(8 + 4 * (n % 3)) for n in range(count)]}))
    return path


def vectors(path, count=24):
    np.savez(path, x=np.random.default_rng(0).normal(size=(count, 6)).astype(np.float32))
    return path


@contextmanager
def relay_to(port):
    """Yield a port that leads to another, and the bytes that clients have sent through it."""
    sent = bytearray()

    def relay(outer):
        with suppress(OSError), outer, socket.create_connection(("127.0.0.1", port)) as inner:
            for each in (outer, inner):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([outer, inner], [], [])[0][0]).recv(1 << 20):
                sent.extend(data if source is outer else b"")
                (inner if source is outer else outer).sendall(data)

    def accept(listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield listener.getsockname()[1], sent
