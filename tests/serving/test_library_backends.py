"""The `pytorch`, `openvino` and `fil` backends of the embedded server, and their lint.

Each expected answer comes from the library that made the model.
"""

import lightgbm
import numpy as np
import pytest
import torch
import xgboost
from sklearn.ensemble import RandomForestClassifier

import tritonproof
from tests.support import deployments as deploy
from tests.support.modules import normal
from tritonproof.backends import libraries
from tritonproof.errors import EnvironmentProblem, LoadRefused, RequestFailed
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.serving.launchers import open_server
from tritonproof.spec import Spec
from tritonproof.triton.model import TritonModel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

ROWS = normal(64, 4)
CLASSES = np.digitize(ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2], [-0.5, 0.5])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with open_server(Spec(), tmp_path_factory.mktemp("backends")) as server:
        yield server


@pytest.fixture
def folder(server, request):
    return ModelFolder(server.repository, f"m{abs(hash(request.node.name))}")


def answer(server, folder, **inputs):
    assert [finding for finding in lint(folder) if finding.severity == "error"] == []
    server.load(folder.name)
    try:
        return TritonModel(server.client, folder.name).run(inputs)
    finally:
        server.start_unloading(folder.name)


def require_refused(server, folder, words):
    [finding] = [finding for finding in lint(folder) if finding.severity == "error"]
    assert words in finding.problem
    with pytest.raises(LoadRefused, match=words):
        server.load(folder.name)


def configure(folder, backend, inputs, outputs, parameters=None, **changes):
    values = {key: {"string_value": value} for key, value in (parameters or {}).items()}
    config = {"backend": backend, "max_batch_size": 64, "input": inputs, "output": outputs}
    config |= {"parameters": values, "instance_group": [{"count": 1}]}
    deploy.write_config(folder.path, config | changes)
    return folder.version_path(1)


def floats(*names, dims=(4,)):
    return deploy.entries(names, "FP32", dims)


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3))


class Pair(torch.nn.Module):
    def forward(self, first, second):
        return first - second, first * second


class ByKey(torch.nn.Module):
    def forward(self, given: dict[str, torch.Tensor]):
        return given["a"] - given["b"]


class Shouting(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word.upper() for word in words]


class Keyed(torch.nn.Module):
    def forward(self, x):
        return {"y": x}


class Flagged(torch.nn.Module):
    def forward(self, x, twice: bool = False):
        return 2 * x if twice else x


def save_script(folder, module, inputs, outputs, **changes):
    version = configure(folder, None, inputs, outputs, platform="pytorch_libtorch", **changes)
    torch.jit.script(module).save(version / "model.pt")


@pytest.mark.parametrize(
    ("inputs", "outputs", "wanted"),
    [
        (("second", "first"), ("minus", "times"), [3, 10]),
        (("b__1", "a__0"), ("o__1", "p__0"), [10, 3]),
        # One name with no number puts them all in the config's order.
        (("b__1", "a"), ("o__1", "p"), [-3, 10]),
    ],
)
def test_tensors_reach_forward_by_name_number_or_order(server, folder, inputs, outputs, wanted):
    save_script(folder, Pair(), floats(*inputs, dims=[1]), floats(*outputs, dims=[1]))
    given = answer(server, folder, **dict(zip(inputs, np.float32([[[2]], [[5]]]), strict=True)))
    assert [given[name].item() for name in outputs] == wanted


def test_forward_may_take_one_dict(server, folder):
    save_script(folder, ByKey(), floats("b", "a"), floats("y"))
    assert np.array_equal(answer(server, folder, a=ROWS, b=2 * ROWS)["y"], -ROWS)


def test_forward_may_take_and_give_strings(server, folder):
    sides = (deploy.entries([name], "STRING") for name in ("words", "loud"))
    save_script(folder, Shouting(), *sides, max_batch_size=0)
    assert list(answer(server, folder, words=np.array(["a", "bc"]))["loud"]) == ["A", "BC"]


