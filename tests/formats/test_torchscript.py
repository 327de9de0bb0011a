"""A TorchScript file tells a wrong export from wrong serving.

The embedded Triton has no PyTorch, so a NumPy script serves what the file would.
"""

import shutil
import zipfile

import numpy as np
import pytest
import torch

import tritonproof
from tests.support import deployments as deploy
from tests.support.modules import normal, script
from tests.support.stock import stock_triton
from tritonproof.errors import LoadRefused
from tritonproof.formats.torchscript import torchscript_artifacts
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.tensors import Signature, TensorInfo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return self.scale * x


class Pair(torch.nn.Module):
    def forward(self, first, second):
        return first - second, first * second


def save(module, root, name="m"):
    (root / name / "1").mkdir(parents=True, exist_ok=True)
    torch.jit.trace(module, (torch.ones(2, 4),) * (module.forward.__code__.co_argcount - 1)).save(
        root / name / "1/model.pt"
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server that triples, where the reference doubles."""
    root = tmp_path_factory.mktemp("served")
    script(root, "3 * x", [4])
    with stock_triton(root) as server:
        yield server


def diagnose(served, root, **options):
    options |= {"url": served.url, "repository": root, "example_inputs": normal(8, 4)}
    return tritonproof.validate("m", reference=Scaled(2), **options).diagnosis


@pytest.mark.parametrize("backend", ["pytorch", "python"])
@pytest.mark.parametrize(("scale", "stage"), [(3, "export"), (2, "serving")])
def test_stage_follows_from_the_file(served, root, backend, scale, stage):
    save(Scaled(scale), root)
    deploy.write_config(
        root / "m", ModelFolder(served.repository, "m").config() | {"backend": backend}
    )
    found = diagnose(served, root, trust_remote_code=True)
    assert (found["stage"], "m/1/model.pt" in found["reason"]) == (stage, True)


def test_file_is_not_run_here_for_a_remote_server_unless_it_is_trusted(served, root):
    shutil.copytree(served.repository, root)
    save(Scaled(3), root)
    assert diagnose(served, root)["stage"] == "unknown"


def test_wrapped_file_that_takes_other_inputs_is_not_blamed(served, root):
    shutil.copytree(served.repository, root)
    save(Pair(), root)
    assert diagnose(served, root, trust_remote_code=True)["stage"] == "unknown"


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(("second", "first"), ("minus", "times")), (("b__1", "a__0"), ("o__0", "p__1"))],
)
def test_tensors_are_placed_as_triton_places_them(root, inputs, outputs):
    save(Pair(), root)
    deploy.write_config(root / "m", {"platform": "pytorch_libtorch"})
    [artifact] = torchscript_artifacts(ModelFolder(root, "m"), 1)
    sides = (tuple(TensorInfo(name, "FP32", (1,)) for name in side) for side in (inputs, outputs))
    given = artifact.load(Signature(*sides)).run(
        dict(zip(inputs, np.float32([[2], [5]]), strict=True))
    )
    assert [given[name].item() for name in outputs] == [3, 10]


def test_damaged_file_is_refused(root):
    (root / "m/1").mkdir(parents=True)
    with zipfile.ZipFile(root / "m/1/model.pt", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    [artifact] = torchscript_artifacts(ModelFolder(root, "m"), 1)
    with pytest.raises(LoadRefused):
        artifact.load(Signature((), ()))


@pytest.mark.usefixtures("in_process")
def test_file_does_not_judge_a_quantised_server(root):
    script(root, "2 * x", [4])
    save(Scaled(3), root)
    options = {"example_inputs": normal(8, 4), "precision": "int8", "margin": 0.5}
    report = tritonproof.validate("m", reference=Scaled(2), **options)
    assert (report.verdict != "fail", "with no file at hand" in str(report)) == (True, True), report
