"""Reference outputs on disk, so that a second run need not compute them."""

import hashlib
import io
import sqlite3
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritonproof.core.reference import BaseReference
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.files import fingerprint
from tritonproof.progress import log
from tritonproof.tensors import Arrays, restored, storable

DEFAULT_MAX_BYTES = 2 << 30


class OutputStore:
    """Keeps arrays by key, and drops the least recently used past `max_bytes`.

    Several processes may share one store.
    """

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._database: sqlite3.Connection | None = None
        self._broken = False

    def close(self) -> None:
        """Close the database, which a later call would open again."""
        if self._database:
            self._database.close()
            self._database = None

    def get(self, key: str) -> Arrays | None:
        """Return what is stored under the key, or None if it is missing or damaged."""
        rows = self._execute("UPDATE entry SET used=? WHERE key=? RETURNING data", time.time(), key)
        if not rows:
            return None
        try:
            with np.load(io.BytesIO(rows[0][0])) as arrays:
                return {name: restored(array) for name, array in arrays.items()}
        except (zipfile.BadZipFile, ValueError, EOFError):
            return None

    def put(self, key: str, arrays: Arrays) -> None:
        """Store the arrays, and drop old entries until the store fits its limit."""
        data = io.BytesIO()
        np.savez(data, allow_pickle=False, **{n: storable(a) for n, a in arrays.items()})
        self._execute("REPLACE INTO entry VALUES (?, ?, ?)", key, time.time(), data.getvalue())
        while self._max_bytes and self._bytes_in_use() > self._max_bytes:
            oldest = "SELECT key FROM entry ORDER BY used LIMIT 1"
            if not self._execute(f"DELETE FROM entry WHERE key IN ({oldest}) RETURNING key"):
                break

    def _bytes_in_use(self) -> int:
        rows = self._execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(rows[0][0]) if rows else 0

    def _execute(self, statement: str, *values: object) -> list[tuple[bytes]]:
        """A cache that fails only costs time, so it must not fail the run."""
        if self._broken:
            return []
        try:
            if self._database is None:
                self._database = sqlite3.connect(
                    self._path, timeout=30, isolation_level=None, check_same_thread=False
                )
                self._database.executescript(
                    "PRAGMA synchronous=OFF;"
                    "CREATE TABLE IF NOT EXISTS entry (key TEXT PRIMARY KEY, used REAL, data BLOB);"
                    "CREATE INDEX IF NOT EXISTS by_use ON entry (used);"
                )
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            self._broken = True
            log.warning("Going on without the cache %s (%s). Delete it.", self._path, error)
            return []


class CachedRunner:
    """Runs each input once. `identity` must cover all else that the outputs depend on."""

    def __init__(self, inner: Runner, store: OutputStore, identity: str) -> None:
        self._inner = inner
        self._store = store
        self._identity = identity

    def run(self, inputs: Arrays) -> Arrays:
        digest = hashlib.sha256(self._identity.encode())
        for name in sorted(inputs):
            array = storable(inputs[name])
            digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
        key = digest.hexdigest()
        outputs = self._store.get(key)
        if outputs is None:
            outputs = self._inner.run(inputs)
            self._store.put(key, outputs)
        return outputs


@dataclass(frozen=True)
class CachedReference:
    """A reference, and the stores that keep its outputs."""

    source: BaseReference
    stores: Sequence[OutputStore]

    def remembering(self, run: Callable[[Arrays], Arrays], settings: object) -> Runner:
        """Cache any computation on the reference. `settings` must tell it from all others."""
        runner: Runner = FunctionRunner(run)
        for store in self.stores:
            runner = CachedRunner(runner, store, fingerprint([self.source.cache_key, settings]))
        return runner

    @property
    def uncached(self) -> "CachedReference":
        """The same reference, computed anew for every input."""
        return CachedReference(self.source, ())