@pytest.mark.parametrize(
    ("module", "output", "words"),
    [(Keyed(), "FP32", "gives a dict"), (torch.nn.ReLU(), "FP64", "forward gives FP32")],
)
def test_result_that_the_native_backend_refuses_fails(server, folder, module, output, words):
    save_script(folder, module, floats("x"), deploy.entries(["y"], output, [4]))
    with pytest.raises(RequestFailed, match=words):
        answer(server, folder, x=ROWS)


@pytest.mark.parametrize(
    ("module", "words"), [(Pair(), "forward takes 2"), (Flagged(), "of the type bool")]
)
def test_forward_that_does_not_fit_its_config_is_refused(server, folder, module, words):
    inputs = floats("x", "twice") if isinstance(module, Flagged) else floats("x")
    save_script(folder, module, inputs, floats("y"))
    require_refused(server, folder, words)


def test_pickled_weights_are_no_torchscript(server, folder):
    torch.save({}, configure(folder, "pytorch", floats("x"), floats("y")) / "model.pt")
    require_refused(server, folder, "no TorchScript file")


def test_pytorch_model_in_python_is_our_limit_and_no_fault(server, folder):
    (configure(folder, "pytorch", floats("x"), floats("y")) / "model.py").write_text("#")
    with pytest.raises(EnvironmentProblem, match="only TorchScript"):
        server.load(folder.name)


def save_openvino(folder, module, inputs, outputs, parameters=None, **changes):
    openvino = libraries.imported("openvino")
    version = configure(folder, "openvino", inputs, outputs, parameters, **changes)
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(module, (torch.ones(1, 4),), "net.onnx", dynamo=False, **names)
    graph = openvino.Core().read_model("net.onnx")
    openvino.save_model(graph, version / "model.xml", compress_to_fp16=False)


PADDED = {"ENABLE_BATCH_PADDING": "YES"}


def test_openvino_takes_a_smaller_batch_only_with_padding(server, folder):
    save_openvino(folder, torch.nn.ReLU(), floats("x"), floats("y"))
    assert "refuses every smaller batch" in str(lint(folder)[0])
    assert np.allclose(answer(server, folder, x=ROWS)["y"], ROWS.clip(0), rtol=0.01)
    other = ModelFolder(folder.root, f"{folder.name}-again")
    save_openvino(other, torch.nn.ReLU(), floats("x"), floats("y"))
    with pytest.raises(RequestFailed, match="only batches of 64"):
        answer(server, other, x=ROWS[:3])


def test_openvino_completes_a_config(server, folder):
    save_openvino(folder, torch.nn.ReLU(), None, None, max_batch_size=0)
    assert np.allclose(answer(server, folder, x=ROWS[:1])["y"], ROWS[:1].clip(0), rtol=0.01)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"output": floats("y", dims=[-1])}, "has dims"),
        ({"input": floats("z")}, "no input 'z'"),
        ({"instance_group": [{"kind": "KIND_GPU"}]}, "only an instance_group on the CPU"),
    ],
)
def test_config_that_openvino_refuses(server, folder, changes, words):
    save_openvino(folder, torch.nn.ReLU(), floats("x"), floats("y"), PADDED, **changes)
    require_refused(server, folder, words)


def save_forest(folder, model, width, **parameters):
    kind, file = {
        "xgboost": ("xgboost_json", "xgboost.json"),
        "lightgbm": ("lightgbm", "model.txt"),
        "sklearn": ("treelite_checkpoint", "checkpoint.tl"),
    }[type(model).__module__.partition(".")[0]]
    usual = {"model_type": kind, "is_classifier": "true", "threshold": "0.5"}
    given = {key: value for key, value in (usual | parameters).items() if value}
    sides = (floats("input__0"), floats("output__0", dims=[width]))
    path = configure(folder, "fil", *sides, given) / file
    if kind == "treelite_checkpoint":
        libraries.imported("treelite").sklearn.import_model(model).serialize(path)
    else:
        (model.get_booster() if kind == "xgboost_json" else model.booster_).save_model(path)


