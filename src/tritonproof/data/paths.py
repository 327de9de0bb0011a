"""Find the files that a data set names, and those that a folder holds."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from tritonproof.errors import InputError

_SPLIT_ORDER = ("val", "dev", "test", "train")


def located(given: str, folders: Sequence[Path], kind: str, where: str) -> Path:
    """Return the file at that path, from the first of the folders that has it."""
    # A path that Windows wrote has backslashes.
    spellings = dict.fromkeys([given.strip(), PureWindowsPath(given.strip()).as_posix()])
    for path in (folder / spelling for folder in folders for spelling in spellings):
        # Unlike pathlib, this is silent about a name that no file could have.
        if os.path.isfile(path):  # noqa: PTH113
            return path
    raise InputError(
        f"{where}: the {kind} {folders[0] / given.strip()} does not exist. Check the path, or name "
        "the folder that it starts from with --data-root."
    )


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the visible files under a folder in order of path, through any links."""
    real = folder.resolve()
    if real in above or not folder.is_dir():
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            yield from files_under(path, above | {real})
        elif path.is_file():
            yield path
        elif path.is_symlink():
            raise InputError(f"{path} is a link to nothing. Mend or remove it.")


def chosen_split(splits: Collection[str], wanted: str | None, folder: Path) -> str:
    """Return the split that the user named, or else the one that is meant for validation."""
    if wanted in splits:
        return str(wanted)
    # `val` is also spelt `valid`, `validation` and `val2017`.
    starts = [wanted[:3]] if wanted in ("val", "valid", "validation") else [wanted]
    for start in starts if wanted else _SPLIT_ORDER:
        if found := [name for name in splits if name.startswith(str(start))]:
            return found[0]
    if not wanted and len(splits) == 1:
        return next(iter(splits))
    if not any(splits):
        raise InputError(f"{folder} has no splits. Leave out --data-split.")
    problem = f"has no split '{wanted}'" if wanted else "has several splits"
    raise InputError(f"{folder} {problem}. Give --data-split one of: {', '.join(splits)}.")
