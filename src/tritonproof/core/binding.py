"""Match a task's tensors to a deployment's: by name, and never by position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tritonproof.core.ignoring import without_fields
from tritonproof.core.names import ambiguous, pair_by_name
from tritonproof.core.precisions import PRECISIONS, Precision
from tritonproof.core.results import Unaccounted
from tritonproof.core.runner import Runner
from tritonproof.errors import InputError, SignatureMismatch, did_you_mean
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    Array,
    Arrays,
    Capacity,
    Signature,
    TensorInfo,
    is_text,
    numpy_type,
    parameters_in,
    split_parameters,
)

# For a model that takes any number of rows and states no limit.
UNSTATED_MAX_ROWS = 8
BATCH, LENGTH = "batch", "length"


@dataclass(frozen=True)
class Port:
    """A tensor that a task sends or reads."""

    name: str
    kind: Literal["integer", "float", "text"]
    # The largest value, which the deployment's type must hold.
    largest: int = 0
    # A deployment may lack this input. The comparison then shows whether it mattered.
    dispensable: bool = False
    # The reference has no use for this input. A deployment that asks for it gets this.
    filler: Callable[[Arrays], Array] | None = None
    # A name for each axis that varies, and the size of each that does not.
    axes: tuple[str | int, ...] = (BATCH, LENGTH)
    # The deployment's tensor that the task has recognised as this one, whatever its name.
    served: str | None = None
    # For a finished output: how it is made from the model's own, such as "probabilities".
    reading: str | None = None
    # For an output that is compared with the reference, and is no part of the task's answer.
    is_side: bool = False
    # For an input that the deployment takes in another scale or layout.
    to_wire: Callable[[Array], Array] | None = None


@dataclass(frozen=True)
class Binding:
    """Says which of the deployment's tensors carries each of the task's."""

    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    fillers: Mapping[str, Callable[[Arrays], Array]]
    capacity: Capacity
    notes: tuple[str, ...]
    # What the task expects of each output.
    output_ports: tuple[Port, ...]
    # The deployment's outputs that the task has nothing to compare with.
    spare_outputs: tuple[str, ...] = ()
    # The task's names for the tensors that have no batch axis on the server. It is added here.
    unbatched: frozenset[str] = frozenset()
    # What the deployment declares.
    signature: Signature = Signature((), ())  # noqa: RUF009 (frozen)
    input_ports: tuple[Port, ...] = ()
    # The precision that answers are judged at, which also says what counts as a near-tie.
    precision: Precision = PRECISIONS["fp32"]
    # What the user has said need not be compared, in the deployment's names.
    ignored: frozenset[str] = frozenset()
    # Makes outputs of the task's from a whole response, where no one tensor is one of them.
    derive: Callable[[Arrays], Arrays] | None = None
    derived: frozenset[str] = frozenset()
    # What binding has shown cannot be compared.
    unaccounted: tuple[Unaccounted, ...] = ()

    @property
    def implied_precision(self) -> str:
        """What the types of the outputs declare."""
        types = {info.datatype for info in self.outputs.values()}
        return "bf16" if "BF16" in types else "fp16" if "FP16" in types else "fp32"

    @property
    def preparation(self) -> str | None:
        """Which of the task's ways the deployment was found to prepare its input in."""
        return next((info.reading for info in self.inputs.values() if info.reading), None)

    def outgoing(self, arrays: Arrays) -> Arrays:
        """Put a batch into the deployment's names and types."""
        sent = {}
        to_wire = {port.name: port.to_wire for port in self.input_ports if port.to_wire}
        for name, info in self.inputs.items():
            if info.optional and name not in arrays and name not in self.fillers:
                continue
            array = self.fillers[name](arrays) if name in self.fillers else arrays[name]
            array = to_wire[name](array) if name in to_wire else array
            if array.ndim == 1:
                array = array.reshape(-1, *[1] * (len(info.shape) - 1))
            array = array[0, ...] if name in self.unbatched else array
            sent[info.name] = (
                array if is_text(array) else array.astype(numpy_type(info.datatype), copy=False)
            )
        return sent | parameters_in(arrays)

    def incoming(self, arrays: Arrays) -> Arrays:
        """Put a response into the task's names."""
        kept = without_fields(arrays, self.ignored)
        plain = {name: info for name, info in self.outputs.items() if name not in self.derived}
        return self._renamed(kept, plain) | (self.derive(kept) if self.derive else {})

    def recorded(self, arrays: Arrays) -> Arrays:
        """Put a request that was recorded in the deployment's names into the task's."""
        given = self._renamed(arrays, self.inputs)
        single = {port.name for port in self.input_ports if len(port.axes) == 1}
        return {name: a.reshape(-1) if name in single else a for name, a in given.items()}

    def _renamed(self, arrays: Arrays, side: Mapping[str, TensorInfo]) -> Arrays:
        given = {name: arrays[info.name] for name, info in side.items() if info.name in arrays}
        return {
            name: array[None] if name in self.unbatched else array for name, array in given.items()
        }


