"""Match the tensors of an opaque reference to a deployment's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tritonproof.core.names import ambiguous, pair_by_name
from tritonproof.core.reference import OpaqueReference
from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.errors import InputError, SignatureMismatch, did_you_mean
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    Array,
    Arrays,
    Signature,
    TensorInfo,
    alternatives_in,
    is_text,
    numpy_type,
    parameters_in,
    strings,
)


@dataclass(frozen=True)
class AsDeployed:
    """Makes a reference take and give a deployment's tensors, in their names, types and shapes."""

    reference: OpaqueReference
    served: Signature
    # From either side's names to the other's.
    name_map: Mapping[str, str]

    def run(self, inputs: Arrays) -> Arrays:
        given = self.run_whole(inputs)
        rows = len(next(iter(inputs.values()))) if self.served.max_batch_size else None
        pairs = self.output_names(given).items()
        outputs = {info.name: fitted(given[own], info, rows) for own, info in pairs}
        return outputs | alternatives_in(given, outputs)

    def run_whole(self, inputs: Arrays) -> Arrays:
        """Return all of the reference's outputs, under its own names."""
        return self.reference.run(self.own_inputs(inputs))

    def own_inputs(self, inputs: Arrays) -> Arrays:
        """Put the deployment's inputs into the reference's names, shapes and types."""
        if self.reference.signature is None:
            names = {theirs: ours for ours, theirs in self.name_map.items()}
            return {names.get(name, name): array for name, array in inputs.items()}
        own = {info.name: info for info in self.reference.signature.inputs}
        pairs = self._pairs(list(own), self.served.inputs).items()
        feed = {
            name: fitted(inputs[i.name], own[name], None) for name, i in pairs if i.name in inputs
        }
        return {n: _cast(a, own[n]) for n, a in feed.items()} | parameters_in(inputs)

    def input_names(self) -> dict[str, str]:
        """Return the deployment's name for each input that the reference calls otherwise."""
        own = (
            [i.name for i in self.reference.signature.inputs]
            if self.reference.signature
            else [*self.name_map]
        )
        pairs = self._pairs(own, self.served.inputs, by_order=bool(self.reference.signature))
        served = {info.name for info in self.served.inputs}
        return {name: info.name for name, info in pairs.items() if name not in served}

    def unshared_inputs(self) -> list[str]:
        """Name the inputs that only one side declares."""
        if self.reference.signature is None:
            return []
        own = [info.name for info in self.reference.signature.inputs]
        pairs = self._pairs(own, self.served.inputs)
        spare = [info.name for info in self.served.inputs if info not in pairs.values()]
        names = [*spare, *(name for name in own if name not in pairs)]
        return [name for name in names if not name.endswith(SHAPES_SUFFIX)]

    def require_inputs(self) -> None:
        """Raise an error unless every input that either side needs has its match on the other."""
        if self.reference.signature is None:
            return
        own = self.reference.signature.inputs
        pairs = self._pairs([info.name for info in own], self.served.inputs)
        lacking = [i.name for i in own if i.name not in pairs and _is_needed(i)]
        spare = [i.name for i in self.served.inputs if i not in pairs.values() and _is_needed(i)]
        if lacking and spare:
            raise ambiguous("input", lacking, spare)
        if lacking or spare:
            has = "has no input" if lacking else "needs the input"
            problem = f"the deployment {has} '{(lacking or spare)[0]}', unlike the reference"
            raise SignatureMismatch(problem, "config")

    def compared_outputs(self, given: Arrays) -> list[TensorInfo]:
        """Return the deployment's outputs that match the reference's, and demand all of those."""
        known = {info.name for info in (*self.served.inputs, *self.served.outputs)}
        for name, other in self.name_map.items():
            if not {name, other} & known:
                hint = did_you_mean(other, known)
                raise InputError(f"name_map: the deployment has no '{other}'. {hint}")
        pairs = self.output_names(given)
        unmatched = given.keys() - pairs.keys() - (self.reference.state_outputs if pairs else set())
        lacking = [name for name in given if name in unmatched and SHAPES_SUFFIX not in name]
        spare = [i.name for i in self.served.outputs if i not in pairs.values() and _is_needed(i)]
        if lacking and spare and not (pairs and self.reference.offers_choice):
            raise ambiguous("output", lacking, spare)
        if lacking and not (pairs and self.reference.offers_choice):
            raise SignatureMismatch(f"the reference's output '{lacking[0]}' is missing", "config")
        return [info for info in self.served.outputs if info in pairs.values()]

    def output_names(self, given: Arrays) -> dict[str, TensorInfo]:
        """Return the deployment's output for each of the reference's that has one."""
        served = self.served.outputs
        wanted = {*self.name_map, *self.name_map.values(), *(info.name for info in served)}
        hidden = self.reference.state_outputs - wanted
        shown = {n: a for n, a in given.items() if n.removesuffix(SHAPES_SUFFIX) not in hidden}
        given = shown or given
        pairs = self._pairs(list(given), served, by_order=not self.reference.offers_choice)
        # What is left is matched by the kind of its values, where that leaves no doubt.
        for is_float in (True, False):
            ours = [
                n for n, a in given.items() if n not in pairs and (a.dtype.kind == "f") == is_float
            ]
            theirs = [
                i
                for i in served
                if i not in pairs.values() and (i.datatype in FLOAT_TYPES) == is_float
            ]
            ours, theirs = (
                [n for n in ours if SHAPES_SUFFIX not in n],
                list(filter(_is_needed, theirs)),
            )
            if len(ours) == len(theirs) == 1:
                pairs |= _with_shapes({ours[0]: theirs[0]}, served)
        return {name: info for name, info in pairs.items() if name in given}

    def _pairs(
        self, names: Sequence[str], served: Sequence[TensorInfo], by_order: bool = True
    ) -> dict[str, TensorInfo]:
        infos = {info.name: info for info in served if not info.name.endswith(SHAPES_SUFFIX)}
        names = [name for name in names if not name.endswith(SHAPES_SUFFIX)]
        both_ways = {theirs: ours for ours, theirs in self.name_map.items()} | dict(self.name_map)
        pairs = pair_by_name(names, list(infos.values()), both_ways)
        left = [name for name in names if name not in pairs]
        free = [info for info in infos.values() if info not in pairs.values() and not info.optional]
        is_tuple = left == [f"output_{number}" for number in range(len(free))]
        if by_order and len(left) == len(free) and (len(left) == 1 or is_tuple):
            pairs |= zip(left, free, strict=True)
        return _with_shapes(pairs, served)


