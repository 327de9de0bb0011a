"""List, read and write the objects under one prefix of a bucket."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from tritonproof import progress
from tritonproof.buckets.failures import (
    GIVE_CREDENTIALS,
    ObjectChanged,
    Unavailable,
    endpoint,
    explained,
    retries_made,
)
from tritonproof.errors import InputError, missing_extra
from tritonproof.spec.locations import BucketUrl

PART_BYTES = 16 << 20
RETRIES = 5
# A small request that gets no answer must be tried again well within the term of a lease.
REQUEST_SECONDS = 20
_PART_SECONDS = 120
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 4
_FIRST_PAUSE_SECONDS = 0.1
# Unless one of these groups is set in full, obstore asks the instance metadata service.
_CREDENTIAL_VARIABLES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)

_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class StoredObject:
    """One object, as the store describes it. Its key is relative to the prefix."""

    key: str
    size: int
    etag: str
    # In seconds since 1970, by the store's clock.
    modified: float

    @classmethod
    def of(cls, key: str, meta: Any) -> "StoredObject":
        """Make one from obstore's description of an object."""
        return cls(key, meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())


class Bucket:
    """The objects under a URL. The endpoint and credentials come from the `AWS_*` variables."""

    def __init__(self, url: BucketUrl) -> None:
        self.url = url
        self.endpoint = endpoint()
        self._store = _open_store(url, REQUEST_SECONDS)

    @cached_property
    def _file_store(self) -> Any:
        return _open_store(self.url, _PART_SECONDS)

    def objects(self) -> dict[str, StoredObject]:
        """Return every object by its key."""
        listed = self._request("list", "", lambda: self._store.list(chunk_size=1000).collect())
        return {meta["path"]: StoredObject.of(meta["path"], meta) for meta in listed}

    def describe(self, key: str) -> StoredObject | None:
        """Return an object's description, or None if there is no such object."""
        with suppress(ObjectChanged):
            return StoredObject.of(key, self._request("read", key, lambda: self._store.head(key)))
        return None

    def read(self, key: str) -> tuple[bytes, StoredObject] | None:
        """Return a small object's content and description, or None if there is no such object."""

        def get() -> tuple[bytes, StoredObject]:
            result = self._store.get(key)
            described = StoredObject.of(key, result.meta)
            return bytes(result.bytes()), described

        with suppress(ObjectChanged):
            return self._request("read", key, get)
        return None

    def download(self, stored: StoredObject, target: Path) -> None:
        """Copy an object to a file in parts. Raises ObjectChanged if it is no longer as listed."""

        def get_part(start: int) -> Any:
            end = min(start + PART_BYTES, stored.size)
            options = {"if_match": stored.etag, "range": (start, end)}
            return self._file_store.get(stored.key, options=options).bytes()

        with target.open("wb") as file, _showing("Downloading", stored.key, stored.size) as advance:
            for start in range(0, stored.size, PART_BYTES):
                part = self._request("read", stored.key, partial(get_part, start))
                advance(file.write(part))

    def upload(self, source: Path, key: str) -> str:
        """Copy a file to an object in parts, and return its ETag. It appears only when whole."""
        size = source.stat().st_size
        part_bytes = max(PART_BYTES, size // _MAX_PARTS + 1)
        with source.open("rb") as file, _showing("Uploading", key, size) as advance:

            def parts() -> Iterator[bytes]:
                while part := file.read(part_bytes):
                    yield part
                    advance(len(part))

            def put() -> str:
                file.seek(0)
                content = parts() if size > part_bytes else file.read()
                sizes = {"chunk_size": part_bytes, "max_concurrency": _PARTS_IN_FLIGHT}
                return self._file_store.put(key, content, **sizes)["e_tag"]

            return self._request("write", key, put)

    def write(self, key: str, content: bytes) -> None:
        """Write a small object, whatever is there."""
        self._request("write", key, lambda: self._store.put(key, content))

    def replace(self, key: str, content: bytes, etag: str | None) -> str:
        """Write an object only if it has this ETag, or is absent for None. Return the new ETag.

        Raises ObjectChanged otherwise. No other write may ever have had the same content.
        """
        mode = "create" if etag is None else {"e_tag": etag}
        try:
            result = self._request("write", key, lambda: self._store.put(key, content, mode=mode))
            return result["e_tag"]
        except ObjectChanged:
            # If only the reply was lost, then the retry has collided with our own write.
            found = self.read(key)
            if found and found[0] == content:
                return found[1].etag
            raise

    def delete(self, key: str) -> None:
        """Delete an object, if it is there."""
        with suppress(ObjectChanged):
            self._request("delete", key, lambda: self._store.delete(key))

    def delete_marker(self, key: str) -> None:
        """Delete `key/`, the empty object that some tools store for a folder. It lists as `key`."""
        # obstore drops the last slash of a key. But it puts one after the bucket's name, so the
        # marker is the root of a "bucket" whose name is the marker's whole path.
        path = quote(f"{self.url}/{key}".removeprefix("s3://"))
        address = {"bucket": path, "prefix": None, "virtual_hosted_style_request": False}
        store = _open_store(self.url, REQUEST_SECONDS, **address)
        with suppress(ObjectChanged):
            self._request("delete", key, lambda: store.delete(""))

    def _request(self, verb: str, key: str, send: Callable[[], _Reply]) -> _Reply:
        """Call `send`, with the retries that obstore leaves out.

        It never repeats a conditional write or a delete after a reset or a timeout. Ours are safe
        to repeat.
        """
        from obstore.exceptions import BaseError

        give_up = time.monotonic() + 3 * REQUEST_SECONDS
        failures = 0
        while True:
            try:
                return send()
            except (BaseError, FileNotFoundError) as error:
                problem = explained(error, self.url, verb, key)
                failures += 1 + retries_made(error)
            is_spent = failures > RETRIES or time.monotonic() > give_up
            if is_spent or not isinstance(problem, Unavailable):
                raise problem
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1))


