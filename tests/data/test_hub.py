"""Data sets, through the real `datasets` library and a stand-in for the hub on loopback.

The stand-in answers the routes that HfApi, hf_hub_download and HfFileSystem call, as read in
huggingface_hub's hf_api.py, file_download.py and hf_file_system.py.
"""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tritonproof.data.hub import MIN_TEXT_ROWS
from tritonproof.data.sources import read_records
from tritonproof.spec import DataSpec
from tritonproof.tasks.labels import Labels

COMMIT = "a" * 40
READER = """
import json, sys
import datasets
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples

# This would ask a second host for the set's sizes.
datasets.config.USE_PARQUET_EXPORT = False

class Task:
    columns = ("text", "label")

    def read_examples(self, records):
        return [[str(record.fields), record.class_names] for record in records]

print(json.dumps(load_examples(Task(), Spec(data="org/set", limit=2))))
"""


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        files = self.server.files
        url = urlsplit(self.path)
        path = unquote(url.path)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
            for name, content in files.items()
        ]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in folders]
        if found := re.search("/resolve/[^/]+/(.+)", path):
            return self.send_file(found[1])
        if found := re.search("/tree/[^/]+/?(.*)", path):
            deep = "recursive=true" in url.query.lower()
            inside = f"{found[1]}/".lstrip("/")
            reply = [
                entry
                for entry in entries
                if entry["path"].startswith(inside)
                and (deep or "/" not in entry["path"].removeprefix(inside))
            ]
        elif "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            reply = [entry for entry in entries if entry["path"] in asked["paths"]]
        else:
            reply = {"id": "org/set", "sha": COMMIT}
        return self.send(200, json.dumps(reply).encode(), {})

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, name):
        headers = {"X-Repo-Commit": COMMIT}
        if name not in self.server.files:
            return self.send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        content = self.server.files[name]
        headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        if self.command == "GET":
            self.server.downloaded.add(name)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, content[int(span[1]) : int(span[2]) + 1], headers)
        return self.send(200, content, headers)

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


def read_two_from_hub(files, tmp_path):
    """Return the first two examples, and the names of the files that were downloaded for them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files
        server.downloaded = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "USE_TORCH": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", READER]
        result = subprocess.run(command, env=environment, capture_output=True, timeout=120)
        server.shutdown()
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout), server.downloaded


def parquet(rows):
    from datasets import ClassLabel, Dataset, Features, List, Value

    classes = ClassLabel(names=["positive", "negative"])
    features = Features(text=Value("string"), label=classes, tags=List(classes))
    columns = {"text": ["good"] * rows, "label": [0] * rows, "tags": [[1]] * rows}
    file = io.BytesIO()
    Dataset.from_dict(columns, features).to_parquet(file)
    return file.getvalue()


def test_limit_downloads_only_the_start_of_one_split(tmp_path):
    schema = [{"name": "text", "dtype": "string"}]
    classes = {"class_label": {"names": ["positive", "negative"]}}
    schema += [{"name": "label", "dtype": classes}, {"name": "tags", "list": classes}]
    files = {
        "README.md": f"---\n{json.dumps({'dataset_info': {'features': schema}})}\n---\n".encode()
    }
    shard = parquet(MIN_TEXT_ROWS + 1)
    for split in ("train", "validation", "test"):
        files |= {f"data/{split}-0000{n}-of-00002.parquet": shard for n in range(2)}
    examples, downloaded = read_two_from_hub(files, tmp_path)
    assert downloaded == {"README.md", "data/validation-00000-of-00002.parquet"}
    assert [names["label"] for _, names in examples] == [["positive", "negative"]] * 2


def test_streamed_images_come_with_their_bytes(tmp_path):
    files = {f"{s}/{n}.png": f"pixels {n}".encode() for s in ("train", "validation") for n in "abc"}
    examples, downloaded = read_two_from_hub(files, tmp_path)
    assert downloaded == {"validation/a.png", "validation/b.png"}
    assert "pixels b" in examples[1][0]


@pytest.mark.parametrize("column", ["label", "class"])
def test_parquet_file_keeps_its_own_order_of_classes(tmp_path, column):
    (tmp_path / "d.parquet").write_bytes(parquet(1))
    [record] = read_records("./d.parquet", DataSpec(columns={column: "label"}), (column,))
    assert Labels(["NEGATIVE", "POSITIVE"]).number(record.value(column), record, column) == 1
    assert record.class_names["tags"] == ["positive", "negative"]
