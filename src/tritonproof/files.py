"""Helpers for the cache folder, for hashes, and for writes that must survive a crash."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tritonproof.errors import EnvironmentProblem

CACHE_VARIABLE = "TRITONPROOF_CACHE"


def cache_folder(part: str) -> Path:
    """Return the named subfolder of the user's cache, creating it if needed."""
    from platformdirs import user_cache_path

    root = Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("tritonproof"))
    folder = root.absolute() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EnvironmentProblem(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            f"Set {CACHE_VARIABLE} to a folder that you can write to."
        ) from error
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder for large files, and delete it afterwards.

    Each folder is locked while it is in use, so this also clears those that killed runs left.
    """
    from filelock import FileLock, Timeout

    parent = cache_folder("scratch")
    with FileLock(parent / "sweep.lock"):
        for other in (path for path in parent.iterdir() if path.is_dir()):
            try:
                with FileLock(other / "owner.lock", timeout=0):
                    shutil.rmtree(other, ignore_errors=True)
            except (Timeout, OSError):
                continue
        folder = Path(tempfile.mkdtemp(dir=parent))
        owner = FileLock(folder / "owner.lock")
        owner.acquire()
    try:
        (folder / "work").mkdir()
        yield folder / "work"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        owner.release()


def sha256_of(path: Path) -> str:
    """Return the SHA-256 hash of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: object) -> str:
    """Return a hash of a value's JSON, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def flush(path: Path) -> None:
    """Force a file's data, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` only once it is whole and on disk."""
    temporary = temporary or path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        flush(temporary)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    flush(path.parent)


def replace_text(path: Path, text: str, temporary: Path) -> None:
    """Write through `temporary`, so that readers see the old text or the new, never a part."""
    with replacing(path, temporary):
        temporary.write_text(text, encoding="utf-8")


def write_text(path: Path, text: str) -> None:
    """Write a file for the user, whole or not at all."""
    with replacing(path.resolve()) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy where a link is not possible."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
