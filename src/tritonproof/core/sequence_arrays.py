"""Hold the steps of a sequence in one array for each tensor, with the steps on its first axis.

Steps may differ in shape, so each array is padded, and a second one gives the shape of each step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.tensors import DYNAMIC, Array, Arrays, TensorInfo, is_text

SHAPES_SUFFIX = " (shapes)"


def with_steps(tensors: Sequence[TensorInfo], batched: bool) -> tuple[TensorInfo, ...]:
    """Describe the tensors of [sequences, steps, ...] that stand for those of single steps."""
    described = []
    for info in tensors:
        dims = info.shape[batched:]
        described.append(replace(info, shape=(DYNAMIC, DYNAMIC, *dims)))
        if DYNAMIC in dims:
            shape = (DYNAMIC, DYNAMIC, len(dims))
            described.append(TensorInfo(info.name + SHAPES_SUFFIX, "INT64", shape, info.optional))
    return tuple(described)


def stack_sequences(sequences: Sequence[Sequence[Arrays]]) -> Arrays:
    """Join sequences of equal length. A tensor that a step lacks has the shape [-1, ...] there."""
    steps = [step for sequence in sequences for step in sequence]
    stacked: Arrays = {}
    for name in dict.fromkeys(name for step in steps for name in step):
        given = [step[name] for step in steps if name in step]
        largest = tuple(np.max([array.shape for array in given], axis=0).astype(int))
        values = np.full((len(steps), *largest), _blank(given), np.result_type(*given))
        shapes = np.full((len(steps), len(largest)), -1, np.int64)
        for number, step in enumerate(steps):
            if name in step:
                values[number, ...][_corner(step[name].shape)] = step[name]
                shapes[number] = step[name].shape
        stacked |= {name: values, name + SHAPES_SUFFIX: shapes}
    counts = (len(sequences), len(sequences[0]))
    return {name: array.reshape(*counts, *array.shape[1:]) for name, array in stacked.items()}


def split_sequences(arrays: Arrays) -> list[list[Arrays]]:
    """Return each sequence's steps, without their padding."""
    names = [name for name in arrays if not name.endswith(SHAPES_SUFFIX)]

    def step(place: tuple[int, int]) -> Arrays:
        found = {}
        for name in names:
            array = arrays[name][(*place, ...)]
            shapes = arrays.get(name + SHAPES_SUFFIX)
            shape = array.shape if shapes is None else shapes[place].tolist()
            if -1 not in shape:
                found[name] = array[_corner(shape)]
        return found

    rows, length = arrays[names[0]].shape[:2]
    return [[step((row, number)) for number in range(length)] for row in range(rows)]


def _corner(shape: Sequence[int]) -> Any:
    return (*map(slice, shape), ...)


def _blank(arrays: Sequence[Array]) -> object:
    return "" if is_text(arrays[0]) else 0
