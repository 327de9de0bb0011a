"""A caller's own reference keeps its mode, and a factory's is put in eval mode."""

from pathlib import Path

import torch

from tritonproof.models.module_source import ModuleSource
from tritonproof.references.judges import open_judge
from tritonproof.spec.loading import load_spec


def test_loaded_reference_stays_in_training_mode():
    module = torch.nn.Linear(2, 2).train()
    open_judge(load_spec(None, {}), ModuleSource(module, torch.ones(2, 2), "net"))
    assert module.training


def test_factorys_reference_is_put_in_eval_mode():
    Path("net.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Linear(2, 2), torch.ones(2, 2)"
    )
    assert not open_judge(load_spec("net.py:build", {})).task.checkpoint.module.training
