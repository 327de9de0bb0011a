"""Run a large batch a few rows at a time. Only for a model whose rows are independent."""

from dataclasses import dataclass

from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, joined, row_count

# This bounds memory whatever the server's batch limit, and stays inside the CPU's cache.
_SLICE_VALUES = 1024


@dataclass(frozen=True)
class InSlices:
    """A runner that cuts each batch into slices, and joins their outputs."""

    inner: Runner
    # The rows in a slice. Unless given, it follows from their size.
    rows: int | None = None

    def run(self, inputs: Arrays) -> Arrays:
        widest = max(array[:1].size for array in inputs.values())
        step = self.rows or max(_SLICE_VALUES // max(widest, 1), 1)
        parts = [
            self.inner.run({name: array[start : start + step] for name, array in inputs.items()})
            for start in range(0, row_count(inputs), step)
        ]
        return joined(parts)
