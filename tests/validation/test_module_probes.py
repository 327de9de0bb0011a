"""Probes for a plain module reach all that the module takes, and not only its examples."""

import numpy as np
import onnx
import pytest
import torch

from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.modules import Function, failed, graph_of, normal, script, statuses, validate
from tritonproof.formats.onnx.artifact import OnnxArtifact
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.module_source import ModuleSource
from tritonproof.references.torch_model import TorchModules
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.tasks.module import probes
from tritonproof.validation.tensors.weights import audit_weights

IDS = torch.tensor([[1, 2], [3, 4]])


def audit_of(module, path):
    modules = TorchModules(lambda precision: TorchRunner(lambda: module, None, precision, "cpu"))
    file = OnnxArtifact.of([path], ModelFolder(path.parent, "m"), level=0, whole=True)
    return audit_weights(modules.weights(), file.weights())


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = torch.nn.Embedding(5000, 4), torch.nn.Embedding(300, 4)
        self.head = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))

    def forward(self, x):
        return self.head(torch.cat([self.users(x[:, 0]), self.items(x[:, 1])], dim=1))


def zeroed(rows):
    def change(table):
        table[rows] = 0
        return table

    return change


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_tables_are_covered_and_a_row_past_the_sweep_is_found_by_the_audit(
    root, tmp_path, monkeypatch
):
    graph = graph_of(Recommender(), IDS, tmp_path / "own")
    deploy.onnx_model(root, graph, "m", max_batch_size=64)
    report = validate(Recommender(), IDS)
    assert report.verdict == "pass", str(report)
    covered = {"ids of x[0]": 5000, "ids of x[1]": 300}
    assert report.coverage["exercised"]["ids"] == report.coverage["accepted"]["ids"] == covered

    graph = surgery.change_tensor(graph, "users.weight", zeroed(4321))
    deploy.onnx_model(root, graph, "m", max_batch_size=64)
    assert "tables" in failed(validate(Recommender(), IDS))
    monkeypatch.setattr(probes, "_MAX_SWEPT_IDS", 10)
    report = validate(Recommender(), IDS)
    assert "weights" in failed(report)
    assert "The file's weights differ in module.users." in report.notes


@pytest.mark.parametrize(
    ("lookup", "count"),
    [(lambda t, x: t(x), 700), (lambda t, x: t(x % 700), 700), (lambda t, x: t.weight[x + 9], 691)],
    ids=["direct", "hashed", "indexed"],
)
def test_real_range_of_an_id_is_found_from_the_module(lookup, count):
    module = Function(None)
    module.table = torch.nn.Embedding(700, 2)
    module.function = lambda x: lookup(module.table, x)
    module.__deepcopy__ = lambda _: module
    task = open_task(load_spec(None, {}), ModuleSource(module, np.zeros((2, 3), int), "net"))
    assert task.inputs[0].largest == count - 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_audit_allows_for_transposing_folding_and_rounding_and_finds_one_value(tmp_path, precision):
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(8)
    norm.running_var.uniform_(0.5, 2)
    layers = [torch.nn.Conv1d(4, 8, 3), norm, torch.nn.Linear(6, 12), torch.nn.Linear(12, 12)]
    module = torch.nn.Sequential(*layers).eval()
    graph = graph_of(module, normal(2, 4, 8), tmp_path / "own", precision=precision)
    deploy.onnx_model(tmp_path, graph, "m")
    audit = audit_of(module, tmp_path / "m/1/model.onnx")
    assert (audit.total, audit.found, audit.changed) == (3, 3, ())
    module[2].weight.data[7, 3] *= -1
    [changed] = audit_of(module, tmp_path / "m/1/model.onnx").changed
    assert (changed.module, changed.places[0]) == ("2", (7, 3))


def test_audit_takes_an_int8_row_with_an_outlier_for_unchanged_until_it_changes(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3072, 8)
    layer.weight.data.normal_().mul_(torch.arange(1, 9)[:, None] / 100)
    layer.weight.data[3, 700] = 9
    weight = layer.weight.detach().numpy()
    stored = np.round(weight * 64 / np.abs(weight).max(1, keepdims=True)).astype(np.int8)
    output = onnx.helper.make_tensor_value_info("w", onnx.TensorProto.INT8, stored.shape)
    tensor = onnx.numpy_helper.from_array(stored, "w")
    graph = onnx.helper.make_graph([], "g", [], [output], [tensor])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx")
    assert audit_of(layer, tmp_path / "model.onnx").changed == ()
    layer.weight.data[3, 5] = 1
    [changed] = audit_of(layer, tmp_path / "model.onnx").changed
    assert changed.places == ((3, 5),)


