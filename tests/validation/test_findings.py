"""Each fault is reported by itself, with a trigger that was confirmed."""

import json
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.upgrade import script, vectors
from tritonproof.errors import RequestFailed
from tritonproof.validation.comparison import Cause, contrast, describe_failure

pytestmark = pytest.mark.usefixtures("in_process")

TWO_FAULTS = """
def answer(self, feed):
    x = feed["x"]
    if x.shape[1] > 37:
        raise ValueError(f"{x.shape[1]} values are too many")
    return {"y": x * (1 if len(x) == 1 else 2)}
"""


def recorded(lengths):
    rows = [{"x": {"content": [0.5] * length, "shape": [length]}} for length in lengths]
    Path("requests.json").write_text(json.dumps({"data": rows}))
    return "requests.json"


def test_two_faults_have_their_own_counts_triggers_and_cases(root):
    deploy.identity_model(root, TWO_FAULTS)
    keys = {"repository": root, "reference": lambda x: x, "data": recorded([3, 9, 100])}
    report = tritonproof.validate("identity", report_dir="out", **keys)
    found = {each["kind"]: each for each in report.findings}
    assert found.keys() == {"error", "values"}
    assert found["error"]["trigger"].startswith("Only past 37 elements.")
    assert found["error"]["input"].startswith("x [1, 38]")
    assert found["values"]["trigger"].startswith("Only in batches of 2 or more.")
    failed = [each for each in report.observations if not each["passed"]]
    assert found["error"]["count"] == sum(each["length"] > 37 for each in failed)
    assert found["values"]["count"] == sum(each["length"] <= 37 for each in failed)
    assert report.diagnosis["problem"] == report.findings[0]["summary"]
    for name in ("report.html", "junit.xml"):
        assert "values are too many" in Path("out", name).read_text()
        assert "Only in batches of 2" in Path("out", name).read_text()

    deploy.identity_model(root, TWO_FAULTS.replace("> 37", "> 999"))
    verdicts = {
        kind: tritonproof.replay(each["replay"].split()[-1]).verdict for kind, each in found.items()
    }
    assert verdicts == {"error": "pass", "values": "fail"}


def test_error_leads_with_its_words_and_keeps_its_traceback_apart():
    def error(count):
        return RequestFailed(
            "Failed to process the request(s) for model instance 'm_0', message: "
            f"ValueError: {count} is too many\n\nAt:\n  /models/m/1/model.py(7): execute\n"
        )

    assert describe_failure(error(3)) == "the request failed (ValueError: 3 is too many)"
    assert (
        Cause.of_error(error(3)) == Cause.of_error(error(40)) != Cause.of_error(RequestFailed("x"))
    )
    assert "model.py(7)" in Cause.of_error(error(3)).traceback


def test_long_texts_are_quoted_where_they_part():
    assert "character 301: …'aaaaaaaaaaaaaaab'" in contrast("a" * 300 + "b", "a" * 300 + "c")
    assert contrast("yes", "no") == "is 'yes', not 'no'"


@pytest.mark.parametrize(
    ("expression", "kinds"),
    [
        ("x.sum(1)", ["declaration"]),
        ("-x.sum(1)", ["values", "declaration"]),
        ("x.sum(1, keepdims=True).astype(float)", ["declaration"]),
    ],
)
def test_values_are_compared_despite_a_wrong_declaration(root, expression, kinds):
    script("m", expression)(root)
    keys = {"repository": root, "reference": lambda x: x.sum(1), "data": vectors("x.npz")}
    report = tritonproof.validate("m", report_dir="out", **keys)
    assert [each["kind"] for each in report.findings] == kinds
    assert "'y' is declared as FP32 [-1, -1], and comes as FP" in report.findings[-1]["summary"]
    assert tritonproof.replay(f"out/case-{len(kinds)}.npz").verdict == "fail"
    waived = tritonproof.validate("m", ignore=["declarations"], **keys)
    assert waived.verdict == ("fail" if "values" in kinds else "pass"), str(waived)


def test_classifier_whose_config_has_the_wrong_width_is_judged_by_what_it_gives(workshop, root):
    import onnx

    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    answer = "def answer(self, feed):\n    return {'logits': self.session.run(None, feed)[0]}"
    deploy.python_model(
        root, graph, answer, name="m", output=deploy.entries(["logits"], "FP32", [7])
    )
    keys = {"repository": root, "reference": workshop.tiny("sentiment")}
    assert [each["kind"] for each in tritonproof.validate("m", **keys).findings] == ["declaration"]
    assert tritonproof.validate("m", ignore=["declarations"], **keys).verdict == "pass"


@pytest.mark.parametrize(("unknown", "verdict"), [("1 // 0", "pass"), ("3", "fail")])
def test_key_that_the_data_lacks_may_be_refused_and_not_answered_wrongly(root, unknown, verdict):
    inputs = [*deploy.entries("x", "FP32"), *deploy.entries(["op"], "STRING", [1])]
    script("m", f"x * (2 if set(feed['op'].flat) == {{b'double'}} else {unknown})", input=inputs)(
        root
    )
    np.savez("x.npz", x=np.arange(8.0).reshape(4, 2), op=[["double"]] * 4)
    report = tritonproof.validate("m", repository=root, reference=lambda x, op: x * 2, data="x.npz")
    assert report.verdict == verdict, str(report)