def _open_store(url: BucketUrl, seconds: float, **overrides: Any) -> Any:
    try:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store
    except ImportError as error:
        raise missing_extra(url, "s3") from error
    # obstore itself does not heed this variable.
    if _is_on("AWS_EC2_METADATA_DISABLED") and not _is_on("AWS_SKIP_SIGNATURE"):
        _require_credentials(url)
    address = _checked_endpoint()
    timeout = timedelta(seconds=seconds)
    place: dict[str, Any] = {"bucket": url.bucket, "prefix": url.prefix or None} | overrides
    try:
        return S3Store(
            **place,
            # A bulk delete reports a denial inside a reply of success.
            disable_bulk_delete=True,
            client_options={"allow_http": bool(address), "timeout": timeout},
            retry_config={"max_retries": RETRIES, "retry_timeout": 3 * timeout},
        )
    except (BaseError, ValueError):
        raise InputError(
            f"Cannot open {url} with these AWS_* variables. {GIVE_CREDENTIALS}, and check the rest."
        ) from None


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1", "on", "yes", "y")


def _require_credentials(url: BucketUrl) -> None:
    if any(all(map(os.environ.get, group)) for group in _CREDENTIAL_VARIABLES):
        return
    advice = GIVE_CREDENTIALS
    for first, *rest in _CREDENTIAL_VARIABLES:
        if os.environ.get(first):
            advice = f"{first} works only together with {rest[0]}. Set that too"
    raise InputError(f"Found no credentials for {url}. {advice}.")


def _checked_endpoint() -> str | None:
    address = endpoint()
    with suppress(ValueError):
        parts = urlsplit(address or "https://default")
        plain = not set(address or "") & set("@? \n") and parts.port != 0
        if parts.scheme in ("http", "https") and parts.hostname and plain:
            return address
    raise InputError("AWS_ENDPOINT_URL should be like https://host:9000, with no credentials.")


@contextmanager
def _showing(verb: str, key: str, size: int) -> Iterator[Any]:
    """Show the progress of a file of several parts, and yield a function that takes bytes."""
    if size <= PART_BYTES:
        yield lambda _: None
        return
    with progress.counting(f"{verb} {key}", size >> 20, "MiB") as advance:
        yield lambda count: advance(count >> 20)
