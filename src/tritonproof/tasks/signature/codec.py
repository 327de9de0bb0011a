"""Speak to a deployment in its own tensors, with requests that were recorded or made up."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.binding import Binding
from tritonproof.core.reference import OpaqueReference
from tritonproof.core.runner import Runner
from tritonproof.core.sequence_arrays import SHAPES_SUFFIX, stack_sequences
from tritonproof.data.recordings.requests import RecordedRequest, RecordedTensor, Tensors
from tritonproof.errors import InputError, RequestFailed, SignatureMismatch
from tritonproof.spec import Limits
from tritonproof.tasks.codec import BatchTraits, Codec, EncodedRow, InputSpace, OptionProbes, Random
from tritonproof.tasks.edits.arrays import ArrayEditors
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.module.probes import Axis, resized
from tritonproof.tasks.recorded import Outputs, decoded, recorded_arrays, rows_of
from tritonproof.tasks.signature.answers import Answer
from tritonproof.tasks.signature.made_up import INTEGER_RANGES, MadeUpRequest
from tritonproof.tasks.signature.optional_inputs import OptionSearch
from tritonproof.tasks.signature.probes import RowSpace, tied_axes
from tritonproof.tasks.signature.tables import ColumnBinding
from tritonproof.tensors import (
    DYNAMIC,
    PARAMETERS,
    Arrays,
    TensorInfo,
    bytes_of,
    is_text,
    row_count,
    split_parameters,
    take_rows,
    with_parameters,
)

_POOL_EXAMPLES = 256
_POOL_BYTES = 64 << 20
# Single steps are sent as sequences: each after those before it, in runs of this many.
_RUN_OF_STEPS = 8
_OPTION_ROWS = 8


@dataclass
class SignatureCodec(Codec):
    """Each example is a request in the deployment's names, or a sequence of them."""

    binding: Binding
    examples: Sequence[Any]
    box: OpaqueReference
    # The reference, as it takes and gives the binding's tensors.
    reference: Runner
    limits: Limits
    takes_sequences: bool
    # Requests may have been recorded under the reference's names, which this leads from.
    renames: Mapping[str, str]
    # The inputs that only one side declares.
    unshared: Sequence[str]
    # For examples that are the rows of a table.
    columns: ColumnBinding | None = None

    def __post_init__(self) -> None:
        self.capacity = self.binding.capacity.within(self.limits.max_batch_size)
        # Both cost requests to the reference, so each is worked out once, when it is needed.
        self._largest_integer: int | None = None
        self._pool: list[Arrays] = []

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        if self.columns:
            examples = list(map(self.columns.request, examples))
        elif self.renames:
            examples = list(map(self._renamed, examples))
        if not self.takes_sequences:
            return rows_of([self._batch(each) for each in examples], examples, self)
        sequences = []
        run: list[Arrays] = []
        for steps, is_whole in map(self._steps, examples):
            run = steps if is_whole else [*run[: len(run) % _RUN_OF_STEPS], *steps]
            stacked = stack_sequences([run])
            sequences.append(
                {name: a for name, a in stacked.items() if name in self.binding.inputs}
            )
            run = [] if is_whole else run
        return rows_of(sequences, examples, self)

    def predict(self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]) -> Any:
        whole = {name: np.stack([row[name] for row in outputs]) for name in outputs[0]}
        summary = Outputs.of({n: a for n, a in whole.items() if SHAPES_SUFFIX not in n}, exact=True)
        return Answer.read(outputs[0], summary) if example.labelled else summary

    def column_names(self) -> Mapping[str, Sequence[str]]:
        if self.columns:
            return self.columns.matrices
        names = self.box.feature_names
        fitting = (n for n, info in self.binding.inputs.items() if info.shape[-1] == len(names) > 1)
        return dict.fromkeys(fitting, names)

    def space(self, random: Random) -> RowSpace:
        return RowSpace(
            self._rows(),
            self._free_axes,
            self.capacity,
            self.limits,
            self.takes,
            lambda inputs: self.traits(inputs).length,
            may_exceed=not self.box.is_fragile,
            may_invent_text=self.box.in_process,
            are_sequences=self.takes_sequences,
            random=random,
        )

    def space_like(self, requests: Sequence[Arrays], random: Random) -> InputSpace:
        rows = [take_rows(request, [0]) for request in requests]
        return replace(self.space(random), pool=rows, keeps_rows=True)

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        pool = self._rows()
        is_robust = not self.box.is_fragile
        free = tied_axes(pool, self._free_axes) if is_robust else []
        arrays = ArrayEditors(requests, pool, free, self.capacity, self.limits, ask, random, True)
        may_exceed = is_robust and self.binding.precision.is_full and not self.takes_sequences
        found: list[Editor] = []
        media = []
        for name, like in split_parameters(pool[0])[0].items():
            if SHAPES_SUFFIX in name or name + SHAPES_SUFFIX in pool[0]:
                continue
            if not self.takes_sequences and (editor := arrays.media(name)):
                found.append(editor)
                media += [name] if editor.measures() else []
            elif not is_text(like):
                found += arrays.numbers(name, may_exceed)
            elif like.dtype.kind == "U" and is_robust:
                found += arrays.texts(name, optional=not self.box.in_process)
        return [*found, arrays.sizes(without=media)]

    def _rows(self) -> list[Arrays]:
        if not self._pool:
            self._pool = self._encode_pool()
        return self._pool

    def option_probes(self, space: InputSpace) -> OptionProbes:
        has_options = any(info.optional for info in self.binding.inputs.values())
        if not (has_options or self.unshared or any(PARAMETERS in row for row in self._pool)):
            return OptionProbes()
        search = OptionSearch(
            self.binding, self.reference, self._pool, self.unshared, self.box.in_process
        )
        return search.probes([space.batch(1, 1) for _ in range(_OPTION_ROWS)])

    def carries_parameter(self, name: str) -> bool:
        is_wanted = not self.takes_sequences and name not in self.binding.ignored
        return is_wanted and self.box.takes_parameter(name)

    def traits(self, inputs: Arrays) -> BatchTraits:
        sizes = [inputs[name].shape[axis] for name, axis in self._free_axes if name in inputs]
        tensors, _ = split_parameters(inputs)
        texts = [len(item) for a in tensors.values() if is_text(a) for item in bytes_of(a)]
        if self.takes_sequences or not texts:
            unit = "steps" if self.takes_sequences else "elements"
            return BatchTraits(row_count(inputs), max([*sizes, 1]), unit=unit)
        return BatchTraits(row_count(inputs), max([*texts, 1]), unit="bytes")

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        if not self.takes_sequences:
            return super().shrink(inputs, fails)
        for steps in range(1, self.traits(inputs).length):
            start = {name: array[:, :steps] for name, array in inputs.items()}
            if (steps < 4 or steps.bit_count() == 1) and fails(start):
                return start
        return inputs

    def shortened(self, inputs: Arrays, length: int) -> Arrays | None:
        traits = self.traits(inputs)
        if traits.unit == "bytes":
            tensors, _ = split_parameters(inputs)
            texts = {name: array for name, array in tensors.items() if array.dtype.kind == "U"}
            cut = np.vectorize(lambda text: text.encode()[:length].decode(errors="ignore"))
            return inputs | {name: cut(array) for name, array in texts.items()} if texts else None
        axes = [
            (n, a)
            for n, a in self._free_axes
            if n in inputs and inputs[n].shape[a] == traits.length
        ]
        return resized(inputs, dict.fromkeys(axes, length)) if axes else None

    def takes(self, inputs: Arrays) -> bool:
        """Say whether the reference answers this request."""
        try:
            self.reference.run(inputs)
        except RequestFailed:
            return False
        return True

    @cached_property
    def _free_axes(self) -> list[Axis]:
        own = {i.name: i.shape for i in self.box.signature.inputs} if self.box.signature else {}

        def is_free(name: str, shape: tuple[int, ...], axis: int) -> bool:
            # The reference may lack the batch axis that the binding adds, so count from the end.
            theirs = own.get(name) or shape
            fixed = len(shape) - axis <= len(theirs) and theirs[axis - len(shape)] != DYNAMIC
            return shape[axis] == DYNAMIC and not fixed and (axis == 1 or not self.takes_sequences)

        infos = self.binding.inputs.items()
        return [(n, a) for n, i in infos for a in range(1, len(i.shape)) if is_free(n, i.shape, a)]

    def _encode_pool(self) -> list[Arrays]:
        """Encode rows from all through the data, until they are too large to keep."""
        spread = self.examples[:: len(self.examples) // _POOL_EXAMPLES + 1]
        pool = []
        size = 0
        for start in range(0, len(spread), _RUN_OF_STEPS):
            for row in self.encode(spread[start : start + _RUN_OF_STEPS]):
                pool.append({name: array[None] for name, array in row.arrays.items()})
                size += sum(a.nbytes + (row.size if is_text(a) else 0) for a in row.arrays.values())
            if size > _POOL_BYTES:
                break
        return pool

    def _find_largest_integer(self) -> int:
        """Try made-up requests on the reference, until it takes their integers."""

        def is_taken(largest: int) -> bool:
            if self.takes_sequences:
                return True
            return all(self.takes(self._made_up(each, largest)) for each in self.examples[:4])

        return next(filter(is_taken, INTEGER_RANGES), 1)

    def _made_up(self, example: MadeUpRequest, largest: int) -> Arrays:
        signature = self.binding.signature
        arrays = example.arrays(signature.inputs, bool(signature.max_batch_size), largest)
        return self.binding.recorded(arrays)

    def _renamed(self, example: Any) -> Any:
        if isinstance(example, MadeUpRequest):
            return example
        steps = [{self.renames.get(n, n): t for n, t in step.items()} for step in example.steps]
        return replace(example, steps=steps)

    def _batch(self, example: Any) -> Arrays:
        if isinstance(example, MadeUpRequest):
            if self._largest_integer is None:
                self._largest_integer = self._find_largest_integer()
            return self._made_up(example, self._largest_integer)
        try:
            sent = {
                n: value for n, value in example.parameters.items() if self.carries_parameter(n)
            }
            return with_parameters(recorded_arrays(example, self.binding), sent)
        except InputError as error:
            if not self._suits_other_deployment(example):
                raise
            refused = str(error).removesuffix(". Mend or remove it.").removesuffix(". Add it.")
            raise SignatureMismatch(f"{refused}; the reference takes it", "config") from error

    def _suits_other_deployment(self, example: RecordedRequest) -> bool:
        """A request that the old deployment takes is no bad record."""
        own = self.box.signature
        with suppress(InputError):
            if own and not self.box.in_process:
                return bool(recorded_arrays(example, replace(self.binding, signature=own)))
        return False

    def _steps(self, example: Any) -> tuple[list[Arrays], bool]:
        """Return an example's steps, and whether they are a whole sequence."""
        inputs = step_tensors(self.binding.signature.inputs)
        if isinstance(example, MadeUpRequest):
            steps = [example.arrays(inputs, True, INTEGER_RANGES[1])]
            return [{name: a[0, ...] for name, a in step.items()} for step in steps], False
        parts = list(example.steps) if example.is_sequence else _unstacked(example, inputs)
        steps = [decoded_step(example, tensors, inputs, self.binding) for tensors in parts]
        return steps, example.is_sequence or len(parts) > 1


def decoded_step(
    example: RecordedRequest, tensors: Tensors, declared: Sequence[TensorInfo], binding: Binding
) -> Arrays:
    """Decode one step of a sequence, and take off the batch axis of 1 that it may have."""
    ranks = {info.name: len(info.shape) for info in declared}
    tensors = {
        name: replace(t, extent="sample") if len(t.shape or ()) < ranks.get(name, 0) else t
        for name, t in tensors.items()
    }
    arrays = decoded(example, tensors, declared, binding)
    if row_count(arrays) != 1:
        raise example.mistake("a step of a sequence must have one row. Mend or remove it.")
    return {name: array[0, ...] for name, array in take_rows(arrays, [0]).items()}


def step_tensors(tensors: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Describe one step of a sequence's tensors, as a batch."""
    return [replace(i, shape=i.shape[1:]) for i in tensors if SHAPES_SUFFIX not in i.name]


def _unstacked(example: RecordedRequest, inputs: Sequence[TensorInfo]) -> list[Tensors]:
    """A row of an array is one step, or a whole sequence if it has an axis to spare."""
    [tensors] = example.steps
    rows = {n: t.content for n, t in tensors.items() if isinstance(t.content, np.ndarray)}
    ranks = sorted(len(info.shape) for info in inputs if not info.optional)
    if not rows or sorted(array.ndim for array in rows.values()) != ranks:
        return [tensors]
    steps = zip(*rows.values(), strict=False)
    return [
        {
            n: RecordedTensor(np.asarray(a), np.shape(a), "row")
            for n, a in zip(rows, step, strict=True)
        }
        for step in steps
    ]
