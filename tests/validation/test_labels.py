"""The names that a server gives for classes, which come from its label file."""

import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support import zoo
from tests.support.stock import stock_triton
from tritonproof.validation.tensors.labels import compare_names

ANIMALS = ["cat", "dog, hound", "bird", "fish"]
MOODS = ["NEGATIVE", "NEUTRAL", "POSITIVE"]
PLACEHOLDERS = ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("own", "served", "status"),
    [
        (ANIMALS, ANIMALS, "pass"),
        (ANIMALS, ["\ufeffCAT\r", "Hound\r", "bird\r", "fish\r"], "pass"),
        (ANIMALS, ["n01 cat", "n02 hound, dog", "n03 bird", "n04 fish"], "pass"),
        (ANIMALS, ["0: 'cat',", "1: 'dog, hound',", "2: 'bird',", "3: 'fish',"], "pass"),
        (ANIMALS, ["cat", "puppy", "bird", "fish"], "unaccounted"),
        (MOODS, ["neg", "neu", "pos"], "pass"),
        (["crane", "crane", "stork"], ["crane", "crane", "stork"], "pass"),
        (["1 star", "2 stars"], ["1_star", "2_stars"], "pass"),
        (["bow", "bow tie", "wreck"], ["bow", "bowtie", "wreck"], "unaccounted"),
        (ANIMALS, ["background", "cat", "dog", "bird"], "fail"),
        (ANIMALS, ["", "cat", "dog", "bird"], "fail"),
        (ANIMALS, ["dog", "bird", "fish", ""], "fail"),
        (ANIMALS, ["cat", "dog", "bird", ""], "fail"),
        (ANIMALS, ["cat", "dog", "fish", "bird"], "fail"),
        (ANIMALS, ["cat", "cat", "bird", "fish"], "fail"),
        (ANIMALS, ["n02 hound, dog", "n01 cat", "n03 bird", "n04 fish"], "fail"),
        (MOODS, ["pos", "neu", "neg"], "fail"),
        (["a", "A", "b"], ["A", "a", "b"], "fail"),
        (["O", "B-PER", "I-PER"], ["O", "I-PER", "B-PER"], "fail"),
        (PLACEHOLDERS, ["LABEL_1", "LABEL_2", "LABEL_3"], "fail"),
        (ANIMALS, ["car", "lorry", "ship", "plane"], "unaccounted"),
        (PLACEHOLDERS, MOODS, "unaccounted"),
        (MOODS, PLACEHOLDERS, "unaccounted"),
        (MOODS, ["0", "1", "2"], "unaccounted"),
        (MOODS, ["", "", ""], "skipped"),
    ],
)
def test_name_is_wrong_only_if_missing_or_another_classes(own, served, status):
    result = compare_names(own, served)
    assert ("unaccounted" if result.unaccounted else result.status) == status


def serve_with_labels(workshop, root, kind, name, content, graph=None, **changes):
    graph = graph or onnx.load(workshop.export_of(kind) / "m/1/model.onnx")
    deploy.onnx_model(root, graph, name, **changes)
    config = root / name / "config.pbtxt"
    text = config.read_text().replace('"logits"', '"logits" label_filename: "labels.txt"')
    config.write_text(text)
    (root / name / "labels.txt").write_bytes(content.encode())


def names_of(kind):
    return list(zoo.KINDS[kind][1]["id2label"].values())


def labels_status(report):
    return next(check["status"] for check in report.checks if check["name"] == "labels")


def test_label_file_shifted_by_a_line_fails(workshop, root, cli):
    lines = ["background", *names_of("sentiment")]
    serve_with_labels(workshop, root, "sentiment", "m", "\n".join(lines))
    result = cli("validate", "m", "--reference", workshop.tiny("sentiment"))
    assert result.code == 1
    assert "class 1, 'POSITIVE', is served as 'NEGATIVE'" in result.out
    assert ("Stage: config" in result.out, "1 line too many" in result.out) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "protocol", "changes"),
    [("vit", "http", {}), ("tagger", "grpc", {}), ("tagger", "http", {"max_batch_size": 0})],
)
def test_names_are_read_from_a_running_server(workshop, root, kind, protocol, changes):
    *first, second_last, last = names_of(kind)
    right = "\ufeff" + "\r\n".join(names_of(kind)).upper()
    serve_with_labels(workshop, root, kind, "right", right, **changes)
    serve_with_labels(
        workshop, root, kind, "wrong", "\n".join([*first, last, second_last]), **changes
    )
    with stock_triton(root) as server:
        url = f"{protocol}://127.0.0.1:{getattr(server.ports, protocol)}"
        reports = [
            tritonproof.validate(name, url=url, reference=workshop.tiny(kind))
            for name in ("right", "wrong")
        ]
    assert [(r.verdict, labels_status(r)) for r in reports] == [("pass", "pass"), ("fail", "fail")]


@pytest.mark.slow
def test_ensemble_is_held_to_the_label_file_of_its_step(workshop, root):
    serve_with_labels(workshop, root, "sentiment", "inner", "positive\nnegative\n")
    config = {
        "platform": "ensemble",
        "max_batch_size": 8,
        "input": deploy.entries(deploy.TOKENS, "INT64"),
        "output": deploy.entries(["logits"], "FP32", [2]),
        "ensemble_scheduling": {"step": [deploy.step("inner", deploy.TOKENS, ["logits"])]},
    }
    deploy.write_config(root / "m", config)
    report = tritonproof.validate("m", reference=workshop.tiny("sentiment"))
    assert (report.verdict, labels_status(report)) == ("fail", "fail")


@pytest.mark.slow
def test_output_that_triton_cannot_classify_fails_nothing(workshop, root):
    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    [last] = [node for node in graph.graph.node if "logits" in node.output]
    last.output[0] = "wide"
    half = onnx.TensorProto.FLOAT16
    graph.graph.node.append(onnx.helper.make_node("Cast", ["wide"], ["logits"], to=half))
    graph.graph.output[0].type.tensor_type.elem_type = half
    serve_with_labels(workshop, root, "sentiment", "m", "negative\npositive\n", graph)
    report = tritonproof.validate("m", reference=workshop.tiny("sentiment"))
    assert (report.verdict, labels_status(report)) == ("pass", "skipped")
    assert "the server does not name the classes" in str(report.checks)


@pytest.mark.slow
def test_model_with_no_label_file_passes_with_the_check_skipped(workshop, root):
    unnamed = {"output": [{"name": "logits", "label_filename": None}]}
    tritonproof.export(workshop.tiny("sentiment"), name="m", triton_config=unnamed)
    report = tritonproof.validate("m")
    assert (report.verdict, labels_status(report)) == ("pass", "skipped")
