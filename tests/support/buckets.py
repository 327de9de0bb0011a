"""A real MinIO on loopback, and a proxy in front of it that can break or hold any request."""

import http.client
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.stock import stock_triton, wait_until
from tritonproof.buckets.client import Bucket
from tritonproof.spec.locations import BucketUrl

KEY_ID = "id-of-the-tests"
SECRET = "secret-of-the-tests"
RESET = object()


def minio_program():
    return shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio/bin"))


@dataclass
class Minio:
    port: int
    # Triton takes several repositories, and our launcher always names a folder.
    empty_folder: Path

    @property
    def environment(self):
        address = f"http://127.0.0.1:{self.port}"
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": address,
            "AWS_EC2_METADATA_DISABLED": "true",
            # Should obstore ever look for credentials, it asks here and nowhere else.
            "AWS_METADATA_ENDPOINT": address,
        }

    def new_url(self):
        return BucketUrl(f"s3://models/{secrets.token_hex(4)}/prod")

    def triton(self, url, *flags):
        """Start a stock Triton that reads the bucket itself."""
        address = f"s3://http://127.0.0.1:{self.port}/{url.bucket}/{url.prefix}"
        return stock_triton(self.empty_folder, f"--model-repository={address}", *flags)

    def is_ready(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200


@contextmanager
def running_minio():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data/models").mkdir(parents=True)
        Path(folder, "empty").mkdir()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = Minio(listener.getsockname()[1], Path(folder, "empty"))
        settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": folder}
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        words = ["server", "--quiet", "--address", f"127.0.0.1:{server.port}", f"{folder}/data"]
        with subprocess.Popen(
            [minio_program(), *words], env=os.environ | settings, stdout=subprocess.DEVNULL
        ) as process:
            try:
                wait_until(server.is_ready)
                yield server
            finally:
                process.kill()


def copy_into(url, folder):
    """Copy a folder into a bucket, object for file, as `aws s3 sync` does."""
    bucket = Bucket(url)
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.upload(path, path.relative_to(folder).as_posix())


def model_objects(url):
    """Return the ETag of every object in a model's folder, by its key."""
    return {key: each.etag for key, each in Bucket(url).objects().items() if "/" in key}


@contextmanager
def proxy(minio, meddle):
    """Yield the address of a proxy to MinIO.

    `meddle(request, forward)` returns each reply. `forward()` gives MinIO's, and RESET resets the
    connection instead.
    """

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def forward():
                with closing(http.client.HTTPConnection("127.0.0.1", minio.port)) as link:
                    link.request(self.command, self.path, self.body, dict(self.headers))
                    reply = link.getresponse()
                    return reply.status, reply.getheaders(), reply.read()

            reply = meddle(self, forward)
            if reply is RESET:
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.connection.close()
                return
            status, headers, content = reply
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in headers:
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def refusal(status, code=None):
    content = f"<Error><Code>{code}</Code></Error>".encode() if code else b""
    return status, [("Content-Length", str(len(content)))], content


def is_delete(request):
    return request.command == "DELETE" or request.path.endswith("?delete")


def denied_delete(request):
    """Answer as S3 answers a role without s3:DeleteObject. For a bulk delete, that is with 200."""
    if request.command == "DELETE":
        return refusal(403, "AccessDenied")
    [key] = re.findall(rb"<Key>.*?</Key>", request.body)
    error = b"<Error>%b<Code>AccessDenied</Code><Message>Access Denied</Message></Error>" % key
    content = b"<DeleteResult>%b</DeleteResult>" % error
    return 200, [("Content-Length", str(len(content)))], content
