"""The emulation of TF32, which must reach every kind of layer that a GPU runs in TF32."""

import numpy as np
import pytest
import torch

from tritonproof.models.flat_module import FlatModule
from tritonproof.runners.torch_modes import without_hardware_tf32
from tritonproof.runners.torch_runner import TorchRunner


@pytest.mark.parametrize(
    ("layer", "arguments", "shape"),
    [
        ("Linear", (16, 16), (4, 16)),
        ("Conv1d", (8, 8, 3), (2, 8, 6)),
        ("Conv2d", (8, 8, 3), (2, 8, 6, 6)),
        ("Conv3d", (8, 8, 3), (2, 8, 4, 4, 4)),
        ("ConvTranspose1d", (8, 8, 3), (2, 8, 6)),
        ("ConvTranspose2d", (8, 8, 3), (2, 8, 6, 6)),
        ("ConvTranspose3d", (8, 8, 3), (2, 8, 4, 4, 4)),
        ("RNN", (16, 16), (5, 2, 16)),
        ("GRU", (16, 16), (5, 2, 16)),
        ("LSTM", (16, 16), (5, 2, 16)),
    ],
)
def test_emulated_tf32_rounds_to_ten_bits(layer, arguments, shape):
    torch.manual_seed(0)
    module = FlatModule(getattr(torch.nn, layer)(*arguments), by_position=True).eval()
    inputs = {"input": torch.randn(shape).numpy()}
    fine, rough = (
        next(iter(TorchRunner(lambda: module, None, precision, "cpu").run(inputs).values()))
        for precision in ("fp32", "tf32")
    )
    assert 2**-15 < np.abs(rough - fine).max() / np.abs(fine).max() < 2**-9


def test_hardware_tf32_is_turned_off_for_every_kind_of_layer_and_restored(tf32_everywhere):
    with without_hardware_tf32():
        assert {backend.fp32_precision for backend in tf32_everywhere} == {"ieee"}
    assert {backend.fp32_precision for backend in tf32_everywhere} == {"tf32"}
