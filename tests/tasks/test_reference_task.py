"""A caller's own reference keeps its mode, and a factory's is put in eval mode."""

from pathlib import Path

import torch

from tritonproof.models.module_source import ModuleSource
from tritonproof.spec.loading import load_spec
from tritonproof.tasks.reference_task import open_reference_task


def test_loaded_reference_stays_in_training_mode():
    module = torch.nn.Linear(2, 2).train()
    open_reference_task(load_spec(None, {}), ModuleSource(module, torch.ones(2, 2), "net"))
    assert module.training


def test_factorys_reference_is_put_in_eval_mode():
    Path("net.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Linear(2, 2), torch.ones(2, 2)"
    )
    assert not open_reference_task(load_spec("net.py:build", {})).checkpoint.module.training
