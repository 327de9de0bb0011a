"""Repositories that ask for a GPU, a packed environment or a plan, run as they are written."""

from pathlib import Path

import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.modules import normal, script
from tritonproof.model_repository.dependencies import called_from
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.manifest import hash_files

X = deploy.entries(["x"], "FP32", [4])
OUTPUT = deploy.entries(["output"], "FP32", [4])
PACK = {"EXECUTION_ENV_PATH": {"string_value": "$$TRITON_MODEL_DIRECTORY/env.tar.gz"}}
HEADER = '<ir_version: 8, opset_import: ["": 18]>'
CALLER = """
def answer(self, feed):
    call = triton.InferenceRequest(
        model_name={name}, requested_output_names=["output"], inputs=[triton.Tensor("x", feed["x"])]
    )
    response = call.exec()
    if response.has_error():
        raise RuntimeError(response.error().message())
    return {{"output": response.output_tensors()[0].as_numpy()}}
"""


def validate(name, factor=2, **options):
    return tritonproof.validate(
        name, reference=lambda x: factor * x, example_inputs=normal(4, 4), **options
    )


def ensemble(root, name, step):
    steps = {"step": [deploy.step(step, ["x"], ["output"])]}
    config = {"platform": "ensemble", "max_batch_size": 8, "input": X, "output": OUTPUT}
    deploy.write_config(root / name, config | {"ensemble_scheduling": steps})


def caller(root, name, called):
    deploy.python_model(root, None, CALLER.format(name=called), name=name, input=X, output=OUTPUT)


def plan(root):
    """A plan's config with no plan, and its source, which takes another type."""
    config = {"platform": "tensorrt_plan", "max_batch_size": 8, "input": X, "output": OUTPUT}
    deploy.write_config(root / "plan", config | {"instance_group": [{"kind": "KIND_GPU"}]})
    (root / "plan/1/model.plan").write_bytes(b"for a GPU")
    graph = "g (double[n, k] x) => (double[n, k] output) { output = Add(x, x) }"
    onnx.save(onnx.parser.parse_model(f"{HEADER} {graph}"), "source.onnx")


@pytest.mark.slow
def test_step_that_names_its_gpu_runs_on_the_cpu_and_no_file_changes(root):
    script(root, "2 * x", [4], instance_group=[{"kind": "KIND_GPU", "gpus": [0]}])
    ensemble(root, "inner", "m")
    ensemble(root, "outer", "inner")
    before = hash_files(root)
    report = validate("outer")
    assert (report.verdict, "'m' asks for a GPU" in str(report)) == ("pass", True), str(report)
    assert hash_files(root) == before
    with pytest.raises(tritonproof.EnvironmentProblem, match="The step 'm' asks for a GPU"):
        validate("outer", server={"unrestricted": True})


@pytest.mark.slow
def test_absent_pack_is_no_fault_and_gives_way_to_packages(root):
    script(root, "2 * x", [4], parameters=PACK)
    (root / "m/requirements.txt").write_text("six\n")
    with pytest.raises(tritonproof.EnvironmentProblem, match=r"env\.tar\.gz.*m/requirements\.txt"):
        validate("m")
    report = validate("m", server={"packages": ["six"]})
    assert (report.verdict, "It ran with six instead" in str(report)) == ("pass", True)


@pytest.mark.slow
def test_stand_in_lets_what_surrounds_a_plan_be_checked(root, cli):
    plan(root)
    caller(root, "m", '"plan"')
    with pytest.raises(tritonproof.EnvironmentProblem, match="--stand-in MODEL="):
        validate("m")
    ensemble(root, "whole", "plan")
    report = validate("whole", stand_in={"plan": "source.onnx"})
    assert report.verdict == "pass", str(report)
    assert "'plan' was not run: source.onnx stood in for it" in report.summary
    report = validate("m", factor=3, stand_in={"plan": "source.onnx"})
    assert (report.verdict, "'plan' was not run" in report.summary) == ("fail", True)
    assert cli(*report.diagnosis["replay"].split()[1:]).code == 1


@pytest.mark.slow
def test_stand_in_that_does_not_fit_is_bad_input(root):
    plan(root)
    text = (root / "plan/config.pbtxt").read_text()
    (root / "plan/config.pbtxt").write_text(text.replace('"output"', '"scores"'))
    with pytest.raises(tritonproof.InputError, match=r"cannot stand in.*no output 'scores'"):
        validate("plan", stand_in={"plan": "source.onnx"})


@pytest.mark.parametrize(
    "arguments",
    [("check", "./model"), ("tune", "m", "--latency-bound", 5), ("validate", "m", "--url", "h:1")],
)
def test_stand_in_is_refused_where_it_would_mislead(root, cli, arguments):
    Path("ref.py").write_text("def f(): return abs\n")
    result = cli(*arguments, "--reference", "ref.py:f", "--stand-in", "plan=source.onnx")
    assert (result.code, "--stand-in" in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("name", "called"),
    [
        ('"net_a"', ["net_a"]),
        ('f"net_{feed}"', ["net_a", "net_b"]),
        ('"middle"', ["middle", "net_b"]),
        ("os.environ['NET']", ["middle", "net_a", "net_b"]),
    ],
)
def test_neighbours_that_a_script_may_call_are_found(root, name, called):
    for each in ("net_a", "net_b"):
        deploy.write_config(root / each, {})
    caller(root, "middle", '"net_b"')
    caller(root, "m", name)
    ensemble(root, "around", "m")
    assert sorted(called_from(ModelFolder(root, "m"))) == called


@pytest.mark.slow
def test_script_reaches_a_neighbour_through_another(root):
    script(root, "2 * x", [4], instance_group=[{"kind": "KIND_GPU"}])
    caller(root, "middle", '"m"')
    caller(root, "front", '"mid" + "dle"')
    report = validate("front")
    assert report.verdict == "pass", str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("open('/no-such-image-folder/words.json')", "no part of the repository"),
        ("raise ConnectionError('no route')", "downloads something"),
        ("raise AssertionError('Torch not compiled with CUDA enabled')", "needs a GPU"),
    ],
    ids=["file", "download", "cuda"],
)
def test_script_that_needs_what_this_machine_lacks_is_no_fault(root, line, advice):
    method = f"def initialize(self, arguments):\n    {line}"
    deploy.python_model(root, None, method, name="m", input=X, output=OUTPUT)
    with pytest.raises(tritonproof.EnvironmentProblem, match=advice):
        validate("m")


@pytest.mark.slow
def test_script_that_does_not_load_is_not_blamed_on_another_steps_file(root):
    method = "def initialize(self, arguments):\n    open(HERE / 'absent')"
    deploy.python_model(root, None, method, name="m", input=X, output=OUTPUT)
    # The graph declares an open axis, which ONNX Runtime finds to be fixed.
    graph = "g (float[n, 4] output) => (float[n, k] y) { y = Neg(output) }"
    deploy.write_config(root / "net", {"backend": "onnxruntime"})
    onnx.save(onnx.parser.parse_model(f"{HEADER} {graph}"), root / "net/1/model.onnx")
    steps = [deploy.step("m", ["x"], ["output"]), deploy.step("net", ["output"], ["y"])]
    config = {"platform": "ensemble", "input": X, "output": deploy.entries(["y"], "FP32", [4])}
    config |= {"max_batch_size": 4, "ensemble_scheduling": {"step": steps}}
    deploy.write_config(root / "whole", config)
    report = validate("whole")
    assert (report.verdict, report.diagnosis["stage"]) == ("fail", "unknown"), str(report)
    assert "FileNotFoundError" in report.summary
