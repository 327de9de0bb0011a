"""Bring a finished folder into the repository without Triton ever seeing a part of it.

Triton takes any folder in the root for a model, but ignores plain files there. So the slow part,
copying and flushing, goes to plain files in the root. They are then gathered into a folder by
renames alone, in a shelter where Triton does not look, and that folder is renamed into place.
"""

import errno
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tritonproof.files import fingerprint, flush, link_or_copy
from tritonproof.model_repository.layout import ModelFolder, model_names

_NO_SHELTER_HERE = (errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)


def move_in(source: Path, target: Path, folder: ModelFolder) -> None:
    """`target` appears whole, in one rename."""
    staged = {}
    for number, path in enumerate(path for path in sorted(source.rglob("*")) if path.is_file()):
        copy = folder.side_file(f"staged-{number}")
        link_or_copy(path, copy)
        flush(copy)
        staged[path.relative_to(source)] = copy

    shelter = _open_shelter(folder, target.parent)
    for relative, copy in staged.items():
        (shelter / relative).parent.mkdir(exist_ok=True, parents=True)
        shutil.move(copy, shelter / relative)
    for directory in {(shelter / relative).parent for relative in staged} | {shelter}:
        flush(directory)
    shelter.rename(target)
    flush(target.parent)


def move_out(path: Path, folder: ModelFolder) -> None:
    """Remove a version or a stage in one rename, so that no half is ever left under its name."""
    bin_ = _open_shelter(folder, path.parent, leaving=path)
    path.rename(bin_ / "removed")
    flush(path.parent)
    shutil.rmtree(bin_)


def clear_leftovers(folder: ModelFolder) -> None:
    prefix = folder.side_file("staged").name
    for path in folder.root.iterdir():
        if path.name.startswith(prefix):
            path.unlink(missing_ok=True)
    for place in _places(folder):
        shutil.rmtree(place / _shelter_name(folder), ignore_errors=True)


def _shelter_name(folder: ModelFolder) -> str:
    return f".tritonproof-staging-{fingerprint([folder.root.resolve().name, folder.name])[:12]}"


def _places(folder: ModelFolder) -> Iterator[Path]:
    """Best first. The root itself is left only for the first model on a mount of its own."""
    if folder.path.is_dir():
        yield folder.path
    yield folder.root.resolve().parent
    yield from (folder.root / name for name in model_names(folder.root) if name[0] != ".")
    yield folder.root


def _open_shelter(folder: ModelFolder, destination: Path, leaving: Path | None = None) -> Path:
    for place in (place for place in _places(folder) if place != leaving):
        shelter = place / _shelter_name(folder)
        if place in (destination, folder.root):
            shelter.mkdir()
            return shelter
        # Only a rename can tell: a bind mount has the same device as its parent.
        scout = folder.side_file("staged-scout")
        try:
            scout.touch()
            shelter.mkdir()
            scout.rename(shelter / "scout")
            (shelter / "scout").unlink()
            return shelter
        except OSError as error:
            with suppress(OSError):
                shelter.rmdir()
            if error.errno not in _NO_SHELTER_HERE:
                raise
    raise AssertionError("the root is always the last place")