FORESTS = {
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=5, min_child_samples=2, verbose=-1),
    "sklearn": lambda: RandomForestClassifier(5, max_depth=3, random_state=0),
}


@pytest.mark.parametrize(("library", "count"), [("xgboost", 2), ("lightgbm", 3), ("sklearn", 3)])
def test_forest_gives_its_own_librarys_answers(server, folder, library, count):
    model = FORESTS[library]().fit(ROWS, CLASSES % count)
    rows = np.where(normal(64, 4, seed=1) > 1, np.float32("nan"), ROWS)
    save_forest(folder, model, count, predict_proba="true")
    given = answer(server, folder, input__0=rows)["output__0"]
    assert np.allclose(given, model.predict_proba(rows), atol=1e-6)

    other = ModelFolder(folder.root, f"{folder.name}-classes")
    save_forest(other, model, 1, is_classifier=None, output_class="true")
    assert np.array_equal(answer(server, other, input__0=rows)["output__0"], model.predict(rows))


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"threshold": None}, "'threshold' is missing"),
        ({"predict_proba": "True"}, "'predict_proba' is 'True'"),
        ({"model_type": "xgboost_ubj"}, "cannot read it as xgboost_ubj"),
    ],
)
def test_config_that_fil_refuses(server, folder, parameters, words):
    save_forest(folder, FORESTS["xgboost"]().fit(ROWS, CLASSES), 1, **parameters)
    version = folder.version_path(1)
    (version / "xgboost.ubj").write_bytes((version / "xgboost.json").read_bytes())
    require_refused(server, folder, words)


def judged(reference, **options):
    report = tritonproof.validate("m", reference=reference, example_inputs=ROWS, **options)
    return report, (report.exit_code, report.diagnosis and report.diagnosis["stage"])


@pytest.mark.parametrize(("seed", "wanted"), [(0, (0, None)), (1, (1, "export"))])
def test_torchscript_model_is_judged_with_its_stage(root, seed, wanted):
    save_script(ModelFolder(root, "m"), network(seed), floats("x"), floats("y", dims=[3]))
    report, found = judged(network())
    assert found == wanted, str(report)


@pytest.mark.parametrize(("seed", "wanted"), [(0, (0, None)), (1, (1, "export"))])
def test_openvino_model_is_judged_with_its_stage(root, seed, wanted):
    # This holds on a CPU with bf16 and on one without.
    save_openvino(ModelFolder(root, "m"), network(seed), floats("x"), floats("y", dims=[3]), PADDED)
    report, found = judged(network(), precision="bf16")
    assert found == wanted, str(report)


def test_bf16_that_openvino_chooses_by_itself_is_named(root):
    core = libraries.imported("openvino").Core()
    if core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "f32":
        pytest.skip("OpenVINO computes in fp32 on this CPU")
    save_openvino(ModelFolder(root, "m"), network(), floats("x"), floats("y", dims=[3]), PADDED)
    report, found = judged(network())
    assert (found, "right in fp32, and wrong in" in str(report)) == ((1, "serving"), True), report


@pytest.mark.parametrize(
    ("labels", "threshold", "wanted"),
    [(1, "0.5", (0, None)), (2, "0.5", (1, "export")), (1, "0.7", (1, "config"))],
)
def test_forest_is_judged_with_its_stage(root, labels, threshold, wanted):
    served = FORESTS["xgboost"]().fit(ROWS, labels <= CLASSES)
    save_forest(ModelFolder(root, "m"), served, 1, threshold=threshold)
    report, found = judged(FORESTS["xgboost"]().fit(ROWS, CLASSES >= 1).predict)
    assert found == wanted, str(report)
