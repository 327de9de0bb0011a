"""Cut a failing batch down to the rows and positions that matter."""

from bisect import bisect_left
from collections.abc import Callable

from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays, row_count, take_rows


def shrink_input(inputs: Arrays, codec: Codec, fails: Callable[[Arrays], bool]) -> Arrays:
    """Return a smaller batch that still fails: first fewer rows, and then shorter ones."""

    def rows(start: int, stop: int) -> Arrays:
        return codec.capacity.fill(take_rows(inputs, list(range(start, stop))))

    count = row_count(inputs)
    stop = bisect_left(range(count), True, lo=1, key=lambda end: fails(rows(0, end)))
    kept = bisect_left(range(stop), True, lo=1, key=lambda size: fails(rows(stop - size, stop)))
    return codec.shrink(rows(stop - kept, stop), fails)
