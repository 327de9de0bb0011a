"""Compare chunks of examples on one worker of a Ray cluster."""

import socket
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tritonproof.cluster import messages
from tritonproof.cluster.connection import (
    Versions,
    require_same_libraries,
    version_reader,
)
from tritonproof.cluster.permits import SharedClient, permitted
from tritonproof.cluster.shipping import ShippedPlan
from tritonproof.deployments import deployment_on
from tritonproof.errors import EnvironmentProblem, TritonproofError
from tritonproof.files import scratch_folder
from tritonproof.serving.launchers import open_server
from tritonproof.validation.comparison import Cause, ReferenceFailed
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.session import Session


@dataclass(frozen=True)
class Assignment:
    """What every worker of a run is told."""

    plan: ShippedPlan
    libraries: Versions
    # The `Permits` actor, if the workers share a deployment.
    permits: Any


class ChunkWorker:
    """Opens a session like the driver's, once, and compares each chunk that Ray hands it."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._resources = ExitStack()
        self._history = RequestLog().history
        # For each cause, the difficulty and the chunk of the failure that is easiest to explain.
        self._easiest: dict[Cause, tuple[Any, int]] = {}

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
        for cause, failure in log.failures.items():
            rank = (failure.difficulty, chunk)
            self._easiest[cause] = min(self._easiest.get(cause, rank), rank)
            if rank != self._easiest[cause]:
                log.failures[cause] = replace(failure, earlier=())
        return messages.pack((comparison, log), messages.live_objects(session))

    @cached_property
    def _session(self) -> Session:
        assignment = self._assignment
        require_same_libraries(assignment.libraries, version_reader()(), socket.gethostname())
        enter = self._resources.enter_context
        scratch = enter(scratch_folder())
        plan = assignment.plan.unpack(scratch)
        modality = enter(plan.opened())
        server = enter(open_server(plan.spec, plan.folder.root if plan.folder else scratch))
        deployment = deployment_on(server, plan.name, plan.spec.model_version)
        deployment.load()
        permits = assignment.permits
        with permitted(permits, 1) if permits else nullcontext():
            client = modality.client_for(modality.connect(deployment))
        return modality.open_session(
            deployment, SharedClient(client, permits) if permits else client
        )