@dataclass(frozen=True)
class BoundRunner:
    """Makes a runner of a deployment's tensors take and give the task's."""

    inner: Runner
    binding: Binding
    # From the inputs and the outputs, to any further outputs that follow from them.
    complete: Callable[[Arrays, Arrays], Arrays] = lambda inputs, outputs: outputs

    def run(self, inputs: Arrays) -> Arrays:
        tensors, _ = split_parameters(self.binding.outgoing(inputs))
        return self.complete(inputs, self.binding.incoming(self.inner.run(tensors)))


def signature_for(inputs: Sequence[Port], outputs: Sequence[Port]) -> Signature:
    """Return the signature of a deployment that has exactly the task's tensors."""

    def described(ports: Sequence[Port]) -> tuple[TensorInfo, ...]:
        return tuple(
            TensorInfo(
                port.name,
                "FP32" if port.kind == "float" else "INT64",
                tuple(size if isinstance(size, int) else DYNAMIC for size in port.axes),
            )
            for port in ports
            if not port.filler
        )

    return Signature(described(inputs), described(outputs))


def bind(
    inputs: Sequence[Port], outputs: Sequence[Port], offered: Signature, name_map: Mapping[str, str]
) -> Binding:
    """Match the ports to the signature. Raises SignatureMismatch, or InputError if in doubt.

    `name_map` leads from the task's names to the deployment's, or the other way.
    """
    recognised = {port.name: port.served for port in (*inputs, *outputs) if port.served}
    names = recognised | _oriented(name_map, [*inputs, *outputs], offered)
    notes: list[str] = []
    bound_inputs = _bind_inputs(inputs, offered.inputs, names, notes)
    bound_outputs = _bind_outputs(outputs, offered.outputs, names, notes)
    spare = tuple(info.name for info in offered.outputs if info not in bound_outputs.values())
    unbatched = _unbatched_tensors(inputs, outputs, bound_inputs | bound_outputs, offered)
    bound_inputs, bound_outputs = (
        {
            n: replace(info, shape=(1, *info.shape)) if n in unbatched else info
            for n, info in side.items()
        }
        for side in (bound_inputs, bound_outputs)
    )
    for port in [*inputs, *outputs]:
        if info := (bound_inputs | bound_outputs).get(port.name):
            _require_fit(port, info, offered.max_batch_size)
    absent = frozenset(p.name for p in inputs if p.name not in bound_inputs and not p.filler)
    notes += [f"The deployment has no input for {name}." for name in sorted(absent)]
    fillers = {port.name: port.filler for port in inputs if port.filler}
    capacity = _capacity(inputs, bound_inputs, offered.max_batch_size, absent)
    return Binding(
        bound_inputs,
        bound_outputs,
        fillers,
        capacity,
        tuple(notes),
        tuple(outputs),
        spare,
        unbatched,
        offered,
        tuple(inputs),
    )


