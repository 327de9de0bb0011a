"""Bring a finished folder into the repository without Triton ever seeing a part of it.

Triton takes any folder in the root for a model, but ignores plain files there. So the slow part,
copying and flushing, goes to plain files in the root. They are then gathered into a folder by
renames alone, in a place where Triton does not look, and that folder is renamed into place.
"""

import errno
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tritonproof.files import fingerprint, flush
from tritonproof.model_repository.layout import ModelFolder, model_names

_CANNOT_STAGE_HERE = (errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)


def move_in(source: Path, target: Path, folder: ModelFolder) -> None:
    """Copy the folder `source` to `target`, which appears whole in one rename."""
    staged = {}
    for number, path in enumerate(path for path in sorted(source.rglob("*")) if path.is_file()):
        copy = folder.side_file(f"staged-{number}")
        # Not a hard link: Triton reloads a file when another link to it comes or goes.
        shutil.copyfile(path, copy)
        flush(copy)
        staged[path.relative_to(source)] = copy

    staging = _make_staging_folder(folder, target.parent)
    for relative, copy in staged.items():
        (staging / relative).parent.mkdir(exist_ok=True, parents=True)
        shutil.move(copy, staging / relative)
    for directory in {(staging / relative).parent for relative in staged} | {staging}:
        flush(directory)
    staging.rename(target)
    flush(target.parent)


def move_out(path: Path, folder: ModelFolder) -> None:
    """Remove a version or a stage in one rename, so that no half is ever left under its name."""
    staging = _make_staging_folder(folder, path.parent, leaving=path)
    path.rename(staging / "removed")
    flush(path.parent)
    shutil.rmtree(staging)


def clear_leftovers(folder: ModelFolder) -> None:
    """Delete the staged files and folders that an interrupted writer of this model left."""
    prefix = folder.side_file("staged").name
    for path in folder.root.iterdir():
        if path.name.startswith(prefix):
            path.unlink(missing_ok=True)
    for place in _places(folder):
        shutil.rmtree(place / _staging_name(folder), ignore_errors=True)


def _staging_name(folder: ModelFolder) -> str:
    return f".tritonproof-staging-{fingerprint([folder.root.resolve().name, folder.name])[:12]}"


def _places(folder: ModelFolder) -> Iterator[Path]:
    """Yield the folders that could hold a staging folder, best first.

    The root itself is needed only for the first model on a mount of its own.
    """
    if folder.path.is_dir():
        yield folder.path
    yield folder.root.resolve().parent
    yield from (folder.root / name for name in model_names(folder.root) if name[0] != ".")
    yield folder.root


def _make_staging_folder(
    folder: ModelFolder, destination: Path, leaving: Path | None = None
) -> Path:
    for place in (place for place in _places(folder) if place != leaving):
        staging = place / _staging_name(folder)
        if place in (destination, folder.root):
            staging.mkdir()
            return staging
        # Only a rename can tell: a bind mount has the same device as its parent.
        trial = folder.side_file("staged-trial")
        try:
            trial.touch()
            staging.mkdir()
            trial.rename(staging / "trial")
            (staging / "trial").unlink()
            return staging
        except OSError as error:
            with suppress(OSError):
                staging.rmdir()
            if error.errno not in _CANNOT_STAGE_HERE:
                raise
    raise AssertionError("the root is always the last place")
