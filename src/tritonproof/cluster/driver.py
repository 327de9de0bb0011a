"""Hand the chunks of the data check to Ray Data, and merge what comes back in their own order."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from tritonproof import progress
from tritonproof.cluster import messages
from tritonproof.cluster.connection import connected, running_on_cluster, version_reader
from tritonproof.cluster.permits import Permits
from tritonproof.cluster.shipping import ShippedPlan
from tritonproof.cluster.worker import Assignment, ChunkWorker
from tritonproof.plan import Plan
from tritonproof.reports.wording import counted
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.session import Advance, DataComparison, Session, chunks_of, merge_chunks

# A chunk stays with its worker, so one that kills it every time ends the run after this many.
_WORKER_RESTARTS = 5


def compare_on_cluster(plan: Plan, session: Session, log: RequestLog) -> DataComparison:
    """Do what `compare_data` does, on the spec's cluster."""
    live = messages.live_objects(session)

    def chunks(
        rows: Iterator[dict[str, Any]], advance: Advance
    ) -> Iterator[tuple[DataComparison, RequestLog]]:
        for message in _in_order(rows):
            comparison, own_log = messages.unpack(message, live)
            own_log.history = log.history
            advance(len(comparison.served))
            yield comparison, own_log

    with (
        connected(plan.spec),
        running_on_cluster(in_order=False),
        progress.counting("Comparing", len(session.examples), "examples") as advance,
        closing(_results(plan, session.examples)) as rows,
    ):
        return merge_chunks(chunks(rows, advance), session, log)


def _results(plan: Plan, examples: Sequence[Example]) -> Generator[dict[str, Any], None, None]:
    import pyarrow
    import ray.data

    spec = plan.spec
    blocks = [
        ray.put(pyarrow.table({"chunk": [number], "message": [messages.pack(list(chunk))]}))
        for number, chunk in enumerate(chunks_of(examples))
    ]
    on_gpu = spec.device != "cpu"
    count = min(_worker_count(spec, "GPU" if on_gpu else "CPU"), len(blocks))
    progress.log.info("Sending %s to %s", counted(len(blocks), "chunk"), counted(count, "worker"))
    shipped = ShippedPlan.of(plan, list(next(iter(chunks_of(plan.examples)))))
    permits = _permits(plan) if spec.url else None
    results = ray.data.from_arrow_refs(blocks).map(
        ChunkWorker,
        fn_constructor_args=[Assignment(shipped, version_reader()(), permits)],
        # If a node is lost for good, idle workers must give way to those that it had.
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=count, initial_size=count),
        num_cpus=1,
        num_gpus=int(on_gpu),
        max_restarts=_WORKER_RESTARTS,
        # Any limit here would be used up before Ray has noticed that a node is gone.
        max_task_retries=-1,
    )
    try:
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from batch.to_pylist()
    finally:
        if permits:
            ray.kill(permits)


def _in_order(rows: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    """Ray can keep the order itself, but every worker would then wait for a lost one."""
    early = {}
    expected = 0
    for row in rows:
        early[row["chunk"]] = row["message"]
        while expected in early:
            yield early.pop(expected)
            expected += 1


def _worker_count(spec: Spec, resource: str) -> int:
    import ray

    count = spec.ray_workers or int(ray.cluster_resources().get(resource, 0))
    if not count:
        raise spec.mistake(
            "ray",
            f"The Ray cluster has no {resource}. If it scales up by itself, give --ray-workers.",
        )
    return count


def _permits(plan: Plan) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # On the driver's node it cannot be lost before the run itself is.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(Permits)
    return actor.remote(plan.standard.load.in_flight, plan.spec.server.request_timeout)
