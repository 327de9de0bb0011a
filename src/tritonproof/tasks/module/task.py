"""The task of a module that is no transformers model: its outputs are all there is to compare."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.core.names import plain_name
from tritonproof.data.records import PlainExample, Record
from tritonproof.disk_lists import spooled
from tritonproof.errors import InputError, RequestFailed, did_you_mean
from tritonproof.models.flat_module import FlatModule, RowByRow
from tritonproof.models.module_source import ModuleSource
from tritonproof.models.user_code import running
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.codec import Codec, Random
from tritonproof.tasks.edits.arrays import ArrayEditors
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.model_task import ExportableTask
from tritonproof.tasks.module import probes
from tritonproof.tasks.module.domains import Domain, Interval, Unchanged
from tritonproof.tasks.module.inspection import Inspector
from tritonproof.tasks.recorded import Outputs, closeness
from tritonproof.tensors import DYNAMIC, Array, Arrays, Capacity, row_count


@dataclass(frozen=True)
class ArrayRow(PlainExample):
    """An example for a plain module: one row of each input."""

    arrays: Arrays

    @property
    def summary(self) -> str:
        return f"row {self.id}"


class ModuleTask(ExportableTask):
    """Learns a module's inputs and outputs by running it on its example inputs."""

    name = "module"
    quality_metric = "closeness"

    checkpoint: ModuleSource

    def __init__(self, checkpoint: ModuleSource, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec
        self._examples, self._by_position = self._example_arrays()
        self.columns = tuple(map(plain_name, self._examples))
        if spec.task_options:
            raise spec.mistake("task_options", "a torch module has no options. Leave them out.")
        for name in spec.dynamic_axes.keys() - self._examples.keys():
            hint = did_you_mean(name, self._examples)
            raise spec.mistake(f"dynamic_axes.{name}", f"there is no input '{name}'. {hint}")
        # Says why the module takes no batch, if it takes its example inputs only as one whole.
        self._no_batch: InputError | None = None
        try:
            self._inspect()
        except InputError as error:
            self._no_batch = error
            self._examples = {name: array[None] for name, array in self._examples.items()}
            if spec.dynamic_axes or not Inspector(self._runner(), self._examples).takes(
                self._examples
            ):
                raise
            self._inspect()

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        with running(self.checkpoint.code):
            return self._wrapped(copy.deepcopy(self.checkpoint.module))

    def skeleton(self) -> Any:
        return self._wrapped(self.checkpoint.module)

    def require_exportable(self) -> None:
        if self._no_batch:
            raise self._no_batch

    def export_example(self) -> Arrays:
        # torch takes a size of 1 for a constant.
        sizes = probes.axis_sizes(self.inputs, self._examples)
        return self._shaped(3, {axis: max(size, 2) for axis, size in sizes.items()})

    def outputs_for(self, inputs: Arrays) -> Arrays:
        """Run the module in fp32, and return its outputs under the names of an export."""
        return self._runner().run(inputs)

    def read_examples(self, records: Iterable[Record]) -> Sequence[ArrayRow]:
        return spooled(self._row(record, number) for number, record in enumerate(records, 1))

    def sample_examples(self) -> Sequence[ArrayRow]:
        return _rows_of(self._examples)

    def generated_examples(self, count: int, random: Random) -> Sequence[ArrayRow]:
        sizes = probes.axis_sizes(self.inputs, self._examples)
        accepted = {axis: [size] for axis, size in sizes.items()}
        domains = self._domains
        space = probes.ModuleSpace(
            self.inputs, self._examples, domains, accepted, Capacity(count), random
        )
        return _rows_of(space.batch(count, 1))

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        limits = self._spec.limits
        capacity = binding.capacity.within(limits.max_batch_size)
        served = {name: info.shape for name, info in binding.inputs.items()}
        inspector = Inspector(self._runner(), self._examples)
        ports = inspector.with_free_axes(self.inputs, served)
        fixed = {
            axis: size
            for port in ports
            for axis, size in zip(port.axes, served[port.name], strict=False)
            if size != DYNAMIC
        }
        sizes = probes.axis_sizes(ports, self._examples)
        accepted = {
            axis: [fixed[axis]]
            if axis in fixed
            else inspector.accepted_sizes(ports, axis, size, limits)
            for axis, size in sizes.items()
        }
        # Half precision has little room, so only fp32 is taken past the range of the examples.
        widen = binding.precision.is_full
        domains = {port.name: self._probed_domain(port, widen) for port in ports}
        open_ended = bool(sizes.keys() - fixed.keys())
        free = [
            [(p.name, n) for p in ports for n, each in enumerate(p.axes) if each == axis]
            for axis in sizes
            if axis not in fixed
        ]

        def editors(requests: Sequence[Arrays], ask: Ask, random: Random) -> list[Editor]:
            arrays = ArrayEditors(requests, [self._examples], free, capacity, limits, ask, random)
            found: list[Editor] = [arrays.sizes()]
            for port in ports:
                if isinstance(domains[port.name], Interval):
                    # The `tables` check sends the ids, and a GPU does not survive one too large.
                    found += arrays.numbers(port.name, widen and port.kind == "float")
            return found

        return ArrayCodec(
            capacity,
            lambda row: row.arrays,
            Outputs.of,
            lambda random: probes.ModuleSpace(
                ports, self._examples, domains, accepted, capacity, random, open_ended
            ),
            lambda inputs: max(probes.axis_sizes(ports, inputs).values(), default=1),
            "elements",
            make_editors=editors,
        )

    def agreement(
        self, examples: Sequence[ArrayRow], ours: Sequence[Outputs], theirs: Sequence[Outputs]
    ) -> dict[str, list[float]]:
        return closeness(ours, theirs)

    def _example_arrays(self) -> tuple[Arrays, bool]:
        return self.checkpoint.arrays(self._spec)

    def _dynamic_axes(self) -> dict[str, dict[int, str]]:
        return self._spec.dynamic_axes

    def _runner(self) -> TorchRunner:
        return TorchRunner(self.load, None, "fp32", "cpu")

    def _wrapped(self, module: Any) -> Any:
        flat = FlatModule(module, self._by_position, code=self.checkpoint.code)
        return RowByRow(flat) if self._no_batch else flat

    def _inspect(self) -> None:
        runner = self._runner()
        self.inputs = tuple(self._input(name, array) for name, array in self._examples.items())
        self.outputs = self._find_outputs(runner)
        inspector = Inspector(runner, self._examples)
        self._domains = {port.name: inspector.domain(port) for port in self.inputs}
        # The deployment's type must hold every id that the module takes.
        self.inputs = tuple(
            replace(port, largest=int(domain.high.max()))
            if isinstance(domain := self._domains[port.name], Interval) and domain.are_ids
            else port
            for port in self.inputs
        )

    def _probed_domain(self, port: Port, widen: bool) -> Domain:
        domain = self._domains[port.name]
        if not isinstance(domain, Interval):
            return domain if "holes" in self._spec.limits.padding else Unchanged()
        if len(port.axes) == 2 and isinstance(port.axes[1], str):
            # Columns that may come in any number cannot each have their own range.
            high = domain.high.min() if domain.are_ids else domain.high.max()
            domain = replace(domain, low=np.array(domain.low.min()), high=np.array(high))
        return domain.widened() if widen and port.kind == "float" else domain

    def _input(self, name: str, array: Array) -> Port:
        named = {axis: word for axis, word in self._dynamic_axes().get(name, {}).items() if axis}
        if max(named, default=0) >= array.ndim or BATCH in named.values():
            raise self._spec.mistake(
                f"dynamic_axes.{name}",
                f"'{name}' has axes 0 to {array.ndim - 1}, and only the first is the batch.",
            )
        axes = (BATCH, *(named.get(axis, size) for axis, size in enumerate(array.shape) if axis))
        if array.dtype.kind == "f":
            return Port(name, "float", axes=axes)
        return Port(name, "integer", int(array.max()), axes=axes)

    def _find_outputs(self, runner: TorchRunner) -> tuple[Port, ...]:
        label = self.checkpoint.label
        try:
            runs = {rows: runner.run(self._shaped(rows, {})) for rows in (2, 3)}
        except RequestFailed as error:
            raise InputError(
                f"{label} fails on its example inputs ({', '.join(self._examples)}): {error}. "
                "Check their names, shapes and types, and that the first axis is a batch of any "
                "size."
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

    def _shaped(self, rows: int, sizes: probes.Sizes) -> Arrays:
        picks = [row % row_count(self._examples) for row in range(rows)]
        return probes.resized_rows(self.inputs, self._examples, picks, sizes)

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
