"""A stand-in for Docker's Engine API, for what a real engine with no registry or GPU cannot show.

It streams the events of a pull and records what it is asked to create, but it runs no container.
"""

import json
import re
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

CANNOT_CREATE = "the stand-in runs no container"


class StandInEngine(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path):
        super().__init__(path, _Handler)
        self.images = set()
        self.created = []
        self.pull_error = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _handle(self):
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.command, re.sub(r"^/v[\d.]+/", "/", url.path).split("/")[1:]:
            case "GET", ["version"]:
                self._reply(200, {"ApiVersion": "1.45", "Version": "stand-in"})
            case "GET", ["images", *name, "json"] if "/".join(name) in self.server.images:
                self._reply(200, {"Id": "sha256:1"})
            case "GET", ["images", *_]:
                self._reply(404, {"message": "No such image"})
            case "POST", ["images", "create"]:
                self._pull(f"{query['fromImage']}:{query['tag']}")
            case "GET", ["containers", "json"]:
                self._reply(200, [])
            case "POST", ["containers", "create"]:
                self.server.created.append(json.loads(body))
                self._reply(500, {"message": CANNOT_CREATE})
            case _:
                self._reply(404, {"message": "No such container"})

    do_GET = do_POST = do_DELETE = _handle

    def _pull(self, image):
        events = [
            {"status": s, "id": n} for s in ("Pulling fs layer", "Pull complete") for n in "ab"
        ]
        if self.server.pull_error:
            events[-1] = {"error": self.server.pull_error}
        else:
            self.server.images.add(image)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in (json.dumps(event).encode() + b"\n" for event in events):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


@contextmanager
def running_engine(path):
    with StandInEngine(str(path)) as engine:
        threading.Thread(target=engine.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
