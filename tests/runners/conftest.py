import pytest


@pytest.fixture
def tf32_everywhere():
    """Turns TF32 on for every kind of layer, as a user's code may, and gives those backends."""
    import torch

    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32"
    yield backends
    for backend, setting in zip(backends, before, strict=True):
        backend.fp32_precision = setting
