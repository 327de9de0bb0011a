"""A client of a test's own server, which runs as `nobody` and prints which calls were allowed.

    python stranger.py SERVER_PID GRPC_PORT HTTP_PORT LOADED_MODEL

It uses the headers and the Unix socket on the server's command line, since any user can read that.
"""

import base64
import encodings.idna  # noqa: F401 (`nobody` may be unable to read Python's own files)
import json
import os
import pwd
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

CONFIG = json.dumps(
    {
        "backend": "python",
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [1]}],
        "instance_group": [{"kind": "KIND_CPU"}],
    }
)
SCRIPT = b"class TritonPythonModel:\n    def execute(self, requests):\n        pass\n"
READING = ["grpc metadata", "http metadata"]


def allowed_on(server, model):
    """Run this client against a server that the test started with no container."""
    flag = f"--id={server.log.folder.name}"
    [pid] = [p.pid for p in psutil.process_iter(["cmdline"]) if flag in (p.info["cmdline"] or ())]
    words = [sys.executable, __file__, pid, server.ports.grpc, server.ports.http, model]
    return json.loads(subprocess.check_output(list(map(str, words))))


def over_grpc(address, headers, model):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(address))
    upload = {"config": {"string_param": CONFIG}, "file:1/model.py": {"bytes_param": SCRIPT}}
    calls = {
        "metadata": (stub.ModelMetadata, messages.ModelMetadataRequest(name=model)),
        "load": (stub.RepositoryModelLoad, messages.RepositoryModelLoadRequest(model_name=model)),
        "upload": (
            stub.RepositoryModelLoad,
            messages.RepositoryModelLoadRequest(model_name="uploaded", parameters=upload),
        ),
        "unload": (
            stub.RepositoryModelUnload,
            messages.RepositoryModelUnloadRequest(model_name="uploaded"),
        ),
        "trace": (stub.TraceSetting, messages.TraceSettingRequest()),
        "logging": (stub.LogSettings, messages.LogSettingsRequest()),
        "memory": (
            stub.SystemSharedMemoryUnregister,
            messages.SystemSharedMemoryUnregisterRequest(),
        ),
    }
    known = [(f"triton-grpc-protocol-{name}", value) for name, value in headers]
    for name, (method, request) in calls.items():
        for metadata in ([], known):
            try:
                method(request, 60, metadata)
            except grpc.RpcError:
                continue
            yield f"grpc {name}"
            break


def over_http(address, headers, model):
    upload = {"config": CONFIG, "file:1/model.py": base64.b64encode(SCRIPT).decode()}
    calls = {
        "metadata": (f"GET /v2/models/{model}", ""),
        "load": (f"POST /v2/repository/models/{model}/load", ""),
        "upload": ("POST /v2/repository/models/uploaded/load", json.dumps({"parameters": upload})),
        "unload": (f"POST /v2/repository/models/{model}/unload", ""),
        "trace": ("GET /v2/trace/setting", ""),
        "logging": ("GET /v2/logging", ""),
        "memory": ("POST /v2/systemsharedmemory/unregister", ""),
    }
    for name, (start, body) in calls.items():
        lines = [f"{start} HTTP/1.1", f"Content-Length: {len(body)}", *map(": ".join, headers)]
        family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        with socket.socket(family) as connection, suppress(PermissionError):
            connection.settimeout(60)
            connection.connect(address)
            connection.sendall("\r\n".join([*lines, "", body]).encode())
            if connection.recv(64).startswith(b"HTTP/1.1 200"):
                yield f"http {name}"


def main(pid, grpc_port, http_port, model):
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)
    command = Path(f"/proc/{pid}/cmdline").read_text()

    def headers(flag):
        return re.findall(rf"{flag}=[^:]+:([^=]+)=([^\0]+)", command)

    sockets = dict(re.findall(r"--(grpc|http)-address=unix:([^\0]+)", command))
    grpc_address = f"unix:{sockets['grpc']}:1" if "grpc" in sockets else f"127.0.0.1:{grpc_port}"
    http_address = sockets.get("http") or ("127.0.0.1", int(http_port))
    allowed = [
        *over_grpc(grpc_address, headers("--grpc-restricted-protocol"), model),
        *over_http(http_address, headers("--http-restricted-api"), model),
    ]
    print(json.dumps(allowed))


if __name__ == "__main__":
    main(*sys.argv[1:])
