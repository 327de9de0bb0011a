"""A pass ignores nothing: each input, parameter, output and field is compared, or named."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.upgrade import script, server_pair, vectors

SCALE = {"name": "scale", "data_type": "TYPE_FP32", "dims": [1], "optional": True}
SCALED = {"input": [*deploy.entries("x", "FP32"), SCALE]}
MERGING = {"dynamic_batching": {"max_queue_delay_microseconds": 2000}}


@pytest.fixture(scope="module")
def pair(workshop, tmp_path_factory):
    with server_pair(workshop, tmp_path_factory.mktemp("account")) as servers:
        yield servers


def unaccounted(report):
    assert report.verdict == "inconclusive", str(report)
    assert report.exit_code == 4
    names = report.coverage["unaccounted"]
    assert report.summary.endswith(" ".join(f"--ignore {name}" for name in names))
    return names


@pytest.mark.usefixtures("in_process")
def test_output_with_nothing_to_compare_must_be_ignored_by_name(root, cli):
    answer = "def answer(self, feed):\n    return {'y': feed['x'], 'took': np.ones((1, 1), 'f')}"
    deploy.identity_model(root, answer, output=deploy.entries(["y", "took"], "FP32"))
    Path("own.py").write_text("def build():\n    return lambda x: {'y': x}")
    keys = {"reference": "own.py:build", "data": vectors("x.npz")}
    assert unaccounted(tritonproof.validate("identity", repository=root, **keys)) == ["took"]

    flags = [f"--{key}={value}" for key, value in keys.items()]
    finished = cli("validate", "identity", f"--repository={root}", *flags, "--ignore", "took")
    assert (finished.code, "Ignored: took" in finished.out) == (0, True)
    with pytest.raises(tritonproof.InputError, match="names every output"):
        tritonproof.validate("identity", repository=root, ignore=["y", "took"], **keys)


@pytest.mark.usefixtures("in_process")
def test_probes_that_the_reference_mostly_refuses_prove_too_little(root):
    deploy.identity_model(root)

    def only_three_rows(x):
        if len(x) > 1 and not np.array_equal(x[0], first):
            raise ValueError("not these")
        return x

    first = np.load(vectors("x.npz"))["x"][0]
    keys = {"repository": root, "reference": only_three_rows, "data": "x.npz", "limit": 4}
    assert unaccounted(tritonproof.validate("identity", **keys)) == ["dropped-probes"]


@pytest.mark.parametrize(
    ("name", "answer_all", "verdict"),
    [
        ("own", "[{'y': f['x'] * f.get('scale', 1)} for f in feeds]", "pass"),
        ("divided", "[{'y': f['x'] / f.get('scale', 1)} for f in feeds]", "fail"),
        ("firsts", "[{'y': f['x'] * feeds[0].get('scale', 1)} for f in feeds]", "fail"),
    ],
)
def test_optional_input_that_the_data_lacks_is_sent_alone_and_merged(
    pair, name, answer_all, verdict
):
    old = script(name, "x * feed.get('scale', 1)", **SCALED)
    new = script(
        name, "x", f"def answer_all(self, feeds):\n    return {answer_all}", **SCALED, **MERGING
    )
    pair.plant(name, old, new)
    report = pair.compare(name, data=vectors("x.npz"))
    assert report.verdict == verdict, str(report)
    assert {check["name"] for check in report.checks if check["status"] == "fail"} <= {"options"}


def test_optional_input_that_a_function_does_not_know_is_named(pair):
    pair.plant("scaled", script("scaled", "x * feed.get('scale', 1)", **SCALED))
    keys = {"data": vectors("x.npz")}
    for unaware in (lambda x: x, lambda x, **_: x):
        assert unaccounted(pair.compare("scaled", reference=unaware, **keys)) == ["scale"]
    assert pair.compare("scaled", reference=lambda x: x, ignore=["scale"], **keys).verdict == "pass"
    assert pair.compare("scaled", reference=lambda x, scale=1: x * scale, **keys).verdict == "pass"


READS_PARAMETER = """
def execute(self, requests):
    factors = [json.loads(each.parameters() or "{}").get("factor", 1) for each in requests]
    arrays = [each.inputs()[0].as_numpy() * factor for each, factor in zip(requests, factors)]
    return [triton.InferenceResponse([triton.Tensor("y", each)]) for each in arrays]
"""


def test_recorded_parameters_go_to_both_sides_and_into_the_case(pair):
    def body(number):
        tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [number, 1.5]}
        return json.dumps({"inputs": [tensor], "parameters": {"factor": 2 + number % 2}})

    Path("requests.jsonl").write_text("\n".join(map(body, range(8))))
    keys = {"data": "requests.jsonl"}
    pair.plant("keeps", script("keeps", "x", READS_PARAMETER))
    assert pair.compare("keeps", **keys).verdict == "pass"
    assert pair.compare("keeps", reference=lambda x, factor=1: x * factor, **keys).verdict == "pass"
    assert unaccounted(pair.compare("keeps", reference=lambda x: x, **keys)) == ["factor"]

    pair.plant("drops", script("drops", "x", READS_PARAMETER), script("drops", "x"))
    assert pair.compare("drops", report_dir="out", **keys).verdict == "fail"
    assert tritonproof.replay("out/case-1.npz", url=pair.new.server.url).verdict == "fail"
    assert tritonproof.replay("out/case-1.npz", url=pair.old.server.url).verdict == "pass"


def test_two_servers_label_files_are_compared(pair):
    def labelled(name, content):
        output = {
            "name": "y",
            "data_type": "TYPE_FP32",
            "dims": [3],
            "label_filename": "labels.txt",
        }

        def write(root):
            script(name, "x[:, :3]", input=deploy.entries("x", "FP32", [6]), output=[output])(root)
            (root / name / "labels.txt").write_text(content)

        return write

    pair.plant(
        "alike", labelled("alike", "cat\ndog\nfox\n"), labelled("alike", "cat\r\ndog\r\nfox")
    )
    pair.plant(
        "unlike", labelled("unlike", "cat\ndog\nfox\n"), labelled("unlike", "dog\ncat\nfox\n")
    )
    keys = {"data": vectors("x.npz")}
    assert pair.compare("alike", **keys).verdict == "pass"
    assert "class 0, 'cat', is served as 'dog'" in pair.compare("unlike", **keys).summary
    assert unaccounted(pair.compare("alike", reference=lambda x: x[:, :3], **keys)) == ["labels"]


@pytest.mark.parametrize(
    ("name", "order", "verdict"), [("kept", 1, "pass"), ("crossed", -1, "fail")]
)
def test_short_rows_that_move_a_little_with_their_batch_may_not_be_crossed(
    pair, name, order, verdict
):
    def rounding(order):
        return f"""
