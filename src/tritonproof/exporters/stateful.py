"""Export a module that takes one step and its state, with Triton keeping that state."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH
from tritonproof.errors import InputError, did_you_mean
from tritonproof.exporters import Serving
from tritonproof.exporters.onnx_config import onnx_config
from tritonproof.exporters.onnx_tracing import LIBRARIES, Tracer
from tritonproof.exporters.pipeline import plan_for
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, read_signature
from tritonproof.references.callables import state_output
from tritonproof.spec import Spec
from tritonproof.spec.loading import merged
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.model_task import ExportableTask
from tritonproof.tasks.module.task import ModuleTask
from tritonproof.tensors import Array, Signature, TensorInfo

# Triton's own default drops a sequence after one second, which a pause in a stream may exceed.
_IDLE_MICROSECONDS = 60_000_000


class StatefulExporter:
    """Traces one step to ONNX, and derives a sequence batcher with implicit state.

    Triton would read an initial state from a file that all versions share. So it starts each state
    at zeros, and the graph puts any other initial value in their place at a sequence's start.
    """

    libraries: tuple[str, ...] = LIBRARIES
    method: str | None = None

    def __init__(self, spec: Spec, task: ExportableTask) -> None:
        if not isinstance(task, ModuleTask):
            raise spec.mistake("state", "only a plain torch module is exported with state.")
        task.require_exportable()
        self._spec = spec
        self._task = task
        self._tracer = Tracer(spec)
        self._device = plan_for(spec, task).devices[0]
        self.precision = self._tracer.precision

        first = task.sample_examples()[0].arrays
        for name in sorted(spec.state.keys() - first.keys()):
            hint = did_you_mean(name, first)
            raise spec.mistake(f"state.{name}", f"the module has no input '{name}'. {hint}")
        if first.keys() == spec.state.keys():
            raise spec.mistake(
                "state", "every input is state, and a request needs one that is not."
            )
        self._initial = {name: first[name] for name in first if name in spec.state}
        given = task.outputs_for({name: row[None] for name, row in first.items()})
        self._sources = {
            name: state_output(name, spec.state[name], given) for name in self._initial
        }
        # Triton's states have an axis besides the batch, so a lone number gets one of size 1.
        self._scalars = [name for name, row in self._initial.items() if not row.ndim]
        self._grows = self._check_shapes(given)
        # An output that is state may be all that the module gives, as with a plain RNN cell.
        self._outputs = [name for name in given if name not in self._sources.values()] or [*given]

        # Triton pairs states by sorting both sides' names, and a prefix keeps their order.
        taken = {*first, *self._outputs}
        prefix = _unused("next_", taken, self._initial)
        self._next = {name: prefix + name for name in self._initial}
        starts_at_zero = not any(array.any() for array in self._initial.values())
        self._start = None if starts_at_zero else _unused("sequence_start", taken, [""])
        ports = [(port.name, port.axes) for port in (*task.inputs, *task.outputs)]
        self.settings = self._tracer.settings | {"ports": ports, "state": self._sources}

    @staticmethod
    def preflight(spec: Spec) -> None:
        Tracer(spec)
        if spec.pipeline.is_staged:
            raise spec.mistake("state", "a model with state is not cut up. Leave out the stages.")
        if standard_of(spec).precision().quantised:
            raise spec.mistake(
                "precision",
                "in int8, a sequence's answers would depend on the others in its batch. Export a "
                "model with state as fp32 or fp16.",
            )
        if spec.triton_config.get("max_batch_size") == 0:
            raise spec.mistake(
                "triton_config.max_batch_size",
                "a model with state has a batch axis. For one sequence at a time, give 1.",
            )

    def write(self, files: Path) -> None:
        example = self._task.export_example()
        axes = {port.name: port.axes for port in self._task.inputs}
        for name in self._scalars:
            example[name] = example[name][:, None]
            axes[name] = (BATCH, 1)
        if self._start:
            rows = len(next(iter(example.values())))
            example[self._start] = np.zeros((rows, 1), np.int32)
            axes[self._start] = (BATCH, 1)
        module = self._task.take("eager", self.precision)
        outputs = [*self._outputs, *self._next.values()]
        model = self._tracer.trace(module, self._step, example, axes, outputs)
        self._tracer.save(model, files / DEFAULT_FILE)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        graph = read_signature(files / DEFAULT_FILE)
        hidden = {*self._next, *self._next.values(), self._start}
        inputs, outputs = (
            tuple(info for info in side if info.name not in hidden)
            for side in (graph.inputs, graph.outputs)
        )
        # Triton would put states of unlike sizes into one batch.
        rows = overrides.get("max_batch_size", 1 if self._grows else configs.DEFAULT_MAX_BATCH_SIZE)
        batcher: configs.Config = {
            "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
            "state": [self._state(info) for info in graph.inputs if info.name in self._next],
        }
        if "direct" not in (overrides.get("sequence_batching") or {}):
            slots = max(rows, configs.DEFAULT_MAX_BATCH_SIZE)
            batcher["oldest"] = {"max_candidate_sequences": slots}
        if self._start:
            control = {"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [0, 1]}
            batcher["control_input"] = [{"name": self._start, "control": [control]}]
        own = merged({"max_batch_size": rows, "sequence_batching": batcher}, overrides)
        signature = Signature(inputs, outputs)
        return Serving(onnx_config(self._spec, self.precision, name, signature, own, self._device))

    def _check_shapes(self, given: Mapping[str, Array]) -> bool:
        """Refuse a state that cannot be fed back, and say whether any may change its size."""
        grows = False
        for port in (port for port in self._task.inputs if port.name in self._sources):
            shape = given[self._sources[port.name]].shape[1:]
            axes = port.axes[1:]
            pairs = zip(axes, shape, strict=False)
            if len(axes) != len(shape) or any(isinstance(a, int) and a != n for a, n in pairs):
                raise InputError(
                    f"state.{port.name}: the input has rows of the shape {list(axes)}, and the "
                    f"output '{self._sources[port.name]}' of {list(shape)}. Name another output, "
                    "or list the axis that grows in 'dynamic_axes'."
                )
            grows |= any(isinstance(axis, str) for axis in axes)
        return grows

    def _step(self, module: Any, tensors: dict[str, Any]) -> list[Any]:
        tensors |= {name: tensors[name][:, 0] for name in self._scalars}
        if self._start:
            starts = tensors.pop(self._start) != 0
            tensors |= {n: _started(tensors[n], a, starts) for n, a in self._initial.items()}
        result = module(**tensors)
        # One tensor may be both an output and a state, and needs a name as each.
        states = {n: result[o].to(tensors[n].dtype, copy=True) for n, o in self._sources.items()}
        states |= {name: states[name][:, None] for name in self._scalars}
        return [*(result[name] for name in self._outputs), *states.values()]

    def _state(self, info: TensorInfo) -> configs.Config:
        kind = {"data_type": f"TYPE_{info.datatype}"}
        first = list(self._initial[info.name].shape) or [1]
        return kind | {
            "input_name": info.name,
            "output_name": self._next[info.name],
            "dims": list(info.shape[1:]),
            "initial_state": [kind | {"name": "zeros", "dims": first, "zero_data": True}],
        }


def _started(state: Any, initial: Array, starts: Any) -> Any:
    """Return the state, with the initial value in each row that starts a sequence."""
    import torch

    if not initial.any():
        return state
    value = torch.tensor(initial[None], dtype=state.dtype)
    sizes = zip(value.shape[:0:-1], state.shape[:0:-1], strict=True)
    # A state that has grown is past its start, so the padding is never chosen.
    if padding := [size for own, now in sizes for size in (0, now - own)]:
        value = torch.nn.functional.pad(value, padding)
    return torch.where(starts.reshape(-1, *[1] * initial.ndim), value, state)


def _unused(prefix: str, taken: Collection[str], endings: Collection[str]) -> str:
    """Lengthen the prefix until it makes, with each ending, a name that is not taken."""
    while any(prefix + ending in taken for ending in endings):
        prefix += "state_"
    return prefix