def takes_one_example(
    inputs: Sequence[Port], offered: Signature, name_map: Mapping[str, str]
) -> bool:
    """Say whether the deployment is not batched, and takes exactly one example in a request."""
    capacity = bind_inputs(inputs, offered, name_map).capacity
    return not offered.max_batch_size and capacity.fixed_rows and capacity.max_rows == 1


def bind_inputs(inputs: Sequence[Port], offered: Signature, name_map: Mapping[str, str]) -> Binding:
    """Match the inputs alone, which is enough to send a request."""
    names = {port.name for port in inputs}
    own = {left: right for left, right in name_map.items() if {left, right} & names}
    return bind(inputs, (), offered, own)


def _unbatched_tensors(
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    bound: Mapping[str, TensorInfo],
    offered: Signature,
) -> frozenset[str]:
    """Find the tensors that lack a batch axis, on a deployment that takes one example at a time."""
    if offered.max_batch_size:
        return frozenset()
    sent = [(port, bound[port.name].shape) for port in inputs if port.name in bound]
    given = [(port, bound[port.name].shape) for port in outputs]
    if all(len(shape) == len(port.axes) - 1 > 0 for port, shape in sent):
        unbatched_outputs = (port for port, shape in given if not 1 < len(shape) == len(port.axes))
        return frozenset(port.name for port in (*(port for port, _ in sent), *unbatched_outputs))
    if all(shape[:1] == (1,) for _, shape in sent):
        return frozenset(port.name for port, shape in given if len(shape) == len(port.axes) - 1 > 0)
    return frozenset()


def _oriented(name_map: Mapping[str, str], ports: list[Port], offered: Signature) -> dict[str, str]:
    ours = {port.name for port in ports}
    theirs = {info.name for info in (*offered.inputs, *offered.outputs)}
    names: dict[str, str] = {}
    for left, right in name_map.items():
        task_name, served_name = (left, right) if left in ours else (right, left)
        if task_name not in ours:
            word = right if left in theirs else left
            raise InputError(f"name_map: the task has no '{word}'. {did_you_mean(word, ours)}")
        if served_name not in theirs:
            hint = did_you_mean(served_name, theirs)
            raise InputError(f"name_map: the deployment has no '{served_name}'. {hint}")
        if task_name in names or served_name in names.values():
            raise InputError(f"name_map uses '{left}' or '{right}' twice. Map each name once.")
        names[task_name] = served_name
    return names


def _by_name(
    ports: Sequence[Port], offered: Sequence[TensorInfo], names: Mapping[str, str]
) -> tuple[dict[str, TensorInfo], list[TensorInfo]]:
    """What the map and equal names settle, and the tensors left over."""
    bound = pair_by_name([port.name for port in ports], offered, names)
    return bound, [info for info in offered if info not in bound.values()]


def _bind_inputs(
    ports: Sequence[Port], offered: Sequence[TensorInfo], names: Mapping[str, str], notes: list[str]
) -> dict[str, TensorInfo]:
    bound, spare = _by_name(ports, offered, names)
    unbound = [port for port in ports if port.name not in bound and not port.filler]
    required = [info for info in spare if not info.optional]
    if len(unbound) == len(required) == 1 and "position" not in required[0].name.lower():
        return bound | _only_candidate(unbound[0], required[0], notes)
    if required and not unbound:
        raise InputError(
            f"The deployment needs the input {_listed(required)}, which the task does not have. "
            f"If it is one of {', '.join(port.name for port in ports)}, say so with --name-map."
        )
    if required or (spare and not all(port.dispensable for port in unbound)):
        raise _ambiguous("input", unbound, spare)
    for port in unbound:
        if not port.dispensable:
            raise SignatureMismatch(f"the deployment has no input for {port.name}", "export")
    return bound


