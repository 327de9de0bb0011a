"""Change a model in a bucket, where nothing can be renamed and a lock is only a lease.

A config, manifest or ledger is replaced only if it is still the one that was read under the lease.
The lease names each such write beforehand. Whoever takes it over first gives a new stamp to the
object of any that has not arrived, so that the write must fail. Triton watches these objects, so
the others are left alone.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tritonproof.buckets.failures import AccessDenied, ObjectChanged
from tritonproof.errors import InputError, TritonproofError
from tritonproof.model_repository.config import CONFIG_NAME
from tritonproof.model_repository.layout import ModelFolder, stage_owner
from tritonproof.model_repository.lease import Lease
from tritonproof.model_repository.ledger import Ledger
from tritonproof.model_repository.manifest import MANIFEST_NAME
from tritonproof.model_repository.mirror import PLACEHOLDER, Mirror
from tritonproof.model_repository.stamps import stamped

# A polling Triton goes by the newest time in a model's folder, which S3 gives in whole seconds. It
# would miss a config that came in the same second as the file before it.
CLOCK_STEP_SECONDS = 1.0


class BucketStorage:
    """The storage of a model in a bucket. The mirror follows every change."""

    def __init__(self, mirror: Mirror, folder: ModelFolder) -> None:
        self._mirror = mirror
        self._bucket = mirror.bucket
        self._folder = folder
        self._lease = Lease(mirror.bucket, folder)
        self._last_change = 0.0
        # As read when the lease was taken, or as written since. So any other write is a conflict.
        self._etags: dict[str, str] = {}

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        self._require_loadable_name()
        with self._lease.held(timeout):
            self._last_change = time.monotonic()
            self._read_afresh()
            self._shut_out_earlier_holder()
            yield

    def add_folder(self, source: Path, target: Path) -> None:
        key = self._mirror.key_of(target)
        if "/" in key:
            self._add_version(source, key)
        elif key == self._folder.name:
            self._add_model(source, key)
        else:
            self._add_stage(source, key)

    def remove_folder(self, path: Path) -> None:
        key = self._mirror.key_of(path)
        if "/" not in key:
            # A placeholder that stayed would keep Triton from starting. So first find out, on a
            # key that no stage has, whether deleting is allowed.
            self._bucket.delete(f"{key}/{MANIFEST_NAME}")
            self._replace(f"{key}/{CONFIG_NAME}", PLACEHOLDER.encode())
        self._delete_folder(key)

    def replace_text(self, path: Path, text: str) -> None:
        key = self._mirror.key_of(path)
        if path.name == CONFIG_NAME:
            time.sleep(max(0, self._last_change + CLOCK_STEP_SECONDS - time.monotonic()))
        self._replace(key, text.encode())

    def clear_leftovers(self) -> None:
        for key in sorted(filter(self._is_ours, self._mirror.unfinished)):
            self._delete_folder(key)

    def _require_loadable_name(self) -> None:
        """Refuse a new model whose path Triton could not parse in `s3://host:port/bucket/path`."""
        host = urlsplit(self._bucket.endpoint or "//s3.amazonaws.com").hostname or ""
        name = self._folder.name
        usable = re.sub(r"[^0-9a-zA-Z._-]", "-", name)
        if name != usable and not (host.endswith(".amazonaws.com") or self._folder.versions()):
            raise InputError(
                f"Triton cannot load a model named '{name}' from a store other than Amazon's. "
                f"Keep to letters, digits and . _ -, as with --name {usable}."
            )

    def _add_version(self, source: Path, key: str) -> None:
        files = _files_but_config(source, key)
        with self._taken_back_on_error(list(files)):
            self._upload(files)
        self._mirror.refresh()

    def _add_model(self, source: Path, key: str) -> None:
        files = _files_but_config(source, key)
        config = f"{key}/{CONFIG_NAME}"
        own_placeholder = None if config in self._etags else config
        self._replace(config, PLACEHOLDER.encode())
        with self._taken_back_on_error(list(files), own_placeholder):
            self._upload(files)
        # This is the commit, which may have taken effect even if it raises.
        self._replace(config, (source / CONFIG_NAME).read_bytes())

    def _add_stage(self, source: Path, key: str) -> None:
        files = _files_but_config(source, key)
        config = f"{key}/{CONFIG_NAME}"
        self._replace(config, PLACEHOLDER.encode())
        with self._taken_back_on_error([config, *files]):
            self._upload(files)
            # A store that ignores If-Match on a missing object accepts this even if a new holder
            # has deleted the stage. The renewal then fails, and it is taken back.
            self._replace(config, (source / CONFIG_NAME).read_bytes())
            self._lease.renew()

    def _upload(self, files: Mapping[str, Path]) -> None:
        for key, path in files.items():
            self._lease.renew()
            self._etags[key] = self._bucket.upload(path, key)
            self._mirror.remember(key, self._etags[key], path)
        self._lease.renew()
        self._last_change = time.monotonic()

    def _shut_out_earlier_holder(self) -> None:
        ledger = self._folder.side_file("ledger").name
        records = {ledger: Ledger().model_dump_json().encode()} | self._mirror.records
        ours = {key: self._etags.get(key) for key in records if key == ledger or self._is_ours(key)}
        if self._lease.in_flight is None:
            self._lease.in_flight = ours
        expected = self._lease.in_flight
        for key, etag in expected.items():
            if key in ours and ours[key] == etag:
                # The earlier holder's write may yet come first, and then counts as made in time.
                with suppress(ObjectChanged):
                    self._put(key, records[key])
        self._lease.in_flight = {}
        if expected:
            self._read_afresh()

    def _read_afresh(self) -> None:
        self._mirror.refresh()
        self._etags = {key: stored.etag for key, stored in self._mirror.objects.items()}

    def _is_ours(self, key: str) -> bool:
        name = key.partition("/")[0]
        return self._folder.name in (name, (stage_owner(name) or [None])[0])

    def _replace(self, key: str, content: bytes) -> None:
        self._put(key, content)
        self._mirror.refresh()

    def _put(self, key: str, content: bytes) -> None:
        content = stamped(content, is_json=not key.rpartition("/")[2].startswith(CONFIG_NAME))
        etag = self._etags.get(key)
        try:
            # The renewal also proves that the ETag is from before any takeover.
            with self._lease.announcing(key, etag):
                self._etags[key] = self._bucket.replace(key, content, etag)
        except ObjectChanged:
            # If a takeover was the cause, this says so.
            self._lease.renew()
            raise
        if "/" in key:
            self._last_change = time.monotonic()

    def _delete_folder(self, key: str) -> None:
        objects = self._mirror.objects
        keys = self._mirror.keys_under(key)
        config = f"{key}/{CONFIG_NAME}"
        # The model's own placeholder stays until a publish replaces it. Some stores ignore If-Match
        # on a missing object, and would then accept the commit of the writer that left it.
        kept = {config} if key == self._folder.name else set()
        doomed = sorted(set(keys) - kept, key=lambda k: (not _is_manifest(k), k == config, k))
        try:
            for each in doomed:
                self._lease.renew()
                self._bucket.delete(each)
                # A listing does not tell an empty file from a folder's marker.
                if not objects[each].size:
                    self._bucket.delete_marker(each)
                self._etags.pop(each, None)
        except AccessDenied:
            # The writer goes on, and must see what is left.
            self._mirror.refresh()
            raise
        self._mirror.refresh()

    @contextmanager
    def _taken_back_on_error(
        self, uploads: list[str], placeholder: str | None = None
    ) -> Iterator[None]:
        """Delete a failed upload. No version number is used twice, so that needs no lease."""
        try:
            yield
        except BaseException:
            with suppress(TritonproofError):
                for key in reversed(uploads):
                    self._bucket.delete(key)
                if placeholder:
                    self._lease.renew()
                    self._bucket.delete(placeholder)
            raise


def _files_but_config(source: Path, key: str) -> dict[str, Path]:
    """Return a folder's files by their keys, in the order of upload, which ends with manifests."""
    paths = (path for path in source.rglob("*") if path.is_file())
    files = {f"{key}/{path.relative_to(source).as_posix()}": path for path in paths}
    keys = files.keys() - {f"{key}/{CONFIG_NAME}"}
    return {each: files[each] for each in sorted(keys, key=lambda k: (_is_manifest(k), k))}


def _is_manifest(key: str) -> bool:
    return key.split("/")[2:] == [MANIFEST_NAME]