@pytest.mark.usefixtures("in_process")
def test_clip_that_random_inputs_never_reach_is_found_by_steering(root):
    module = torch.nn.Sequential(torch.nn.Linear(200, 1, bias=False))
    signs = np.sign(normal(200))
    module[0].weight.data[0] = torch.tensor(signs)
    wrapped = Function(module)
    script(root, f"np.minimum(x @ np.float32({signs.tolist()}), 150)[:, None]", [200], [1])
    assert failed(validate(wrapped, np.random.default_rng(0).uniform(-1, 1, (4, 200)))) == {
        "extremes"
    }


@pytest.mark.usefixtures("in_process")
def test_constant_examples_are_varied(root):
    script(root, "np.maximum(x, 0)", [4])
    assert "values" in failed(validate(torch.tanh, torch.zeros(2, 4)))


@pytest.mark.usefixtures("in_process")
def test_output_that_wraps_fails_at_a_corner_and_is_named(root):
    script(root, "x.cumsum(1).astype('uint8')", [4], kinds=("INT64", "UINT8"))
    report = validate(
        lambda x: x.cumsum(1), np.array([[0, 1, 70, 2], [70, 3, 0, 70], [1, 70, 2, 0]])
    )
    assert ("values" in failed(report), statuses(report)["data"]) == (True, "pass")
    assert "output wraps around by 256" in str(report)


@pytest.mark.usefixtures("in_process")
def test_axis_that_the_server_leaves_free_is_varied_and_a_frozen_length_is_named(root):
    script(root, "x / np.float32(10)", [-1])
    report = validate(lambda x: x / x.shape[1], normal(3, 10))
    assert "lengths" in failed(report)
    assert "right only at a length of 10" in str(report)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_mask_varies_with_its_input_and_a_pass_says_that_longer_ones_were_not_tried(root):
    class Masked(torch.nn.Module):
        def forward(self, x, mask):
            return (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)

    def served(mask):
        answer = f"""
        def answer(self, feed):
            x, mask = feed["x"], {mask}
            return {{"output": (x * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)}}"""
        ports = {"input": deploy.entries(["x", "mask"], "FP32")}
        ports["output"] = deploy.entries(["output"], "FP32", [1])
        deploy.python_model(root, None, answer, name="m", **ports)
        return validate(Masked(), {"x": normal(2, 6), "mask": np.ones((2, 6))})

    assert "Not tested: inputs past 48 elements" in str(served('feed["mask"]'))
    assert served('np.ones_like(feed["x"])').verdict == "fail"


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_probe_that_the_reference_refuses_is_dropped_and_counted(root):
    script(root, "np.log(x)", [4])
    report = validate(
        torch.log, 0.5 + np.random.default_rng(0).uniform(0, 9, (8, 4)), ignore=["dropped-probes"]
    )
    assert (report.verdict, "that the reference refuses" in str(report)) == ("pass", True)
    script(root, "np.sqrt(x - 1)", [4])
    report = validate(
        lambda x: torch.sqrt(x - 1), 1 + np.random.default_rng(0).uniform(0, 9, (8, 4))
    )
    assert (report.verdict, report.coverage["unaccounted"]) == ("inconclusive", ["dropped-probes"])


class Balance(torch.nn.Module):
    """Takes one picture with its channels first, or a batch of them."""

    def __init__(self, only_one=False):
        super().__init__()
        self.only_one = only_one

    def forward(self, x):
        assert not self.only_one or x.shape == (3, 6, 6)
        return x - x.mean(-3, keepdim=True)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (Balance(), (5, 3, 6, 6)),
        pytest.param(Balance(), (3, 6, 6), marks=pytest.mark.slow),
        pytest.param(Balance(only_one=True), (3, 6, 6), marks=pytest.mark.slow),
    ],
)
def test_model_with_no_batch_axis_passes_and_auto_completion_is_named(root, module, shape):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        balance (float[channels, 6, 6] x) => (float[channels, 6, 6] output) {
            mean = ReduceMean<axes = [0]>(x)
            output = Sub(x, mean)
        }""")
    inputs = deploy.entries(["x"], "FP32", [3, 6, 6])
    deploy.onnx_model(root, graph, "m", max_batch_size=0, input=inputs)
    report = validate(module, normal(*shape))
    assert report.verdict == "pass", str(report)
    (root / "m/config.pbtxt").write_text('backend: "onnxruntime"')
    report = validate(module, normal(*shape))
    assert (report.exit_code, report.diagnosis["stage"]) == (1, "config")
    assert "auto-completion" in report.diagnosis["reason"]
