"""A stand-in for Docker's Engine API on a socket of the test's own.

Only the engine is a stand-in. A "container" is the real Triton, run with the mount and the ports
that the request asked for.
"""

import json
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tritonproof.serving import embedded
from tritonproof.serving.launch import Launch, Ports
from tritonproof.serving.process import ServerProcess
from tritonproof.spec import ServerSpec


class Engine(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path):
        super().__init__(path, _Handler)
        self.images, self.containers, self.processes, self.created = set(), {}, {}, []
        self.pull_error = None

    def start_container(self, name):
        settings = self.containers[name]
        host = settings["HostConfig"]
        program, repository_flag, *flags = settings["Cmd"]
        [mount] = host["Mounts"]
        assert (program, repository_flag) == (
            "tritonserver",
            f"--model-repository={mount['Target']}",
        )
        ports = Ports(*(int(host["PortBindings"][f"{p}/tcp"][0]["HostPort"]) for p in (8001, 8000)))
        command = embedded.launcher(ServerSpec()).command
        self.processes[name] = ServerProcess(
            lambda folder: command(Launch(Path(mount["Source"]), ports, folder, flags)), None
        )

    def remove_container(self, name):
        del self.containers[name]
        if process := self.processes.pop(name, None):
            process.stop()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _reply(self, status, body=None):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if data:
            self.wfile.write(data)

    def _stream(self, chunks):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with suppress(BrokenPipeError):
            for chunk in chunks:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")

    def _handle(self):
        engine, url = self.server, urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.command, re.sub(r"^/v[\d.]+/", "/", url.path).split("/")[1:]:
            case "GET", ["version"]:
                self._reply(200, {"ApiVersion": "1.45", "Version": "stand-in"})
            case "GET", ["images", *name, "json"]:
                known = "/".join(name) in engine.images
                self._reply(
                    *((200, {"Id": "sha256:1"}) if known else (404, {"message": "No such image"}))
                )
            case "POST", ["images", "create"]:
                self._stream(self._pull(f"{query['fromImage']}:{query['tag']}"))
            case "GET", ["containers", "json"]:
                self._reply(
                    200, [{"Id": n, "Labels": c["Labels"]} for n, c in engine.containers.items()]
                )
            case "POST", ["containers", "create"]:
                engine.created.append(engine.containers.setdefault(query["name"], json.loads(body)))
                self._reply(201, {"Id": query["name"]})
            case _, ["containers", name, *action] if name in engine.containers:
                self._on_container(name, "".join(action))
            case _:
                self._reply(404, {"message": "No such container"})

    do_GET = do_POST = do_DELETE = _handle

    def _on_container(self, name, action):
        if action == "json":
            self._reply(200, {"Id": name, "Config": {"Tty": False}})
        elif action == "logs":
            self._stream(self._follow(self.server.processes[name]))
        elif action == "wait":
            self._reply(200, {"StatusCode": 1})
        else:
            (self.server.start_container if action == "start" else self.server.remove_container)(
                name
            )
            self._reply(204)

    def _pull(self, image):
        events = [
            {"status": s, "id": n} for s in ("Pulling fs layer", "Pull complete") for n in "ab"
        ]
        if self.server.pull_error:
            events[-1] = {"error": self.server.pull_error}
        else:
            self.server.images.add(image)
        return (json.dumps(event).encode() + b"\n" for event in events)

    def _follow(self, process):
        with process.log.path.open("rb") as log:
            while (text := log.read()) or process.exit_status() is None:
                if text:
                    yield struct.pack(">BxxxI", 2, len(text)) + text
                time.sleep(0.02)


@contextmanager
def running_engine(path):
    with Engine(str(path)) as engine:
        threading.Thread(target=engine.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
            for name in list(engine.containers):
                engine.remove_container(name)
