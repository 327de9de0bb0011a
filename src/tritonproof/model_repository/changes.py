"""Tell which models of a repository differ from their namesakes in another."""

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tritonproof.model_repository.config import CONFIG_NAME
from tritonproof.model_repository.dependencies import all_that_runs
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.storage import mirror_at

# No server reads these.
_UNREAD = re.compile(r"(^|/)(\.git\w*|\.tritonproof[^/]*|\.DS_Store|__pycache__|README[^/]*)(/|$)")
_TEXT_SUFFIXES = (".py", ".pbtxt", ".json", ".yaml", ".yml")
_LARGEST_TEXT = 1 << 18
_PATH_PART = re.compile(r"""(?<=/)[\w.+@-]+|[\w.+@-]+(?=/)""")
# A script may also join a path from words, or import from a neighbour.
_QUOTED_PART = re.compile(r"""(?<=[/"'])[\w.+@-]+(?=[/"'])|(?<=from )\w+|(?<=import )\w+""")
_MD5 = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class _File:
    """A file of a repository. In a bucket it has an ETag, and may not have been downloaded."""

    path: Path
    size: int
    etag: str | None = None

    def equals(self, other: "_File") -> bool:
        if self.size != other.size:
            return False
        if self.etag and self.etag == other.etag:
            return True
        # An object that was uploaded in one piece has its MD5 for an ETag.
        for stored, local in ((self, other), (other, self)):
            if _MD5.fullmatch(stored.etag or "") and not local.etag and local._md5() == stored.etag:
                return True
        paths = _on_disk(self), _on_disk(other)
        return paths[0].samefile(paths[1]) or filecmp.cmp(*paths, shallow=False)

    def _md5(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _on_disk(file: _File) -> Path:
    if file.etag and (mirror := next(filter(None, map(mirror_at, file.path.parents)), None)):
        mirror.fetch(file.path)
    return file.path


def is_model(folder: ModelFolder) -> bool:
    """Say whether a folder has a config or a version. Any other holds what models share."""
    return (folder.path / CONFIG_NAME).exists() or bool(folder.versions())


def _files_by_folder(root: Path) -> dict[str, dict[str, _File]]:
    """List every file by its first folder. Those in the root itself are under ''."""
    found: dict[str, dict[str, _File]] = {}
    for key, file in _files_of(root):
        if not _UNREAD.search(key):
            found.setdefault(key.partition("/")[0] if "/" in key else "", {})[key] = file
    return found


def _files_of(root: Path) -> Iterator[tuple[str, _File]]:
    if mirror := mirror_at(root):
        for key, stored in mirror.objects.items():
            if not (root / key).is_dir():
                yield key, _File(root / key, stored.size, stored.etag.strip('"'))
        return
    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        # A link may lead back to a folder above it.
        is_circle = any(
            here.samefile(above) for above in here.parents if above.is_relative_to(root)
        )
        folders[:] = [] if is_circle else [each for each in folders if not _UNREAD.search(each)]
        for path in (here / name for name in names):
            if path.is_file():
                yield path.relative_to(root).as_posix(), _File(path, path.stat().st_size)


class Changes:
    """Compares a repository with its base. Both are as `open_repository` gave them."""

    def __init__(self, root: Path, base: Path) -> None:
        self.root = root
        self.base = base
        self._files = [_files_by_folder(each) for each in (root, base)]
        self._known: dict[str, str | None] = {}
        filecmp.clear_cache()
        _fetch_scripts(root)
        _fetch_scripts(base)

    def reason_to_run(self, name: str) -> str | None:
        """Name the first file that differs, of the model or of anything that it runs."""
        sides = (ModelFolder(root, name) for root in (self.root, self.base))
        names = dict.fromkeys(part.name for folder in sides for part in all_that_runs(folder))
        own = next(filter(None, map(self._changed_file, names)), None)
        has_script = any(
            key.endswith(".py") for each in names for key in self._files[0].get(each, ())
        )
        return own or (self._shared_change if has_script else None) or self._named_change(names)

    def _named_change(self, names: Iterable[str]) -> str | None:
        """A config or a script may hold a path into any other folder."""
        if not self._changed_folders:
            return None
        for file in (file for name in names for file in self._files[0].get(name, {}).values()):
            if file.path.suffix in _TEXT_SUFFIXES and file.size <= _LARGEST_TEXT:
                text = _on_disk(file).read_text(errors="replace")
                pattern = _QUOTED_PART if file.path.suffix == ".py" else _PATH_PART
                if named := self._changed_folders.intersection(pattern.findall(text)):
                    return self._changed_file(min(named))
        return None

    @cached_property
    def _changed_folders(self) -> set[str]:
        return {name for side in self._files for name in side if name and self._changed_file(name)}

    @cached_property
    def _shared_change(self) -> str | None:
        """A script may import or read whatever lies beside the models."""
        roots = (self.root, self.base)
        shared = (
            n for root in roots for n in model_names(root) if not is_model(ModelFolder(root, n))
        )
        return next(filter(None, map(self._changed_file, ("", *shared))), None)

    def _changed_file(self, name: str) -> str | None:
        if name not in self._known:
            new, old = (side.get(name, {}) for side in self._files)
            differing = (
                key
                for key in sorted({*new, *old})
                if key not in new or key not in old or not new[key].equals(old[key])
            )
            self._known[name] = next(differing, None) or self._changed_versions(name)
        return self._known[name]

    def _changed_versions(self, name: str) -> str | None:
        """An ensemble's version is an empty folder, which git does not keep."""
        if (
            name
            and len({tuple(ModelFolder(r, name).versions()) for r in (self.root, self.base)}) > 1
        ):
            return f"the versions of {name}"
        return None


def _fetch_scripts(root: Path) -> None:
    """What a script calls is read from its text, which a bucket's copy may lack."""
    if mirror := mirror_at(root):
        for key in mirror.objects:
            if key.endswith(".py") and not (root / key).exists():
                mirror.fetch(root / key)


def breaking_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """List what a client of the old config could trip over, as far as both configs say."""
    if not (old and new):
        return []
    found = []
    before, after = (int(config.get("max_batch_size", 0)) for config in (old, new))
    if after < before or (after and not before):
        found.append(f"max_batch_size was {before}, and is {after}")
    for side in ("input", "output"):
        if side in old and side in new:
            found += _tensor_changes(
                side, *({t.get("name"): t for t in c[side]} for c in (old, new))
            )
    streams = [bool(c.get("model_transaction_policy", {}).get("decoupled")) for c in (old, new)]
    if streams == [False, True]:
        found.append("it now answers only over a stream")
    return found


def _tensor_changes(side: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"the {side} '{name}' is gone" for name in old if name not in new)
    for name, tensor in new.items():
        was = old.get(name)
        if side == "input" and not tensor.get("optional") and (not was or was.get("optional")):
            yield f"the input '{name}' is now required"
        if was is None:
            continue
        old_type, new_type = (each.get("data_type") for each in (was, tensor))
        if old_type != new_type:
            yield f"the {side} '{name}' was {old_type}, and is {new_type}"
        before, after = (list(map(int, each.get("dims", ()))) for each in (was, tensor))
        # An input may take more than it did, and an output may promise more.
        wide, narrow = (after, before) if side == "input" else (before, after)
        if len(wide) != len(narrow) or any(
            a not in (-1, b) for a, b in zip(wide, narrow, strict=True)
        ):
            yield f"the {side} '{name}' had the dims {before}, and has {after}"
