"""The reference on a real GPU, and the tolerances against that GPU's own arithmetic."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers

import tritonproof
from tritonproof.core.precisions import PRECISIONS
from tritonproof.models.flat_module import FlatModule
from tritonproof.runners.torch_runner import TorchRunner, as_tensors

pytestmark = pytest.mark.gpu


def bert(random):
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=500, initializer_range=1 / 16, **sizes)
    return transformers.BertForMaskedLM(config), {"input_ids": random.integers(500, size=(4, 64))}


def resnet(random):
    config = transformers.ResNetConfig(depths=[2, 2], hidden_sizes=[64, 128], num_labels=10)
    pixels = random.normal(size=(4, 3, 64, 64)).astype(np.float32)
    return transformers.ResNetForImageClassification(config), {"pixel_values": pixels}


def layer(module, *shape):
    return lambda random: (module(), {"input": random.normal(size=shape).astype(np.float32)})


MODELS = {
    "bert": bert,
    "resnet": resnet,
    "lstm": layer(lambda: torch.nn.LSTM(128, 128, batch_first=True), 8, 16, 128),
    "conv3d": layer(lambda: torch.nn.Conv3d(32, 32, 3), 4, 32, 8, 8, 8),
    "transposed": layer(lambda: torch.nn.ConvTranspose2d(64, 64, 3), 4, 64, 16, 16),
}


class Trial:
    def __init__(self, build):
        torch.manual_seed(0)
        self.module, self.inputs = build(np.random.default_rng(0))
        self.exact = self.reference("fp64", "cpu")

    def copy(self):
        return FlatModule(deepcopy(self.module), by_position=False).eval()

    def reference(self, precision, device):
        outputs = TorchRunner(self.copy, None, precision, device).run(self.inputs)
        return next(iter(outputs.values()))

    def on_hardware(self):
        with torch.inference_mode():
            outputs = self.copy().cuda()(**as_tensors(self.inputs, "fp32", "cuda"))
        return next(iter(outputs.values())).cpu().numpy()

    def share_of_tolerance(self, values, name, device="cpu"):
        precision = PRECISIONS[name]
        rough, fine = (self.reference(each, device) for each in (precision.rough, precision.fine))
        allowed = precision.allowed(np.abs(rough - fine).max(), np.abs(self.exact).max())
        share = np.abs(values - self.exact).max() / allowed
        print(f"{name} on {device}: {share:.3f} of the tolerance")
        return share


@pytest.fixture(params=MODELS)
def trial(request, tf32_everywhere):
    return Trial(MODELS[request.param])


def test_reference_on_a_gpu_computes_true_fp32(trial):
    assert trial.share_of_tolerance(trial.reference("fp32", "cuda"), "fp32") < 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_real_tf32_fails_as_fp32_and_passes_as_tf32(trial, device):
    served = trial.on_hardware()
    assert trial.share_of_tolerance(served, "fp32", device) > 1
    assert trial.share_of_tolerance(served, "tf32", device) < 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_real_half_precision_is_within_the_tolerance_from_a_cpu(trial, precision):
    assert trial.share_of_tolerance(trial.reference(precision, "cuda"), precision) < 1


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("sentiment", "fp32"),
        ("sentiment", "tf32"),
        ("sentiment", "fp16"),
        ("sentiment", "int8"),
        ("embedder", "fp32"),
        ("resnet", "fp32"),
        ("llama", "fp32"),
        ("t5", "fp32"),
    ],
)
def test_check_with_the_reference_on_a_gpu_tells_right_from_wrong(workshop, kind, precision):
    options = {"device": "cuda", "margin": 0.5} if precision == "int8" else {"device": "cuda"}
    report = tritonproof.check(workshop.tiny(kind), name="m", precision=precision, **options)
    assert report.verdict == "pass", report.summary
    assert report.to_dict()["reference"]["device"] == "cuda"
    other = tritonproof.validate("m", reference=workshop.tiny(kind, seed=1), **options)
    assert other.verdict == "fail"
