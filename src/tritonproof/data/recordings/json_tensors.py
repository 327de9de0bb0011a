"""Check the values and the shape of a tensor that is written in JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tritonproof.errors import InputError

MAX_RANK = 16


def flat_values(name: str, values: Any) -> list[Any]:
    """Return a tensor's values in row-major order, whether or not its lists are nested."""
    if not isinstance(values, list):
        raise ValueError(f"the values of '{name}' must be in a list")
    for _ in range(MAX_RANK):
        kinds = set(map(type, values))
        if kinds <= {int, float, bool} or kinds == {str}:
            return values
        if kinds != {list} or len(set(map(len, values))) > 1:
            raise ValueError(f"'{name}' must hold numbers or else strings, in lists of one size")
        values = [item for each in values for item in each]
    raise ValueError(f"'{name}' has more than {MAX_RANK} axes, the limit")


def checked_shape(name: str, sizes: Any) -> tuple[int, ...]:
    """Return a tensor's shape as a tuple."""
    if not (isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)):
        raise ValueError(f"the shape of '{name}' must be a list of sizes, with none below 0")
    if len(sizes) > MAX_RANK:
        raise ValueError(f"'{name}' has more than {MAX_RANK} axes, the limit")
    return tuple(sizes)


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Turn a ValueError about a record into an InputError that starts with the record's place."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{where}: {error}. Mend or remove it.") from error
