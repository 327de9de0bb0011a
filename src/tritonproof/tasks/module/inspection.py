"""Learn from a plain module, by running it, which inputs it takes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tritonproof.core.binding import Port
from tritonproof.errors import RequestFailed
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec import Limits
from tritonproof.tasks.module import domains
from tritonproof.tasks.module.domains import Domain, Interval
from tritonproof.tasks.module.probes import Sizes, resized_rows
from tritonproof.tensors import DYNAMIC, Array, Arrays, take_rows


@dataclass(frozen=True)
class Inspector:
    """Tries single rows on the module, to find the real range of each input and axis."""

    runner: TorchRunner
    examples: Arrays

    def takes(self, inputs: Arrays) -> bool:
        """Say whether the module gives outputs with no NaN for these inputs."""
        try:
            outputs = self.runner.run(inputs)
        except RequestFailed:
            return False
        return not any(np.isnan(array).any() for array in outputs.values())

    def domain(self, port: Port) -> Domain:
        """Return the values that an input may take."""
        examples = self.examples[port.name]
        by_column = domains.has_columns(examples) and isinstance(port.axes[-1], int)
        mask = domains.mask_domain(port.name, examples)
        if examples.dtype.kind not in "iu":
            return mask or domains.float_domain(examples, by_column)
        ids = self._id_domain(port.name, by_column)
        if ids and (mask is None or ids.high.max() > 1):
            return ids
        return mask or domains.integer_domain(examples)

    def accepted_sizes(
        self, ports: Sequence[Port], axis: str, usual: int, limits: Limits
    ) -> list[int]:
        """Return the sizes of a named axis to probe. Only the module can tell which it takes."""
        longest = limits.max_length or max(2 * usual, min(8 * usual, 513))
        edges = (2**power + step for power in range(14) for step in (0, 1))
        sizes = {limits.min_length, usual - 1, usual, usual + 1, longest, *edges}
        tried = sorted(size for size in sizes if limits.min_length <= size <= longest)
        return [size for size in tried if self._takes_sizes(ports, {axis: size})] or [usual]

    def with_free_axes(
        self, ports: Sequence[Port], served: Mapping[str, tuple[int, ...]]
    ) -> Sequence[Port]:
        """Name each axis that the deployment leaves free and the module lets vary.

        An axis that cannot vary alone may vary with the others of its size, as a mask's does.
        """
        free = [
            (port.name, index, size)
            for port in ports
            for index, (size, theirs) in enumerate(zip(port.axes, served[port.name], strict=False))
            if isinstance(size, int) and theirs == DYNAMIC
        ]
        while free:
            name, index, size = free[0]
            label = f"{name}[{index}]"
            alike = [each for each in free if each[2] == size]
            same_input = [each for each in alike if each[0] == name]
            same_axis = [each for each in alike if each[1] == index]
            for group in (free[:1], same_axis, same_input, alike):
                named = [_named(port, group, label) for port in ports]
                if any(
                    self._takes_sizes(named, {label: n})
                    for n in (size + 1, 2 * size, size - 1)
                    if n > 1
                ):
                    ports = named
                    break
            else:
                group = free[:1]
            free = [each for each in free if each not in group]
        return ports

    def _takes_sizes(self, ports: Sequence[Port], sizes: Sizes) -> bool:
        return self.takes(resized_rows(ports, self.examples, [0], sizes))

    def _id_domain(self, name: str, by_column: bool) -> Interval | None:
        examples = self.examples[name]
        module = self.runner.module
        tensors = [each for each in (*module.parameters(), *module.buffers()) if each.ndim]
        # No table has more rows than this, so a module that takes it looks nothing up directly.
        beyond = 2 * max([128, int(examples.max()), *(len(each) for each in tensors)])
        limit = min(beyond, np.iinfo(examples.dtype).max)

        def accepts(value: int, column: int | None) -> bool:
            return self.takes(self._holding(name, value, column))

        found = domains.id_domain(examples, accepts, limit, by_column)
        # Ids that are hashed or clamped are all taken, and still pick rows.
        if found is None and (size := self._table_reached_by(name)):
            return Interval(np.array(0), np.array(min(size - 1, limit)), are_ids=True)
        return found

    def _holding(self, name: str, value: int, column: int | None) -> Arrays:
        row = take_rows(self.examples, [0])
        row[name][... if column is None else (0, column)] = value
        return row

    def _table_reached_by(self, name: str) -> int:
        """The size of the largest embedding table whose lookups follow this input, or 0."""
        lookups: list[tuple[int, Array]] = []

        def keep(table: Any, arguments: Any) -> None:
            lookups.extend((table.num_embeddings, ids.numpy().copy()) for ids in arguments[:1])

        with ExitStack() as hooks:
            for module in self.runner.module.modules():
                if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                    hooks.enter_context(module.register_forward_pre_hook(keep))
            for value in (1, 2):
                self.takes(self._holding(name, value, None))
        pairs = zip(lookups, lookups[len(lookups) // 2 :], strict=False)
        return max((size for (size, a), (_, b) in pairs if not np.array_equal(a, b)), default=0)


def _named(port: Port, group: Sequence[tuple[str, int, int]], label: str) -> Port:
    places = {index for name, index, _ in group if name == port.name}
    return replace(port, axes=tuple(label if n in places else a for n, a in enumerate(port.axes)))