def answer_all(self, feeds):
    step = max(np.abs(each["x"]).max() for each in feeds) / 127
    answers = [{{"y": np.round(each["x"][:, :3] / step) * step}} for each in feeds]
    return answers[::{order}] if len({{len(each["x"]) for each in feeds}}) == 1 else answers
"""

    keys = {"input": deploy.entries("x", "FP32", [6]), **MERGING}
    pair.plant(
        name, script(name, "x", rounding(1), **keys), script(name, "x", rounding(order), **keys)
    )
    report = pair.compare(name, data=vectors("x.npz"), concurrency=8)
    assert report.verdict == verdict, str(report)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.91, "fail")])
def test_half_precision_score_does_not_hide_beside_coordinates(root, factor, verdict):
    row = "np.hstack([300 + 20 * x, {} / (1 + np.exp(-x[:, :1]))]).astype(np.float16)"
    keys = {"input": deploy.entries("x", "FP32", [6]), "output": deploy.entries("y", "FP16")}
    script("boxes", row.format(factor), **keys)(root)
    reference = eval(f"lambda x: {row.format(1)}")
    report = tritonproof.validate(
        "boxes", repository=root, reference=reference, data=vectors("x.npz")
    )
    assert report.verdict == verdict, str(report)


CLASSIFIES = """
def answer(self, feed):
    [logits] = self.session.run(None, feed)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    long = feed["input_ids"].shape[1] > 60
    rows = [json.dumps({answer}, default=float).encode() for p in shares]
    return {{"result": np.array(rows, object)[:, None]}}
"""


@pytest.fixture
def classifier(workshop, root, in_process):
    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    inputs = deploy.entries([each.name for each in graph.graph.input], "INT64")

    def validate(answer, **keys):
        method = CLASSIFIES.format(answer=answer)
        output = deploy.entries(["result"], "STRING", [1])
        deploy.python_model(root, graph, method, name="m", input=inputs, output=output)
        return tritonproof.validate(
            "m", repository=root, reference=workshop.tiny("sentiment"), **keys
        )

    return validate


def test_field_under_an_unknown_key_is_compared_or_named(classifier):
    answer = "{'label': int(p.argmax()), 'sureness': p.max(), 'took_ms': time.time()}"
    assert unaccounted(classifier(answer)) == ["result.took_ms"]
    report = classifier(answer, ignore=["result.took_ms"])
    assert (report.verdict, report.ignored) == ("pass", ["result.took_ms"])

    report = classifier("{'label': int(p.argmax()), 'sureness': 0.123 if long else p.max()}")
    assert report.verdict == "fail"
    assert report.summary.startswith("result.sureness is not the reference's")


@pytest.mark.usefixtures("in_process")
def test_graph_with_no_token_types_fails_on_pairs_and_is_not_proved_without(workshop, root):
    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    graph.graph.input.remove(next(i for i in graph.graph.input if i.name == "token_type_ids"))
    graph.graph.node.insert(0, onnx.helper.make_node("Sub", ["input_ids"] * 2, ["token_type_ids"]))
    deploy.onnx_model(root, graph, "m")
    keys = {"repository": root, "reference": workshop.tiny("sentiment")}
    assert unaccounted(tritonproof.validate("m", **keys)) == ["token_type_ids"]
    Path("pairs.jsonl").write_text(json.dumps({"text": "a good film", "text_pair": "it was"}))
    assert tritonproof.validate("m", data="pairs.jsonl", **keys).verdict == "fail"


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (0.1, "fail")])
def test_token_states_beside_an_embedding_are_compared(workshop, root, shift, verdict):

    answer = f"""
def answer(self, feed):
    import torch
    from sentence_transformers import SentenceTransformer

    if not self.state:
        self.state["model"] = SentenceTransformer({str(workshop.tiny("embedder"))!r})
    with torch.no_grad():
        given = self.state["model"]({{name: torch.tensor(a) for name, a in feed.items()}})
    states = given["token_embeddings"] * torch.tensor(feed["attention_mask"])[..., None] + {shift}
    return {{"states": states.numpy(), "vector": given["sentence_embedding"].numpy()}}
"""
    outputs = [*deploy.entries(["states"], "FP32", [-1, -1]), *deploy.entries(["vector"], "FP32")]
    deploy.python_model(root, None, answer, name="m", output=outputs)
    report = tritonproof.validate("m", repository=root, reference=workshop.tiny("embedder"))
    assert report.verdict == verdict, str(report)