def _bind_outputs(
    ports: Sequence[Port], offered: Sequence[TensorInfo], names: Mapping[str, str], notes: list[str]
) -> dict[str, TensorInfo]:
    bound, spare = _by_name(ports, offered, names)
    unbound = [port for port in ports if port.name not in bound]
    if not bound and 0 < len(spare) < len(unbound):
        raise InputError(
            f"The deployment returns {_listed(spare)}, and the task needs "
            f"{' and '.join(port.name for port in ports)} as outputs of their own. "
            "Check --task, or serve it with those."
        )
    if len(unbound) > len(spare):
        raise SignatureMismatch(
            f"the output {' and '.join(port.name for port in unbound)} is missing; "
            f"the deployment has {_listed(offered) or 'none'}",
            "export",
        )
    if len(unbound) == len(spare) == 1:
        return bound | _only_candidate(unbound[0], spare[0], notes)
    if unbound:
        raise _ambiguous("output", unbound, spare)
    return bound


def _only_candidate(port: Port, info: TensorInfo, notes: list[str]) -> dict[str, TensorInfo]:
    notes.append(f"Took '{info.name}' for {port.name}, as the only candidate left.")
    return {port.name: info}


def _ambiguous(side: str, ports: list[Port], candidates: list[TensorInfo]) -> InputError:
    return ambiguous(side, [port.name for port in ports], [info.name for info in candidates])


def _listed(tensors: Sequence[TensorInfo]) -> str:
    return ", ".join(f"'{info.name}'" for info in tensors)


def _require_fit(port: Port, info: TensorInfo, max_batch_size: int) -> None:
    if not _type_fits(port, info.datatype):
        need = f"integers up to {port.largest}" if port.kind == "integer" else port.kind
        raise SignatureMismatch(
            f"'{info.name}' is {info.datatype}, which cannot carry {port.name} ({need})", "config"
        )
    if len(port.axes) == 1:
        fits = len(info.shape) > 0 and all(size in (1, DYNAMIC) for size in info.shape[1:])
    else:
        # A graph may leave the rank of an output unsaid; the comparison checks it then.
        fits = (port.kind == "float" and not info.shape) or (
            len(info.shape) == len(port.axes)
            and all(
                isinstance(ours, str) or theirs in (DYNAMIC, ours)
                for ours, theirs in zip(port.axes, info.shape, strict=True)
            )
        )
    if not fits:
        why = " with the implicit batch axis" if max_batch_size else ""
        layout = f"[{', '.join(map(str, port.axes))}]"
        raise SignatureMismatch(
            f"'{info.name}' has the shape {list(info.shape)}{why}, but {port.name} is {layout}",
            "config",
        )


def _type_fits(port: Port, datatype: str) -> bool:
    if port.kind == "text" or datatype in ("BYTES", "", "INVALID"):
        return port.kind == "text" and datatype == "BYTES"
    if port.kind == "float":
        return datatype in FLOAT_TYPES
    values = np.array([max(port.largest - 1, 0), port.largest])
    with np.errstate(over="ignore"):
        return bool((values.astype(numpy_type(datatype)) == values).all())


def _capacity(
    ports: Sequence[Port], bound: dict[str, TensorInfo], max_batch_size: int, absent: frozenset[str]
) -> Capacity:
    inputs = bound.values()
    rows = {info.shape[0] for info in inputs} - {DYNAMIC}
    lengths = {
        bound[port.name].shape[port.axes.index(LENGTH)]
        for port in ports
        if port.name in bound and LENGTH in port.axes
    } - {DYNAMIC}
    if len(rows) > 1 or len(lengths) > 1:
        shapes = ", ".join(f"'{info.name}' {list(info.shape)}" for info in inputs)
        raise SignatureMismatch(f"the inputs disagree on their fixed sizes: {shapes}", "config")
    max_rows = min(rows, default=max_batch_size or UNSTATED_MAX_ROWS)
    return Capacity(max_rows, bool(rows), min(lengths, default=None), absent)
