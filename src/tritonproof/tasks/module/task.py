"""The task of a module that is no transformers model: its outputs are all there is to compare."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.data.records import Record, plain_name
from tritonproof.errors import InputError, RequestFailed, did_you_mean
from tritonproof.models.flat_module import Flat
from tritonproof.models.module_source import ModuleSource
from tritonproof.runners.binding import BATCH, Binding, Port
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.base import Codec, Random, TensorTask
from tritonproof.tasks.module import probes
from tritonproof.tensors import DYNAMIC, Array, Arrays, Capacity, row_count


@dataclass(frozen=True)
class ArrayRow:
    id: str
    arrays: Arrays
    labelled: bool = False

    @property
    def cluster(self) -> str:
        return self.id

    @property
    def summary(self) -> str:
        return f"row {self.id}"


@dataclass(frozen=True)
class Outputs:
    shapes: str
    values: list[Array]

    def __str__(self) -> str:
        return self.shapes


class ModuleTask(TensorTask):
    name = "module"
    quality_metric = "closeness"

    checkpoint: ModuleSource

    def __init__(self, checkpoint: ModuleSource, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec
        self._examples, self._by_position = checkpoint.arrays(spec)
        self.columns = tuple(map(plain_name, self._examples))
        if spec.task_options:
            raise spec.mistake("task_options", "a torch module has no options. Leave them out.")
        for name in spec.dynamic_axes.keys() - self._examples.keys():
            hint = did_you_mean(name, self._examples)
            raise spec.mistake(f"dynamic_axes.{name}", f"there is no input '{name}'. {hint}")
        self.inputs = tuple(self._input(name, array) for name, array in self._examples.items())
        self._runner = TorchRunner(self.load, None, "fp32", "cpu")
        self.outputs = self._find_outputs()
        if not any(map(np.ptp, (array.astype(float) for array in self._examples.values()))):
            checkpoint.warnings.append(
                "The example inputs are constant, so probes cannot vary them."
            )

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return Flat(copy.deepcopy(self.checkpoint.module), self._by_position)

    def skeleton(self) -> Any:
        return Flat(self.checkpoint.module, self._by_position)

    def export_example(self) -> Arrays:
        # torch takes a size of 1 for a constant.
        sizes = probes.axis_sizes(self.inputs, self._examples)
        return self._shaped(3, {axis: max(size, 2) for axis, size in sizes.items()})

    def read_examples(self, records: Iterable[Record]) -> Sequence[ArrayRow]:
        return [self._row(record, number) for number, record in enumerate(records, 1)]

    def sample_examples(self) -> Sequence[ArrayRow]:
        return _rows_of(self._examples)

    def generated_examples(self, count: int, random: Random) -> Sequence[ArrayRow]:
        sizes = probes.axis_sizes(self.inputs, self._examples)
        accepted = {axis: [size] for axis, size in sizes.items()}
        space = probes.ModuleSpace(self.inputs, self._examples, accepted, Capacity(count), random)
        return _rows_of(space.batch(count, 1))

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        capacity = binding.capacity.within(self._spec.limits.max_batch_size)
        served = {name: info.shape for name, info in binding.inputs.items()}
        fixed = {
            axis: size
            for port in self.inputs
            for axis, size in zip(port.axes, served[port.name], strict=False)
            if size != DYNAMIC
        }
        accepted = {
            axis: [fixed[axis]] if axis in fixed else self._accepted_sizes(axis, size)
            for axis, size in probes.axis_sizes(self.inputs, self._examples).items()
        }
        self._runner.release()
        return ArrayCodec(
            capacity,
            lambda row: row.arrays,
            _prediction,
            lambda random: probes.ModuleSpace(
                self.inputs, self._examples, accepted, capacity, random
            ),
            lambda inputs: max(probes.axis_sizes(self.inputs, inputs).values(), default=1),
            "elements",
        )

    def agreement(
        self, examples: Sequence[ArrayRow], ours: Sequence[Outputs], theirs: Sequence[Outputs]
    ) -> dict[str, list[float]]:
        def closeness(one: Array, other: Array) -> float:
            if one.shape != other.shape:
                return 0.0
            error = np.linalg.norm(one - other) / max(float(np.linalg.norm(one)), 1e-30)
            return float(np.nan_to_num(1 - error).clip(0))

        pairs = (zip(a.values, b.values, strict=False) for a, b in zip(ours, theirs, strict=True))
        return {"closeness": [min(closeness(*pair) for pair in each) for each in pairs]}

    def _input(self, name: str, array: Array) -> Port:
        named = {axis: word for axis, word in self._spec.dynamic_axes.get(name, {}).items() if axis}
        if max(named, default=0) >= array.ndim or BATCH in named.values():
            raise self._spec.mistake(
                f"dynamic_axes.{name}",
                f"'{name}' has axes 0 to {array.ndim - 1}, and only the first is the batch.",
            )
        axes = (BATCH, *(named.get(axis, size) for axis, size in enumerate(array.shape) if axis))
        if array.dtype.kind == "f":
            return Port(name, "float", axes=axes)
        return Port(name, "integer", int(array.max()), axes=axes)

    def _find_outputs(self) -> tuple[Port, ...]:
        label = self.checkpoint.label
        try:
            runs = {rows: self._runner.run(self._shaped(rows, {})) for rows in (2, 3)}
        except RequestFailed as error:
            raise InputError(
                f"{label} fails on its example inputs ({', '.join(self._examples)}): {error}. "
                "Check their names, shapes and types, and that the first axis is the batch."
            ) from error
        if not runs[2]:
            raise InputError(f"{label} returns no tensor. Return tensors, or containers of them.")
        for rows, outputs in runs.items():
            for name, array in outputs.items():
                if array.shape[:1] != (rows,):
                    raise InputError(
                        f"The output '{name}' has the shape {list(array.shape)} for {rows} rows. "
                        "Triton needs the batch first: wrap the module to move or drop that output."
                    )
        return tuple(
            Port(
                name,
                "float" if array.dtype.kind == "f" else "integer",
                axes=(BATCH, *(f"{name}_{axis}" for axis in range(1, array.ndim))),
            )
            for name, array in runs[2].items()
        )

    def _accepted_sizes(self, axis: str, usual: int) -> list[int]:
        """Only the module can tell how short or long its inputs may be."""
        limits = self._spec.limits
        longest = limits.max_length or max(2 * usual, min(8 * usual, 513))
        edges = (2**power + step for power in range(14) for step in (0, 1))
        sizes = {limits.min_length, usual - 1, usual, usual + 1, longest, *edges}
        accepted = []
        for size in sorted(n for n in sizes if limits.min_length <= n <= longest):
            try:
                outputs = self._runner.run(self._shaped(1, {axis: size}))
            except RequestFailed:
                continue
            accepted += [size] if all(np.isfinite(a).all() for a in outputs.values()) else []
        return accepted or [usual]

    def _shaped(self, rows: int, sizes: probes.Sizes) -> Arrays:
        picks = [row % row_count(self._examples) for row in range(rows)]
        return probes.resized(self.inputs, self._examples, picks, sizes)

    def _row(self, record: Record, number: int) -> ArrayRow:
        arrays = {}
        for index, port in enumerate(self.inputs):
            value = record.value(plain_name(port.name), f"arr_{index}")
            try:
                exact = np.asarray("?" if value is None else value, np.float64)
                array = exact.astype(self._examples[port.name].dtype)
                if port.kind == "integer" and not np.array_equal(array, exact):
                    raise ValueError
                sizes = zip(port.axes[1:], array.shape, strict=True)
                if any(isinstance(ours, int) and ours != theirs for ours, theirs in sizes):
                    raise ValueError
            except (ValueError, TypeError, OverflowError):
                raise record.mistake(
                    f"'{port.name}' must be {port.kind}s of the shape {list(port.axes[1:])}."
                ) from None
            arrays[port.name] = array
        return ArrayRow(record.identifier(number), arrays)


def _rows_of(arrays: Arrays) -> list[ArrayRow]:
    return [
        ArrayRow(str(row + 1), {name: array[row] for name, array in arrays.items()})
        for row in range(row_count(arrays))
    ]


def _prediction(outputs: Arrays) -> Outputs:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
    # A sample, so that memory does not grow with the data's tensors.
    return Outputs(
        shapes, [np.ravel(a)[:: a.size // 512 + 1].astype(np.float32) for a in outputs.values()]
    )
