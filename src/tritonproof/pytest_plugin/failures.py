"""Show tritonproof's errors in pytest without a traceback, since they already say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from tritonproof.errors import TritonproofError


@contextmanager
def plainly() -> Iterator[None]:
    """Turn a TritonproofError into a test failure that shows only its message."""
    try:
        yield
    except TritonproofError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn a TritonproofError into a usage error, which stops the whole session."""
    try:
        yield
    except TritonproofError as error:
        raise pytest.UsageError(str(error)) from None
