from pathlib import Path

import numpy as np
import pytest
import torch

import tritonproof
from tritonproof import InputError
from tritonproof.models.module_source import ModuleSource
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task

FACTORY = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(2, 4, 3)

    def forward(self, signal, gain):
        steps = self.conv(signal) * gain[:, None, None] * {scale}
        return {{"steps": steps, "summary": (steps.mean((1, 2)), steps.mean(2).argmax(1))}}
"""


def test_object_goes_to_a_passed_report_in_five_lines(root):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 3))
    report = tritonproof.check(model, example_inputs=torch.randn(4, 8))
    report.assert_passed()
    assert (report.name, report.examples, model.training) == ("sequential", 4, True)


def test_factory_with_dynamic_axes_and_nested_outputs(root, cli):
    Path("nets.py").write_text(FACTORY.format(scale=1))
    random = np.random.default_rng(0)
    np.savez("inputs.npz", signal=random.normal(size=(5, 2, 20)), gain=random.normal(size=5))
    Path("s.yaml").write_text(
        "name: m\nmodel: nets:Net\nexample_inputs: inputs.npz\ndynamic_axes: {signal: {2: time}}"
    )
    report = tritonproof.check("s.yaml")
    assert list(report.tolerances) == ["steps", "summary_0", "summary_1"], str(report)
    assert (report.verdict, 'from "time 3" to "time 160"' in str(report.checks)) == ("pass", True)

    assert "To run it, name it with --reference" in cli("validate", "m").err
    Path("nets.py").write_text(FACTORY.format(scale="(1 if signal.shape[2] < 40 else 1.01)"))
    result = cli("validate", "m", "--reference", "nets:Net")
    assert (result.code, "Only past" in result.out) == (1, True), result


def test_named_inputs_go_by_name_and_tables_can_hold_them():
    class Net(torch.nn.Module):
        def forward(self, x, y, *rest):
            return x - y

    Path("d.csv").write_text('x,y\n"[5, 1]","[2, 1]"\n')
    spec = load_spec(None, {"data": "d.csv"})
    task = open_task(spec, ModuleSource(Net(), {"y": [[0, 1]], "x": [[3, 4]]}, "net"))
    [row] = load_examples(task, spec)
    assert task.load()(**{name: torch.tensor(a) for name, a in row.arrays.items()})[
        "output"
    ].tolist() == [3, 0]
    Path("d.csv").write_text('x,y\n"[5, 1.7]","[2, 1]"\n')
    with pytest.raises(InputError, match="'x' must be integers"):
        load_examples(task, spec)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.nn.Linear(2, 2), {}, "needs example inputs"),
        (
            torch.nn.Linear(2, 2),
            {"example_inputs": torch.ones(1, 3)},
            "fails on its example inputs",
        ),
        (torch.nn.Flatten(0), {"example_inputs": torch.ones(1, 3)}, "needs the batch first"),
        (
            torch.nn.ReLU(),
            {"example_inputs": torch.ones(1, 3), "dynamic_axes": {"inpt": {1: "n"}}},
            "Did you mean 'input'",
        ),
        ("no_such_package:make", {}, "No module named"),
        ("builtins:dict", {}, "returned a dict"),
    ],
)
def test_unusable_module_is_refused(root, model, options, message):
    with pytest.raises(InputError, match=message):
        tritonproof.check(model, **options)
    assert not root.exists()
