"""Let one process at a time change a model in a bucket, by a lease made with conditional writes.

Its holder renews it in the background. One that is not renewed in time may be taken over.
"""

import math
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from tritonproof.buckets.client import Bucket
from tritonproof.buckets.failures import ObjectChanged
from tritonproof.errors import EnvironmentProblem, InputError, TritonproofError
from tritonproof.model_repository import lock
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log

SECONDS_VARIABLE = "TRITONPROOF_LEASE_SECONDS"
_DEFAULT_SECONDS = 60.0
_RENEWALS_IN_A_TERM = 6
_SECONDS_BETWEEN_LOOKS = 0.5


class LeaseLost(EnvironmentProblem):
    """The holder of a lease failed to renew it in time, and may write no more."""


class _LeaseRecord(BaseModel):
    format_version: int = 1
    # None once it is released.
    holder: str | None = None
    seconds: float = _DEFAULT_SECONDS
    # Whether its last holder knows that none of its writes is still on the way.
    settled: bool = False
    # The writes that may be on the way: the ETag that each expects, by its key. Release 0.1.0
    # named none, so None stands for any.
    in_flight: dict[str, str | None] | None = None
    stamp: str = ""


class Lease:
    """The right to change one model in a bucket."""

    def __init__(self, bucket: Bucket, folder: ModelFolder) -> None:
        self._bucket = bucket
        self._folder = folder
        self._key = folder.side_file("lease").name
        self._seconds = _term()
        self._holder = lock.this_process()
        # Starts the stamp of every record that this holder writes.
        self._signature = secrets.token_hex(8)
        self._etag: str | None = None
        self._ends = 0.0
        self._renewing = threading.Lock()
        # The writes of this holder, or of an earlier one, that could still arrive. A renewal
        # records them for the next holder.
        self.in_flight: dict[str, str | None] | None = {}

    @contextmanager
    def held(self, timeout: float) -> Iterator[None]:
        """Hold the lease, after waiting up to `timeout` seconds for its present holder."""
        self._acquire(timeout)
        done = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=[done], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            # A lease that cannot be released runs out.
            with self._renewing, suppress(TritonproofError):
                self._ends = 0
                self._write(_LeaseRecord(settled=self.in_flight == {}))

    def renew(self) -> None:
        """Start a new term, or raise LeaseLost. This comes before every change to the model."""
        with self._renewing:
            if time.monotonic() < self._ends:
                with suppress(ObjectChanged):
                    return self._claim()
            self._ends = 0
        raise LeaseLost(
            f"The lease on '{self._folder.name}' in {self._bucket.url} ran out, because this "
            f"process was stopped or cut off for {self._seconds:g} s. It changes nothing more. "
            f"Run again, with a higher {SECONDS_VARIABLE} if this keeps happening."
        )

    @contextmanager
    def announcing(self, key: str, etag: str | None) -> Iterator[None]:
        """Renew the lease, and name in it a conditional write, until that write has succeeded."""
        self.in_flight = {**(self.in_flight or {}), key: etag}
        self.renew()
        yield
        self.in_flight = {each: tag for each, tag in self.in_flight.items() if each != key}

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(self._seconds / _RENEWALS_IN_A_TERM):
            # The next change finds out for itself whether the lease has lasted.
            with suppress(TritonproofError):
                self.renew()

    def _acquire(self, timeout: float) -> None:
        store_time = self._probe()
        started = time.monotonic()
        announced = False
        while True:
            found = self._bucket.read(self._key)
            record = self._parsed(found[0]) if found else _LeaseRecord(settled=True)
            waited = time.monotonic() - started
            # Only the store's clock is used, and it drops the fractions of a second.
            age = store_time + waited - found[1].modified - 1 if found else math.inf
            if record.holder is None or age > record.seconds:
                self._etag = found[1].etag if found else None
                self.in_flight = {} if record.settled else record.in_flight
                with suppress(ObjectChanged):
                    return self._claim()
            if waited >= timeout:
                raise lock.still_locked(self._folder, timeout, record.holder or "another process")
            if record.holder and not announced:
                announced = True
                log.info(lock.WAITING, record.holder, self._folder.name)
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _claim(self) -> None:
        started = time.monotonic()
        self._write(_LeaseRecord(holder=self._holder, seconds=self._seconds))
        self._ends = started + self._seconds

    def _write(self, record: _LeaseRecord) -> None:
        record.stamp = self._signature + secrets.token_hex(8)
        record.in_flight = self.in_flight
        content = record.model_dump_json().encode()
        try:
            self._etag = self._bucket.replace(self._key, content, self._etag)
        except ObjectChanged:
            # An earlier renewal may have arrived although none of its replies did.
            found = self._bucket.read(self._key)
            if not (found and self._parsed(found[0]).stamp.startswith(self._signature)):
                raise
            self._etag = self._bucket.replace(self._key, content, found[1].etag)

    def _parsed(self, content: bytes) -> _LeaseRecord:
        with suppress(ValidationError):
            record = _LeaseRecord.model_validate_json(content)
            if record.format_version == 1:
                return record
        raise InputError(
            f"{self._bucket.url}/{self._key} is damaged, or from a later tritonproof. "
            "Upgrade, or delete it while nothing is writing the model."
        )

    def _probe(self) -> float:
        """Refuse a store that ignores conditions, and return the time by the store's clock."""
        key = self._folder.side_file("probe").name
        self._bucket.write(key, b"")
        for wrong_etag in (None, f'"{secrets.token_hex(16)}"'):
            with suppress(ObjectChanged):
                self._bucket.replace(key, secrets.token_bytes(8), wrong_etag)
                self._bucket.delete(key)
                raise EnvironmentProblem(
                    f"The store of {self._bucket.url} ignores conditions on writes, so two writers "
                    "could damage a model. Use one that honours If-Match and If-None-Match."
                )
        found = self._bucket.read(key)
        return found[1].modified if found else time.time()


def _term() -> float:
    with suppress(ValueError):
        seconds = float(os.environ.get(SECONDS_VARIABLE) or _DEFAULT_SECONDS)
        if 0 < seconds < math.inf:
            return seconds
    raise InputError(f"{SECONDS_VARIABLE} must be a number of seconds above 0, such as 300.")
