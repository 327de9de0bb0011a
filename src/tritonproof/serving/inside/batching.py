"""Merge requests into one run of a model and split its outputs, as the native backends do.

This file runs inside the embedded Triton, under NumPy 1.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tritonproof.triton.config_fields import Fields, backend_dims, is_batched, type_of

Feed = dict[str, Any]
Shapes = Sequence[tuple[int, ...]]


def _counts(shapes: Shapes) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def _row_shapes(shapes: Shapes) -> list[tuple[int, ...]]:
    return [shape[1:] for shape in shapes for _ in range(shape[0])]


# What each kind of batch_input holds, given the shape of its source in each request.
_BATCH_INPUTS: dict[str, Callable[[Shapes], Any]] = {
    "BATCH_ELEMENT_COUNT": _counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: np.cumsum(_counts(shapes)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda shapes: np.cumsum([0, *_counts(shapes)]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: np.zeros(max(_counts(shapes))),
    "BATCH_ITEM_SHAPE": _row_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: np.ravel(_row_shapes(shapes)),
}


class RequestMerger:
    """Turns the requests of one batch into the model's inputs, and its outputs into answers."""

    def __init__(self, config: Fields, scalars: Collection[str]) -> None:
        self._batched = is_batched(config)
        self._ragged = {entry["name"] for entry in config["input"] if entry["allow_ragged_batch"]}
        self._scalars = scalars
        self._batch_inputs = config["batch_input"]
        self._output_dims = {entry["name"]: backend_dims(entry) for entry in config["output"]}
        self._scatter_sources = {
            name: item["source_input"][0]
            for item in config["batch_output"]
            for name in item["target_name"]
        }

    def merge(self, feeds: Sequence[Feed]) -> Feed:
        """Join the requests' tensors, and add those that `batch_input` asks for."""
        merged = {name: self._joined(name, [feed[name] for feed in feeds]) for name in feeds[0]}
        for item in self._batch_inputs:
            shapes = [feed[item["source_input"][0]].shape for feed in feeds]
            dtype = np.float32 if type_of(item) == "FP32" else np.int32
            values = np.array(_BATCH_INPUTS[item["kind"]](shapes), dtype)
            merged |= dict.fromkeys(item["target_name"], values)
        return merged

    def split(self, outputs: Feed, feeds: Sequence[Feed]) -> list[Feed | ValueError]:
        """Give each request its part of every output, or an error if an output has run out."""
        answers: list[Feed | ValueError] = []
        offsets = dict.fromkeys(outputs, 0)
        for feed in feeds:
            shapes = {name: self._share(name, array, feed) for name, array in outputs.items()}
            try:
                answers.append(
                    {n: _cut(n, outputs[n], offsets[n], shape) for n, shape in shapes.items()}
                )
            except ValueError as error:
                answers.append(error)
            offsets = {name: offsets[name] + math.prod(shapes[name]) for name in outputs}
        return answers

    def _joined(self, name: str, arrays: list[Any]) -> Any:
        """Like the native backend, this trusts that each request is shaped like the first."""
        flat = np.concatenate(arrays, axis=None) if len(arrays) > 1 else arrays[0].ravel()
        if name in self._scalars:
            return _cut(name, flat, 0, ())
        if name in self._ragged:
            return flat
        shape = arrays[0].shape
        return _cut(name, flat, 0, (sum(map(len, arrays)), *shape[1:]) if self._batched else shape)

    def _share(self, name: str, output: Any, feed: Feed) -> tuple[int, ...]:
        """Return the shape of one request's part of an output."""
        if name in self._scatter_sources:
            source = feed[self._scatter_sources[name]].shape
            dims = [-1] * self._batched + self._output_dims[name]
            return tuple(source[axis] if size == -1 else size for axis, size in enumerate(dims))
        shape = output.shape or tuple(self._output_dims.get(name, ()))
        return (len(next(iter(feed.values()))), *shape[1:]) if self._batched else shape


def _cut(name: str, array: Any, offset: int, shape: tuple[int, ...]) -> Any:
    """Take a tensor of that shape from the array's elements. Any that follow it are ignored."""
    end = offset + math.prod(shape)
    if end > array.size:
        raise ValueError(
            f"'{name}' has the shape {list(array.shape)}, and the batch needs {end} values of it"
        )
    return array.ravel()[offset:end].reshape(shape)
