"""Faults whose trigger is written in the deployment, and is in none of the data."""

import zlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tritonproof
from tests.support import deployments as deploy
from tests.support.upgrade import script, vectors

pytestmark = pytest.mark.usefixtures("in_process")

HASHING = """
def answer(self, feed):
    import re, zlib
    rows = []
    for text in (each.decode() for each in feed["text"].ravel()):
        {change}
        rows.append([zlib.crc32(text.encode())])
    return {{"y": np.array(rows, np.int64)}}
"""


@pytest.fixture
def validate_texts(root):
    sent = []

    def reference(text):
        sent.extend(text.ravel().tolist())
        return np.array([[zlib.crc32(each.encode())] for each in text.ravel()])

    def validate(change, **keys):
        tensors = {
            "input": deploy.entries(["text"], "STRING", [1]),
            "output": deploy.entries("y", "INT64", [1]),
        }
        deploy.python_model(root, None, HASHING.format(change=change), name="m", **tensors)
        np.savez("texts.npz", text=[["a fine film"], ["not for me"], ["too long by half"]])
        return tritonproof.validate("m", reference=reference, data="texts.npz", **keys)

    validate.sent = sent
    return validate


@pytest.mark.parametrize(
    ("change", "trigger"),
    [
        ("text = text[:25 * 1000]", "Only past 25,000 characters in 'text'. 25,000 is in m/1/"),
        ("text = '' if 'refund' in text else text", "Only with the text 'refund' in 'text'."),
        ("text = '' if len(text) == 777 else text", "Only with exactly 777 characters"),
        ("text = '' if len(text.split()) > 900 else text", "Only past 900 words"),
        (r"text = re.sub(r'#\d{4}', '', text)", "Only with the text '#7777'"),
    ],
)
def test_script_that_is_wrong_only_at_a_constant_fails_with_that_trigger(
    validate_texts, change, trigger
):
    report = validate_texts(change.replace("\\\\", "\\"))
    assert report.verdict == "fail"
    assert report.findings[0]["trigger"].startswith(trigger), str(report)


def test_probes_stay_inside_the_limits_and_a_huge_constant_costs_nothing(validate_texts):
    assert validate_texts("text = text[:25_000]", limits={"max_length": 9000}).verdict == "pass"
    assert max(len(each.encode()) for each in validate_texts.sent) <= 9000
    assert validate_texts("text = text[:10 ** 12]").verdict == "pass"
    assert max(map(len, validate_texts.sent)) <= 9000


def test_constant_that_only_the_reference_has_is_tried_too(root):
    script("m", "x")(root)
    keys = {"repository": root, "data": vectors("x.npz")}
    report = tritonproof.validate("m", reference=lambda x: np.minimum(x, 350.0), **keys)
    assert "Only with the value 525 in 'x'" in report.findings[0]["trigger"], str(report)
    assert "exclude: [unseen-values]" in str(report)
    limits = {"exclude": ["unseen-values"]}
    report = tritonproof.validate(
        "m", reference=lambda x: np.minimum(x, 350.0), limits=limits, **keys
    )
    assert report.verdict == "pass"


def test_graph_that_treats_one_unswept_id_wrongly_fails(workshop, root, monkeypatch):
    from tritonproof.tasks.text.token_probes import TokenSpace

    odd = 57
    deal = TokenSpace._deal
    # A tiny vocabulary is swept whole, and a real one is not.
    monkeypatch.setattr(TokenSpace, "_deal", lambda *a: np.where((d := deal(*a)) == odd, 9, d))
    monkeypatch.setattr("tritonproof.validation.tensors.calibration.directed_checks", lambda *_: ())
    model = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    for node in model.graph.node:
        node.input[:] = ["ids" if name == "input_ids" else name for name in node.input]
    model.graph.node.insert(0, helper.make_node("Equal", ["input_ids", "odd"], ["is_odd"]))
    model.graph.node.insert(1, helper.make_node("Where", ["is_odd", "unk", "input_ids"], ["ids"]))
    for name, value in (("odd", odd), ("unk", 1)):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    deploy.onnx_model(root, model, "m")
    keys = {"reference": workshop.tiny("sentiment"), "limits": {"padding": ["right"]}}
    report = tritonproof.validate("m", **keys)
    assert report.verdict == "fail"
    assert f"token id {odd}" in report.findings[0]["trigger"], str(report)
