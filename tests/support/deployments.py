"""Repositories as someone else would make them, with no manifest."""

import json
import textwrap

import onnx

from tests.support.models import vocabulary
from tritonproof.model_repository import config as configs
from tritonproof.triton.graph_contract import data_type

TOKENS = ("input_ids", "attention_mask", "token_type_ids")
LOGITS = ("start_logits", "end_logits")

_SCRIPT = """
import json, os, pathlib, time
import numpy as np
import triton_python_backend_utils as triton

HERE = pathlib.Path(__file__).parent

class TritonPythonModel:
    def initialize(self, arguments):
        self.state = {}
        if (HERE / "model.onnx").exists():
            import onnxruntime
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self.session = onnxruntime.InferenceSession(str(HERE / "model.onnx"), options)

    def infer(self, feed):
        outputs = self.session.run(None, {name: a.astype(np.int64) for name, a in feed.items()})
        return dict(zip(("start_logits", "end_logits"), outputs))

    def answer(self, feed):
        return self.infer(feed)

    def answer_all(self, feeds):
        return [self.answer(feed) for feed in feeds]

    def execute(self, requests):
        feeds = [{t.name(): t.as_numpy().copy() for t in r.inputs()} for r in requests]
        return [
            triton.InferenceResponse([triton.Tensor(n, a.copy()) for n, a in outputs.items()])
            for outputs in self.answer_all(feeds)
        ]
"""

TOKENISE = """
def tokenise(self, question, context):
    words = json.loads((HERE / "words.json").read_text())
    first = [2, *(words.get(w, 1) for w in question.split()), 3]
    return first, [*(words.get(w, 1) for w in context.split()), 3]

def answer(self, feed):
    pairs = zip(feed["question"].ravel(), feed["context"].ravel())
    rows = [self.tokenise(q.decode(), c.decode()) for q, c in pairs]
    width = max(len(a) + len(b) for a, b in rows) + 3
    padded = lambda make: np.array([(make(a, b) + [0] * width)[:width] for a, b in rows])
    return {
        "input_ids": padded(lambda a, b: a + b),
        "attention_mask": padded(lambda a, b: [1] * len(a + b)),
        "token_type_ids": padded(lambda a, b: [0] * len(a) + [1] * len(b)),
    }
"""


def entries(names, kind, dims=(-1,)):
    return [{"name": name, "data_type": f"TYPE_{kind}", "dims": list(dims)} for name in names]


def write_config(folder, config):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    present = {key: value for key, value in config.items() if value is not None}
    (folder / "config.pbtxt").write_text(configs.render(present))


def onnx_model(root, graph, name="qa", **changes):
    batched = changes.get("max_batch_size", 8) > 0

    def described(values):
        return [
            entries(
                [value.name],
                data_type(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)),
                [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim][batched:],
            )[0]
            for value in values
        ]

    config = {
        "platform": "onnxruntime_onnx",
        "max_batch_size": 8,
        "input": described(graph.graph.input),
        "output": described(graph.graph.output),
        "dynamic_batching": {} if batched else None,
        "instance_group": [{"count": 1}],
        "parameters": {"intra_op_thread_count": {"string_value": "1"}},
    }
    write_config(root / name, config | changes)
    onnx.save(graph, root / name / "1/model.onnx")


def python_model(root, graph, *methods, name="qa", **changes):
    """`methods` replace those of a plain script that runs the graph."""
    config = {
        "backend": "python",
        "max_batch_size": 8,
        "input": entries(TOKENS, "INT64"),
        "output": entries(LOGITS, "FP32"),
        "dynamic_batching": {},
    }
    write_config(root / name, config | changes)
    extra = "".join(textwrap.indent(textwrap.dedent(text), "    ") + "\n" for text in methods)
    (root / name / "1/model.py").write_text(f"{_SCRIPT}\n{extra}")
    (root / name / "1/words.json").write_text(json.dumps(vocabulary()))
    if graph is not None:
        onnx.save(graph, root / name / "1/model.onnx")


def step(model, inputs, outputs, version=-1, **crossed):
    return {
        "model_name": model,
        "model_version": version,
        "input_map": {name: crossed.get(name, name) for name in inputs},
        "output_map": {name: crossed.get(name, name) for name in outputs},
    }


def ensemble(root, steps, inputs=None):
    config = {
        "platform": "ensemble",
        "max_batch_size": 8,
        "input": inputs or entries(TOKENS, "INT64"),
        "output": entries(LOGITS, "FP32"),
        "ensemble_scheduling": {"step": steps},
    }
    write_config(root / "qa", config)


def wrapped(root, graph, **crossed):
    onnx_model(root, graph, "inner")
    ensemble(root, [step("inner", TOKENS, LOGITS, **crossed)])


def text_ensemble(root, graph, *methods):
    texts = entries(("question", "context"), "STRING", [1])
    outputs = entries(TOKENS, "INT64")
    python_model(root, None, TOKENISE, *methods, name="tokenise", input=texts, output=outputs)
    onnx_model(root, graph, "inner")
    steps = [step("tokenise", ("question", "context"), TOKENS), step("inner", TOKENS, LOGITS)]
    ensemble(root, steps, texts)


def identity_model(root, *methods, name="identity", **changes):
    echo = 'def answer(self, feed):\n    return {"y": feed["x"]}'
    config = {"input": entries("x", "FP32"), "output": entries("y", "FP32")} | changes
    python_model(root, None, echo, *methods, name=name, **config)
