import pytest
import torch

import tritonproof
from tests.support import sequences
from tritonproof import InputError
from tritonproof.model_repository import config as configs
from tritonproof.triton.config_fields import crossed_states, names_of, state_pairs


class Tracker(torch.nn.Module):
    """Its states' names sort in another order once they get a suffix, and one is a lone number."""

    def forward(self, x, h, h2, steps):
        h, h2 = (x + 0.5 * h).tanh(), 0.9 * h2 - h
        return {"next_h": h * steps[:, None] + h2, "h": h, "h2": h2, "steps": steps + 1}


class Cell(torch.nn.Module):
    """Its one output is its state."""

    def forward(self, x, h):
        return (x + h).tanh()


class Memory(torch.nn.Module):
    """Its state grows by a row with each step."""

    def forward(self, x, past):
        past = torch.cat([past, x[:, None]], 1)
        return past.mean(1), past


X = torch.linspace(-1, 1, 12).reshape(4, 3)
SMALL = {"limits": {"max_length": 6, "max_batch_size": 3}, "concurrency": 3}
MODELS = {
    "tracker": {
        "model": Tracker(),
        "example_inputs": {"x": X, "h": X + 1, "h2": 0 * X, "steps": torch.arange(2, 6)},
        "state": {"h": "h", "h2": "h2", "steps": "steps"},
    },
    "cell": {"model": Cell(), "example_inputs": (X, 0 * X), "state": {"h": "output"}},
    "memory": {
        "model": Memory(),
        "example_inputs": (X, X[:, None] + 2),
        "state": {"past": "output_1"},
        "dynamic_axes": {"past": {1: "seen"}},
    },
}


def run(command, kind, **changes):
    options = MODELS[kind] | changes
    return command(options.pop("model"), name="m", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outputs"), [("tracker", ["next_h"]), ("cell", ["output"]), ("memory", ["output_0"])]
)
def test_module_with_state_is_proved_and_published(root, kind, outputs):
    report = run(tritonproof.check, kind, **SMALL)
    assert (report.verdict, report.published) == ("pass", True), report.summary
    config = configs.read(root / "m")
    assert (names_of(config, "input"), names_of(config, "output")) == (["x"], outputs)
    assert state_pairs(config).keys() == MODELS[kind]["state"].keys()
    assert "oldest" in config["sequence_batching"]
    assert not list(crossed_states(config))


@pytest.mark.slow
def test_initial_state_belongs_to_the_version(root):
    run(tritonproof.export, "cell", example_inputs=(X, X))
    report = tritonproof.validate(
        "m", reference=Cell(), example_inputs=(X, -X), state=MODELS["cell"]["state"], **SMALL
    )
    assert report.verdict == "fail"
    assert {path.name for path in (root / "m").iterdir()} == {"1", "config.pbtxt"}


@pytest.mark.slow
def test_half_precision_and_the_users_own_batcher_are_kept(root):
    batcher = {"direct": {}, "max_sequence_idle_microseconds": 9_000_000}
    report = tritonproof.check(
        sequences.OPTIONS["reference"],
        name="m",
        state=sequences.STATE,
        precision="fp16",
        triton_config={"max_batch_size": 2, "sequence_batching": batcher},
        **SMALL,
    )
    assert report.verdict == "pass", report.summary
    served = configs.read(root / "m")["sequence_batching"]
    assert served.keys() == {"direct", "max_sequence_idle_microseconds", "state"}
    assert {state["data_type"] for state in served["state"]} == {"TYPE_FP16"}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("cell", {"state": {"hh": "output"}}, "no input 'hh'. Did you mean 'h'"),
        ("cell", {"state": {"h": "outptu"}}, "no output 'outptu'. Did you mean 'output'"),
        ("cell", {"state": {"h": "output", "x": "output"}}, "every input is state"),
        ("cell", {"stages": 2}, "Leave out the stages"),
        ("cell", {"precision": "int8"}, "as fp32 or fp16"),
        ("cell", {"format": "popef"}, "exported to ONNX"),
        ("cell", {"triton_config": {"max_batch_size": 0}}, "give 1"),
        ("memory", {"dynamic_axes": {}}, r"\[1, 3\], and the output 'output_1' of \[2, 3\]"),
    ],
)
def test_state_that_cannot_be_served_is_refused_before_the_export(root, kind, changes, message):
    with pytest.raises(InputError, match=message):
        run(tritonproof.export, kind, **changes)
    assert not root.exists()
