"""Run a large batch a few rows at a time. Only for a model whose rows are independent."""

from dataclasses import dataclass

import numpy as np

from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, row_count

# This bounds memory whatever the server's batch limit, and stays inside the CPU's cache.
_SLICE_VALUES = 1024


@dataclass(frozen=True)
class InSlices:
    """A runner that cuts each batch into slices, and joins their outputs."""

    inner: Runner

    def run(self, inputs: Arrays) -> Arrays:
        step = max(_SLICE_VALUES // max(array[0].size for array in inputs.values()), 1)
        parts = [
            self.inner.run({name: array[start : start + step] for name, array in inputs.items()})
            for start in range(0, row_count(inputs), step)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
