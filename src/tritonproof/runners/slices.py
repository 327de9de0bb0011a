"""Run a large batch a few rows at a time. Only for a model whose rows are independent."""

from dataclasses import dataclass

from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, joined, row_count, take_rows

# This bounds memory whatever the server's batch limit, and stays inside the CPU's cache.
_SLICE_VALUES = 1024


@dataclass(frozen=True)
class InSlices:
    """A runner that cuts a large batch into slices, and runs each distinct row of it once."""

    inner: Runner
    # The rows in a slice. Unless given, it follows from their size.
    rows: int | None = None

    def run(self, inputs: Arrays) -> Arrays:
        widest = max(array[:1].size for array in inputs.values())
        step = self.rows or max(_SLICE_VALUES // max(widest, 1), 1)
        if row_count(inputs) <= step:
            return self.inner.run(inputs)
        keys = [
            tuple(array[row : row + 1].tobytes() for array in inputs.values())
            for row in range(row_count(inputs))
        ]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        distinct = take_rows(inputs, list({key: row for row, key in enumerate(keys)}.values()))
        parts = [
            self.inner.run({name: array[start : start + step] for name, array in distinct.items()})
            for start in range(0, len(places), step)
        ]
        return take_rows(joined(parts), [places[key] for key in keys])
