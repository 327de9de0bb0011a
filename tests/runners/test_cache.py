import shutil

import numpy as np
import pytest

from tritonproof.core.reference_cache import CachedRunner, OutputStore
from tritonproof.references.judges import Judge
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.validation.tensors.reference import model_runner

ROW = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.ones((1, 3), np.int64)}


class Counter:
    runs = 0

    def run(self, inputs):
        self.runs += 1
        return {"y": np.full(10_000, inputs["x"].sum())}


def test_least_recently_used_outputs_go_past_the_bound(tmp_path):
    inner, store = Counter(), OutputStore(tmp_path / "store", max_bytes=400_000)
    runner = CachedRunner(inner, store, "model")
    for number in range(1, 30):
        assert runner.run({"x": np.array([number])})["y"][0] == number
        runner.run({"x": np.array([0])})
    assert inner.runs == 30
    assert (tmp_path / "store").stat().st_size < 600_000
    runner.run({"x": np.array([1])})
    assert inner.runs == 31
    store.close()


def test_damaged_cache_costs_only_time(tmp_path):
    (tmp_path / "store").write_bytes(b"not a database" * 100)
    store = OutputStore(tmp_path / "store", None)
    assert CachedRunner(Counter(), store, "model").run({"x": np.array([4])})["y"][0] == 4
    store.close()


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        ("nothing", 0),
        ("weights", 1),
        ("precision", 1),
        ("override", 1),
        ("no cache", 1),
        ("row", 1),
    ],
)
def test_reference_is_run_again_whenever_it_could_differ(
    workshop, tmp_path, monkeypatch, change, runs
):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path / "cache"))
    model = shutil.copytree(workshop.model(), tmp_path / "model")

    def run(precision="fp32", row=ROW, **options):
        spec = load_spec(model, options)
        with Judge(open_task(spec)).reference(spec) as reference:
            model_runner(reference, ["start_logits"], precision).run(row)

    run()
    calls, real = [], TorchRunner.run
    monkeypatch.setattr(TorchRunner, "run", lambda *a, **k: calls.append(a) or real(*a, **k))
    if change == "weights":
        shutil.copy(workshop.model(seed=1) / "model.safetensors", model)
    run(
        **{
            "precision": {"precision": "fp64"},
            "override": {"config_overrides": {"hidden_act": "relu"}},
            "no cache": {"cache": False},
            "row": {"row": {name: array.T for name, array in ROW.items()}},
        }.get(change, {})
    )
    assert len(calls) == runs
