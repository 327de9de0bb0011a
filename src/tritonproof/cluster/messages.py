"""Pack what passes between the driver and its workers."""

import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from tritonproof.errors import TritonproofError
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.session import Session

# A worker returns these in place of a result, since Ray would wrap them in errors of its own.
EXPECTED_ERRORS = (TritonproofError, ReferenceFailed)

LiveObjects = Mapping[str, object]


def live_objects(session: Session) -> LiveObjects:
    """Return the parts of a session that a comparison may refer to, such as the reference.

    These travel by name, and arrive as the other side's own. So the driver can investigate a
    worker's failure as if it had found it.
    """
    parts = {f"session.{name}": part for name, part in vars(session).items()}
    parts |= {f"comparator.{name}": part for name, part in vars(session.comparator).items()}
    return {
        name: part
        for name, part in parts.items()
        # What was measured on a worker is part of its finding, and so travels by value.
        if part is not session.comparator.tolerances
        and (hasattr(part, "__dict__") or callable(part))
    }


def pack(value: object, live: LiveObjects | None = None) -> bytes:
    """Return a value as compressed bytes."""
    names = {id(part): name for name, part in (live or {}).items()}

    class NamingPickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> str | None:
            return names.get(id(obj))

    buffer = io.BytesIO()
    (NamingPickler if names else pickle.Pickler)(buffer).dump(value)
    return zlib.compress(buffer.getvalue(), 1)


def unpack(message: bytes, live: LiveObjects | None = None) -> Any:
    """Return the value that `pack` was given, or raise it if it is an error."""

    class NamingUnpickler(pickle.Unpickler):
        def persistent_load(self, pid: str) -> object:
            return (live or {})[pid]

    value = NamingUnpickler(io.BytesIO(zlib.decompress(message))).load()
    if isinstance(value, EXPECTED_ERRORS):
        raise value
    return value
