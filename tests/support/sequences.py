"""A small recurrent model, served with its state in Triton or in a script, and their faults."""

import warnings
from pathlib import Path

import onnx
import torch

from tests.support import deployments as deploy

WIDTH = 4
STATE = {"level": "next_level", "trend": "next_trend"}
# The options with which any of these deployments is validated.
OPTIONS = {"reference": f"{Path(__file__)}:build", "state": STATE}


class Forecaster(torch.nn.Module):
    """Two states of one shape, so that a server can cross them without a complaint."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(2 * WIDTH, WIDTH)
        self.head = torch.nn.Linear(2 * WIDTH, 2)

    def forward(self, reading, level, trend):
        share = self.gate(torch.cat([reading, level], 1)).sigmoid()
        next_level = share * reading + (1 - share) * (level + trend)
        next_trend = 0.8 * trend + 0.2 * (next_level - level).tanh()
        forecast = self.head(torch.cat([next_level, next_trend], 1))
        return {"forecast": forecast, "next_level": next_level, "next_trend": next_trend}


def build():
    """Return the module and its example inputs, whose first row holds the initial state."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = Forecaster().eval()
        readings = torch.randn(8, WIDTH)
    return module, {"reading": readings} | {name: torch.zeros(8, WIDTH) for name in STATE}


def graph(workshop):
    def export(folder):
        module, inputs = build()
        outputs = ["forecast", *STATE.values()]
        folder.mkdir()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                folder / "model.onnx",
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in [*inputs, *outputs]},
                opset_version=17,
                dynamo=False,
            )

    return onnx.load(workshop.once("forecaster", export) / "model.onnx")


_PORTS = {
    "max_batch_size": 3,
    "input": deploy.entries(["reading"], "FP32", [WIDTH]),
    "output": deploy.entries(["forecast"], "FP32", [2]),
    "dynamic_batching": None,
}
# A sequence must outlast a pause on a busy machine.
_IDLE = {"max_sequence_idle_microseconds": 20_000_000}


def in_triton(state=STATE):
    """Return what plants the ONNX file, with its state kept by Triton."""
    kind = {"data_type": "TYPE_FP32", "dims": [WIDTH]}
    zeros = {"initial_state": [kind | {"name": "zeros", "zero_data": True}]}
    states = [{"input_name": a, "output_name": b} | kind | zeros for a, b in state.items()]
    batching = {"sequence_batching": _IDLE | {"state": states}}
    return lambda workshop, root, name: deploy.onnx_model(
        root, graph(workshop), name, **_PORTS, **batching
    )


_KEEPS_STATE = """
def recall(self, key, starts):
    return None if starts else self.state[key]

def keep(self, key, state, steps):
    self.state[key] = (*state, steps)

def forget(self, key):
    del self.state[key]

def key(self, feed):
    return feed["WHO"].item()

def answer(self, feed):
    key, zeros = self.key(feed), np.zeros_like(feed["reading"])
    level, trend, steps = self.recall(key, feed["FIRST"].item()) or (zeros, zeros, 0)
    inputs = {"reading": feed["reading"], "level": level, "trend": trend}
    forecast, *state = self.session.run(None, inputs)
    self.keep(key, state, steps + 1)
    if feed["LAST"].item():
        self.forget(key)
    return {"forecast": forecast}
"""
_CONTROLS = {
    "FIRST": {"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [0, 1]},
    "LAST": {"kind": "CONTROL_SEQUENCE_END", "int32_false_true": [0, 1]},
    "WHO": {"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_UINT64"},
}


def in_script(*methods):
    """Return what plants a script that keeps state by correlation id, with these methods."""
    controls = [{"name": name, "control": [each]} for name, each in _CONTROLS.items()]
    batching = _IDLE | {"oldest": {"max_candidate_sequences": 3}, "control_input": controls}
    return lambda workshop, root, name: deploy.python_model(
        root,
        graph(workshop),
        _KEEPS_STATE,
        *methods,
        name=name,
        sequence_batching=batching,
        **_PORTS,
    )


_IGNORES_START = "def recall(self, key, starts): return self.state.get(key)"

CORRECT_STATEFUL = {"implicit_state": in_triton(), "script_state": in_script()}
STATE_FAULTS = {
    "config_crosses_states": in_triton({"level": "next_trend", "trend": "next_level"}),
    "script_crosses_states": in_script(
        "def keep(self, key, state, steps): self.state[key] = (*state[::-1], steps)"
    ),
    "not_reset_for_a_reused_id": in_script(_IGNORES_START, "def forget(self, key): pass"),
    "leaks_from_an_unfinished_sequence": in_script(_IGNORES_START),
    "lost_after_50_steps": in_script(
        "def keep(self, key, state, steps): self.state[key] = (*state, steps) * (steps < 50)"
    ),
    "one_state_for_all_sequences": in_script(
        "def key(self, feed): return 0", "def forget(self, key): pass"
    ),
}
