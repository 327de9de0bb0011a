"""Any callable, a scikit-learn estimator or a TorchScript file may be the reference."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tritonproof
from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.ensembles.trials import shared_triton
from tests.support.modules import Function, failed, normal
from tests.support.upgrade import script, vectors
from tritonproof import InputError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton(workshop, tmp_path_factory):
    with shared_triton(workshop, tmp_path_factory.mktemp("callables")) as server:
        script("tanh", "np.tanh(x)")(server.root)
        yield server


@pytest.fixture(scope="module")
def classifier():
    from sklearn.linear_model import LogisticRegression

    rows = normal(200, 6)
    return LogisticRegression().fit(rows, rows[:, 0] + rows[:, 1] + normal(200, seed=1) > 0)


def test_lambda_is_judged_by_its_output_type(triton):
    report = triton.validate("tanh", reference=lambda x: np.tanh(x), data=vectors("rows.npz"))
    assert (report.verdict, report.reference["runtime"]) == ("pass", "callable")
    assert "its output type, fp32" in report.tolerances["y"]["reason"]
    coarse = triton.validate("tanh", reference=lambda x: np.tanh(x).astype("f2"), data="rows.npz")
    assert (coarse.verdict, coarse.precision) == ("pass", "fp16")
    wrong = triton.validate("tanh", reference=lambda x: np.tanh(x) * 1.0001, data="rows.npz")
    assert wrong.verdict == "fail"


def test_factory_may_return_a_function_of_strings(triton, cli):
    texts = {
        "input": deploy.entries("x", "STRING", [1]),
        "output": deploy.entries("y", "STRING", [1]),
    }
    each = "np.array([[{}] for [t] in x], object)"
    script("shout", each.format("t.decode().upper().encode()"), **texts)(triton.root)
    script("ascii", each.format("t.upper()"), **texts)(triton.root)
    Path("shout.py").write_text(
        "import numpy as np\n"
        "def build():\n"
        "    return lambda x: np.vectorize(str.upper)(x), {'x': [['one two'], ['a film']]}"
    )
    assert triton.validate("shout", reference="shout.py:build").verdict == "pass"
    report = triton.validate("ascii", reference="shout.py:build")
    assert failed(report) == {"values"}
    assert cli(*report.diagnosis["replay"].split()[1:]).code == 1


def test_torchscript_file_is_a_reference_and_a_pickle_is_never_opened(triton):
    torch.jit.trace(Function(torch.tanh), torch.zeros(1, 6)).save("traced.pt")
    torch.jit.trace(Function(torch.sin), torch.zeros(1, 6)).save("other.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt")
    options = {"data": vectors("rows.npz")}
    assert triton.validate("tanh", reference="traced.pt", **options).verdict == "pass"
    assert triton.validate("tanh", reference="other.pt", **options).verdict == "fail"
    with pytest.raises(InputError, match="holds weights"):
        triton.validate("tanh", reference="weights.pt", **options)


def test_function_that_takes_no_such_input_is_bad_input(triton):
    with pytest.raises(InputError, match="the reference refuses it: TypeError"):
        triton.validate("tanh", reference=lambda a, b: a, data=vectors("rows.npz"))


def test_estimator_is_the_reference_for_its_onnx_conversion(triton, classifier):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    rows = normal(200, 6)
    forest = RandomForestClassifier(11, random_state=0).fit(rows, rows.argmax(axis=1) % 3)
    np.savez("rows.npz", X=normal(100, 6, seed=2))
    whole_rows = {"data": "rows.npz", "limits": {"exclude": ["missing-values"]}}
    for name, model in {"linear": classifier, "forest": forest}.items():
        graph = to_onnx(model, rows[:1], options={"zipmap": False}, target_opset=17)
        deploy.onnx_model(triton.root, graph, name, max_batch_size=0)
        report = triton.validate(name, reference=model, **whole_rows)
        assert report.verdict == "pass", str(report)
        assert report.tolerances.keys() == {"label", "probabilities"}
    onnx.save(graph, "forest.onnx")
    assert tritonproof.check("forest.onnx", reference=forest, **whole_rows).published

    # scikit-learn sends a gap to the larger child, and this conversion always to one side.
    rows[:, 0] = np.nan
    served = onnxruntime.InferenceSession("forest.onnx").run(["probabilities"], {"X": rows})[0]
    assert not np.allclose(served, forest.predict_proba(rows), atol=0.01)
    report = triton.validate("forest", reference=forest, data="rows.npz")
    assert report.findings[0]["trigger"] == "Only with a missing cell (NaN) in 'X'.", str(report)


@pytest.mark.parametrize(("threshold", "checks"), [(0.5, set()), (0.505, {"boundaries"})])
def test_wrong_threshold_fails_though_no_example_is_near_it(triton, classifier, threshold, checks):
    name = f"copy-{threshold}"
    logit = f"(x @ np.array({classifier.coef_.T.tolist()}) + {classifier.intercept_[0]})"
    label = f"(1 / (1 + np.exp(-{logit})) > {threshold}).astype(np.int64)"
    ports = {"input": deploy.entries("x", "FP32", [6]), "output": deploy.entries("y", "INT64", [1])}
    script(name, label, **ports)(triton.root)
    rows = normal(100, 6, seed=2)
    np.savez("rows.npz", x=rows[abs(classifier.decision_function(rows)) > 0.2])
    report = triton.validate(name, reference=classifier, data="rows.npz")
    assert (report.verdict, failed(report) - {"values"}) == ("fail" if checks else "pass", checks)


def test_wrong_layer_is_named_in_a_graph_with_no_names(triton, workshop):
    model = workshop.graph()
    [activation] = [
        node
        for kind in ("Gelu", "Erf")
        for node in surgery.nodes_in(model, "layer.1.intermediate.intermediate_act_fn", kind)
    ]
    activation.op_type = "Tanh"
    del activation.attribute[:]
    deploy.onnx_model(triton.root, without_names(model), "nameless")
    report = triton.validate("nameless", reference=workshop.model(), limits={"max_length": 32})
    assert report.diagnosis["module"] == "bert.encoder.layer.1.intermediate.intermediate_act_fn"


def without_names(model):
    graph = model.graph
    numbers = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}

    def renamed(name):
        return numbers.setdefault(name, str(len(numbers)))

    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for node in graph.node:
        inputs, outputs = (list(map(renamed, side)) for side in (node.input, node.output))
        bare = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        bare.attribute.extend(node.attribute)
        node.CopyFrom(bare)
    del graph.value_info[:]
    return model
