"""Our errors already say what to do, so a test shows them without our stack."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from tritonproof.errors import TritonproofError


@contextmanager
def plainly() -> Iterator[None]:
    try:
        yield
    except TritonproofError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except TritonproofError as error:
        raise pytest.UsageError(str(error)) from None
