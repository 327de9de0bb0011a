"""The few operations that publishing needs of a place, and the way from a location to them.

Everything else reads a repository as a local folder. A command gets that folder from
`open_repository`, and so works on a bucket with no code of its own.
"""

import atexit
import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

from tritonproof.buckets.client import Bucket
from tritonproof.files import replace_text, scratch_folder
from tritonproof.model_repository import lock, staging
from tritonproof.model_repository.bucket_storage import BucketStorage
from tritonproof.model_repository.dependencies import needed_paths
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.mirror import Mirror
from tritonproof.spec.locations import BucketUrl, Location


class Storage(Protocol):
    """Changes one model of a repository. Every path lies under the root of its `ModelFolder`."""

    def locked(self, timeout: float) -> AbstractContextManager[None]:
        """Keep all other writers of the model out. The other methods need this."""

    def add_folder(self, source: Path, target: Path) -> None:
        """Bring in a version or a new model, so that Triton never loads a part of it."""

    def remove_folder(self, path: Path) -> None:
        """Delete a version or a stage, so that no part of it is ever taken for the whole."""

    def replace_text(self, path: Path, text: str) -> None:
        """Write a small file, so that readers see the old text or the new."""

    def clear_leftovers(self) -> None:
        """Delete what an interrupted call of the other methods left."""


class FolderStorage:
    """The storage of a model on a file system, which has `flock` and renames."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder

    def locked(self, timeout: float) -> AbstractContextManager[None]:
        return lock.locked(self._folder, timeout)

    def add_folder(self, source: Path, target: Path) -> None:
        staging.move_in(source, target, self._folder)

    def remove_folder(self, path: Path) -> None:
        staging.move_out(path, self._folder)

    def replace_text(self, path: Path, text: str) -> None:
        replace_text(path, text, self._folder.side_file("staged-text"))

    def clear_leftovers(self) -> None:
        staging.clear_leftovers(self._folder)


_MIRRORS: dict[Path, Mirror] = {}
# By process too, since a forked child must not change its parent's copy.
_OWN_ROOTS: dict[tuple[BucketUrl, int], Path] = {}


def open_repository(location: Location, copy_in: Path | None = None) -> Path:
    """Return the local folder through which a repository is read, as it is now.

    For a bucket that is a copy, in which large files appear once `fetch` asks for them. The copy is
    private to this process, unless `copy_in` names a folder for it.
    """
    if not isinstance(location, BucketUrl):
        return location.absolute()
    bucket = Bucket(location)
    root = copy_in or local_root(location)
    mirror = _MIRRORS.get(root) or _MIRRORS.setdefault(root, Mirror(bucket, root))
    # The credentials may have changed since an earlier command of this process.
    mirror.bucket = bucket
    mirror.refresh()
    return root


def local_root(location: Location) -> Path:
    """Return the folder that `open_repository` gives, without reading the repository again."""
    if not isinstance(location, BucketUrl):
        return location.absolute()
    key = (location, os.getpid())
    if key not in _OWN_ROOTS:
        stack = ExitStack()
        _OWN_ROOTS[key] = stack.enter_context(scratch_folder())
        atexit.register(lambda: stack.close() if key[1] == os.getpid() else None)
    return _OWN_ROOTS[key]


def mirror_at(root: Path) -> Mirror | None:
    """Return the copy of a bucket that this folder holds, or None for a plain folder."""
    return _MIRRORS.get(root)


def storage_of(folder: ModelFolder) -> Storage:
    """Return the storage that changes this model."""
    mirror = mirror_at(folder.root)
    return BucketStorage(mirror, folder) if mirror else FolderStorage(folder)


def fetch(folder: ModelFolder, version: int | None = None) -> ModelFolder:
    """Return the folder, with all on disk that this version needs, or else the served ones."""
    if mirror := mirror_at(folder.root):
        for path in needed_paths(folder, version):
            mirror.fetch(path.parent, versions=False)
            mirror.fetch(path)
    return folder
