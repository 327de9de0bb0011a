"""Keep one local copy of each large file that came from elsewhere, under its SHA-256."""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tritonproof.files import cache_folder, fingerprint, link_or_copy, scratch_folder, sha256_of

MAX_BYTES = 20 << 30


def obtain(origin: object, target: Path, write: Callable[[Path], None]) -> None:
    """Put a file at `target` in one rename. `write` makes it, unless the cache has it intact.

    `origin` must change whenever the content does, as an object's URL with its ETag will.
    """
    with scratch_folder() as scratch:
        copy = scratch / "file"
        if not _take(origin, copy):
            copy.unlink(missing_ok=True)
            write(copy)
            remember(origin, copy)
        target.parent.mkdir(parents=True, exist_ok=True)
        copy.replace(target)


def remember(origin: object, path: Path) -> None:
    """Keep a file, as what `origin` holds. A cache that cannot be written only costs time."""
    with suppress(OSError):
        digest = sha256_of(path)
        files = cache_folder("files")
        temporary = files / f"{digest}.{secrets.token_hex(4)}"
        link_or_copy(path, temporary)
        temporary.replace(files / digest)
        # Renaming one link of a file over another does nothing.
        temporary.unlink(missing_ok=True)
        _note_of(origin).write_text(digest)
        _evict(files)


def _take(origin: object, target: Path) -> bool:
    with suppress(OSError, ValueError):
        digest = _note_of(origin).read_text()
        link_or_copy(cache_folder("files") / digest, target)
        return sha256_of(target) == digest
    return False


def _note_of(origin: object) -> Path:
    return cache_folder("file-hashes-v1") / fingerprint(origin)


def _evict(files: Path) -> None:
    # Each use makes a link, which sets the change time.
    found = sorted(((e.stat(), e.path) for e in os.scandir(files)), key=lambda f: -f[0].st_ctime)
    total = 0
    for status, path in found:
        total += status.st_size
        if total > MAX_BYTES:
            Path(path).unlink()
