"""Deploy and query small ONNX models, in the format of the native backend's table."""

import json
from concurrent.futures import ThreadPoolExecutor

import onnx
import urllib3

from tests.support.stock import stock_triton
from tritonproof.errors import LoadRefused
from tritonproof.serving.access import EXPLICIT


def read_cases(folder):
    text = (folder / "native-backend-cases.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def deploy_case(root, case):
    """A case has a `name`, a `graph` in ONNX's text form and a `config`, which may be None."""
    folder = root / case["name"]
    file = folder / "1" / case.get("file", "model.onnx")
    file.parent.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(case["graph"]), file)
    for name, text in {"config.pbtxt": case["config"], **case.get("files", {})}.items():
        if text is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def observe_all(root, expected):
    """Return what each deployed case does. `expected` pairs each with what it should do.

    Triton sleeps for a second in each load, so a few go at once. On a busy machine that can crash
    it, or outlast a sequence's idle time. So a case that differs is observed again, alone.
    """
    found = {}

    def observe(server, case, wanted):
        seen = _observe(server, case)
        found[case["name"]] = {key: seen.get(key) for key in wanted}

    with stock_triton(root, *EXPLICIT) as server, ThreadPoolExecutor(4) as threads:
        for pair in expected:
            threads.submit(observe, server, *pair)
    if others := [(case, wanted) for case, wanted in expected if found.get(case["name"]) != wanted]:
        with stock_triton(root, *EXPLICIT) as server:
            for pair in others:
                observe(server, *pair)
    return found


def answer(server, name, request):
    reply = _call(server, "POST", f"models/{name}/infer", request)
    if reply.status != 200:
        return "refused"
    return {out["name"]: [out["shape"], out["data"]] for out in reply.json()["outputs"]}


def _observe(server, case):
    name = case["name"]
    try:
        server.load(name)
    except LoadRefused:
        return {"loads": False}
    config = _call(server, "GET", f"models/{name}/config").json()
    metadata = _call(server, "GET", f"models/{name}").json()
    signature = {"max_batch_size": config["max_batch_size"]} | {
        side: {tensor["name"]: [tensor["datatype"], tensor["shape"]] for tensor in metadata[side]}
        for side in ("inputs", "outputs")
    }
    answers = [answer(server, name, request) for request in case["requests"]]
    # Each instance is a process of its own, so a long table has to free them as it goes.
    server.start_unloading(name)
    return {"loads": True, "signature": signature, "answers": answers}


def _call(server, method, path, body=None):
    url = f"http://127.0.0.1:{server.ports.http}/v2/{path}"
    return urllib3.request(method, url, json=body, timeout=120, retries=False)