def _with_shapes(
    pairs: dict[str, TensorInfo], served: Sequence[TensorInfo]
) -> dict[str, TensorInfo]:
    """Add the tensors that hold the shapes of a sequence's steps."""
    infos = {info.name: info for info in served}
    wanted = {name + SHAPES_SUFFIX: info.name + SHAPES_SUFFIX for name, info in pairs.items()}
    return pairs | {name: infos[theirs] for name, theirs in wanted.items() if theirs in infos}


def _is_needed(info: TensorInfo) -> bool:
    return not (info.optional or info.name.endswith(SHAPES_SUFFIX))


def _cast(array: Array, info: TensorInfo) -> Array:
    with suppress(KeyError):
        return array if is_text(array) else array.astype(numpy_type(info.datatype), copy=False)
    return array


def with_declared_rank(array: Array, declared: tuple[int, ...], rows: int | None) -> Array:
    """Add or drop axes of size 1, as Triton's `reshape` does, if that gives the declared shape."""
    batch = [rows] if rows else []
    pattern = declared[len(batch) :]
    wanted = [size for size in pattern if size != 1]
    sizes = [size for size in array.shape[len(batch) :] if size != 1]
    sizes = [1] * (len(wanted) - len(sizes)) + sizes
    if len(sizes) != len(wanted):
        return array
    if any(want not in (size, DYNAMIC) for size, want in zip(sizes, wanted, strict=True)):
        return array
    remaining = iter(sizes)
    with suppress(ValueError):
        return array.reshape([*batch, *(1 if size == 1 else next(remaining) for size in pattern)])
    return array


def fitted(array: Array, info: TensorInfo, rows: int | None) -> Array:
    """Give an array the declared rank, and its values the declared kind."""
    if info.shape and array.ndim != len(info.shape):
        array = with_declared_rank(array, info.shape, rows)
    if is_text(array):
        return strings(
            [str(x) if not isinstance(x, bytes) else x for x in array.ravel().tolist()], array.shape
        )
    if info.datatype in FLOAT_TYPES:
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    is_whole = array.dtype.kind == "f" and info.datatype != "BYTES" and (array % 1 == 0).all()
    return array.astype(np.int64) if is_whole else array
