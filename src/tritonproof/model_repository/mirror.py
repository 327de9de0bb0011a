"""Keep a local folder like a repository in a bucket, so that code for folders can read it.

Configs, manifests and ledgers are always there. The files of a version come when they are asked
for. What a writer has not finished is left out, as it is in a folder until its rename.
"""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tritonproof import file_cache
from tritonproof.buckets.client import Bucket, StoredObject
from tritonproof.buckets.failures import ObjectChanged
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.config import CONFIG_NAME
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.ledger import Ledger
from tritonproof.model_repository.manifest import MANIFEST_NAME
from tritonproof.model_repository.origins import ORIGINS

# A new model has this config while its files arrive. The name is not its folder's, so Triton
# passes over the model before it loads anything, and stays ready.
PLACEHOLDER = 'name: "unfinished: tritonproof is publishing this model, or was stopped"\n'

_RECORD = re.compile(
    rf"\.tritonproof=[^/]+=ledger|[^/]+/({re.escape(CONFIG_NAME)}|\d+/{re.escape(MANIFEST_NAME)})"
)
_VERSION = re.compile(r"[^/]+/(\d+)(/.*)?")
_ATTEMPTS = 8
_READERS = 16


class Mirror:
    """A local copy of the repository in a bucket."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self.bucket = bucket
        self.root = root
        # Every object as last listed, and the content of the configs, manifests and ledgers.
        self.objects: dict[str, StoredObject] = {}
        self.records: dict[str, bytes] = {}
        # The keys of the models and versions that are unfinished, and so are not in the copy.
        self.unfinished: set[str] = set()
        self._files: dict[str, StoredObject] = {}
        # The ETag of each file that this process has put in the copy.
        self._placed: dict[str, str] = {}
        self._lock = threading.RLock()
        ORIGINS[root] = bucket.url

    def key_of(self, path: Path) -> str:
        """Return the key of the object that a path in the copy stands for."""
        return path.relative_to(self.root).as_posix()

    def keys_under(self, key: str) -> list[str]:
        """Return the keys of all objects in a folder, and of the folder's marker if it has one."""
        return [each for each in self.objects if f"{each}/".startswith(f"{key}/")]

    def refresh(self, with_served_files: bool = False) -> None:
        """Bring the copy up to date.

        `with_served_files` is for a copy that Triton polls: a config then comes after its files.
        """
        with self._lock:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    self._read_bucket()
                    self._update_copy(with_served_files)
                    break
                except ObjectChanged:
                    if not attempts_left:
                        raise

    def fetch(self, path: Path, versions: bool = True) -> None:
        """Download a file or a folder. Without `versions`, leave a model's versions out."""
        start = f"{self.key_of(path)}/"
        with self._lock:
            for key in self._files:
                if f"{key}/".startswith(start) and (versions or not _VERSION.fullmatch(key)):
                    self._place(key)

    def remember(self, key: str, etag: str, source: Path) -> None:
        """Keep a file that was just uploaded, so that it need not be downloaded."""
        file_cache.remember(self._origin(key, etag), source)

    def _read_bucket(self) -> None:
        objects = self.bucket.objects()

        def content(key: str) -> bytes:
            if key in self.records and self.objects[key].etag == objects[key].etag:
                return self.records[key]
            found = self.bucket.read(key)
            # A config that is newer than the listing may pin a version that the listing lacks.
            if not found or found[1].etag != objects[key].etag:
                raise ObjectChanged(f"{self.bucket.url}/{key} keeps changing. Run again.")
            return found[0]

        keys = [key for key in objects if _RECORD.fullmatch(key)]
        with ThreadPoolExecutor(_READERS) as pool:
            self.records = dict(zip(keys, pool.map(content, keys), strict=True))
        self.objects = objects
        names = {key.partition("/")[0] for key in objects if "/" in key}
        self.unfinished = {key for name in names for key in self._unfinished_parts(name)}

    def _unfinished_parts(self, name: str) -> list[str]:
        if self.records.get(f"{name}/{CONFIG_NAME}", b"").startswith(PLACEHOLDER.encode()):
            return [name]
        try:
            record = self.records[ModelFolder(self.root, name).side_file("ledger").name]
            ledger = Ledger.model_validate_json(record)
        except (KeyError, ValueError):
            return []
        versions = set(ledger.abandoned)
        # A version's manifest is the last of its files to come, and the first to go.
        if ledger.pending and f"{name}/{ledger.pending}/{MANIFEST_NAME}" not in self.objects:
            versions.add(ledger.pending)
        versions |= {each for each in ledger.issued if self._is_only_markers(f"{name}/{each}")}
        return [f"{name}/{each}" for each in versions - set(self._served(name, []))]

    def _is_only_markers(self, key: str) -> bool:
        """Say whether a folder has a marker and no content, as release 0.1.0's prune left it."""
        return key in self.objects and not any(self.objects[k].size for k in self.keys_under(key))

    def _served(self, name: str, present: list[int]) -> list[int]:
        text = self.records.get(f"{name}/{CONFIG_NAME}", b"").decode(errors="replace")
        with suppress(configs.ConfigSyntaxError):
            return configs.served_versions(configs.parse(text), present)
        return []

    def _update_copy(self, with_served_files: bool) -> None:
        hidden = tuple(f"{key}/" for key in self.unfinished)
        keys = {
            key
            for key in self.objects
            if ("/" in key or key in self.records) and not f"{key}/".startswith(hidden)
        }
        folders = {parent.as_posix() for key in keys for parent in Path(key).parents}
        # Some tools store a folder as an empty object, and an ensemble needs an empty version.
        folders |= {k for k in keys if not self.objects[k].size and re.fullmatch(r"[^/]+/\d+", k)}
        self._files = {key: self.objects[key] for key in sorted(keys - folders)}
        wanted = [key for key in self._files if key in self.records]
        if with_served_files:
            self._guard_new_models(folders)
            wanted = self._served_files(folders) + wanted
        for key in sorted(wanted, key=lambda key: key.endswith(f"/{CONFIG_NAME}")):
            self._place(key)
        for key in folders:
            (self.root / key).mkdir(parents=True, exist_ok=True)
        self._remove_others(folders)

    def _guard_new_models(self, folders: set[str]) -> None:
        for path in (self.root / key for key in folders if "/" not in key):
            if not path.exists():
                path.mkdir()
                (path / CONFIG_NAME).write_text(PLACEHOLDER)

    def _served_files(self, folders: set[str]) -> list[str]:
        present: dict[str, list[int]] = {}
        for name, _, version in (key.partition("/") for key in folders):
            if version.isdecimal():
                present.setdefault(name, []).append(int(version))
        unserved = tuple(
            f"{name}/{version}/"
            for name, versions in present.items()
            for version in set(versions) - set(self._served(name, sorted(versions)))
        )
        return [key for key in self._files if not key.startswith(unserved)]

    def _place(self, key: str) -> None:
        stored = self._files[key]
        path = self.root / key
        if self._placed.get(key) == stored.etag and path.exists():
            return
        if key in self.records:
            temporary = self.root / f".tritonproof-incoming-{os.getpid()}"
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(self.records[key])
            temporary.replace(path)
        else:
            download = partial(self.bucket.download, stored)
            file_cache.obtain(self._origin(key, stored.etag), path, download)
        self._placed[key] = stored.etag

    def _remove_others(self, folders: set[str]) -> None:
        for path in sorted(self.root.rglob("*"), reverse=True):
            key = self.key_of(path)
            stored = self._files.get(key)
            if not path.is_dir():
                if stored is None or self._placed.get(key, stored.etag) != stored.etag:
                    path.unlink()
            elif key not in folders:
                path.rmdir()

    def _origin(self, key: str, etag: str) -> object:
        return [self.bucket.endpoint, self.bucket.url, key, etag]
