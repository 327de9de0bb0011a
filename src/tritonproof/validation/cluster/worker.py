"""Compare chunks of examples on one worker of a Ray cluster."""

import socket
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tritonproof.errors import EnvironmentProblem, TritonproofError
from tritonproof.files import scratch_folder
from tritonproof.references import open_reference
from tritonproof.serving.launchers import open_server
from tritonproof.validation.cluster import messages
from tritonproof.validation.cluster.connection import (
    Versions,
    require_same_libraries,
    version_reader,
)
from tritonproof.validation.cluster.permits import SharedDeployment, permitted
from tritonproof.validation.cluster.shipping import ShippedTarget
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.validator import Session, Validator


@dataclass(frozen=True)
class Assignment:
    """What every worker of a run is told."""

    target: ShippedTarget
    validator: type[Validator]
    libraries: Versions
    # The `Permits` actor, if the workers share a deployment.
    permits: Any


class ChunkWorker:
    """Opens a session like the driver's, once, and compares each chunk that Ray hands it."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._resources = ExitStack()
        self._history = RequestLog().history
        # The difficulty and the chunk of the failure that is easiest to explain so far.
        self._easiest: tuple[Any, int] | None = None

    def __del__(self) -> None:
        self._resources.close()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Compare the chunk in one row of a Ray data set, and return the row of its result."""
        try:
            message = self._compare(int(row["chunk"]), row["message"])
        except ReferenceFailed as error:
            message = messages.pack(error)
        except TritonproofError as error:
            # The driver has loaded and probed the same model, so that is not what is at fault.
            problem = f"On the Ray node {socket.gethostname()}: {error}"
            message = messages.pack(EnvironmentProblem(problem))
        return {"chunk": row["chunk"], "message": message}

    def _compare(self, chunk: int, message: bytes) -> bytes:
        session = self._session
        log = RequestLog(self._history)
        comparison = session.compare_chunk(messages.unpack(message), log, lambda _: None)
        # Past rounds are large, and the driver needs only those before the failure it will pick.
        self._history = log.history
        log.history = RequestLog().history
        if log.failure:
            rank = (log.failure.difficulty, chunk)
            self._easiest = min(self._easiest or rank, rank)
            log.failure = log.failure if rank == self._easiest else None
        return messages.pack((comparison, log), messages.live_objects(session))

    @cached_property
    def _session(self) -> Session:
        assignment = self._assignment
        require_same_libraries(assignment.libraries, version_reader()(), socket.gethostname())
        enter = self._resources.enter_context
        scratch = enter(scratch_folder())
        target = assignment.target.unpack(scratch)
        reference = enter(open_reference(target.task, target.spec, target.files))
        server = enter(open_server(target.spec, target.folder.root if target.folder else scratch))
        server.load(target.name, target.spec.model_version)
        validator = assignment.validator(target, reference)
        permits = assignment.permits
        with permitted(permits, 1) if permits else nullcontext():
            deployment = validator.connect(server)
        return validator.open_session(
            server, SharedDeployment(deployment, permits) if permits else deployment
        )
