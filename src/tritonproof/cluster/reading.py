"""Have the workers read the shards of a data set, and keep its examples on the driver's disk."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from tritonproof import progress, tasks
from tritonproof.cluster.connection import connected, running_on_cluster
from tritonproof.cluster.messages import pack, unpack
from tritonproof.data.hub import MIN_TEXT_ROWS
from tritonproof.data.records import Record
from tritonproof.data.shards import Shard, find_shards
from tritonproof.disk_lists import first_of
from tritonproof.errors import TritonproofError
from tritonproof.reports.wording import counted
from tritonproof.spec import DataSpec, Spec
from tritonproof.tasks.base import Example, Task

_RECORDS_IN_A_MESSAGE = 256


def load_examples(task: Task, spec: Spec) -> Sequence[Example]:
    """Return the spec's examples. With `ray`, its shards are read by the cluster."""
    shards = find_shards(spec.data) if spec.ray else []
    if not shards:
        return tasks.load_examples(task, spec)
    with (
        connected(spec),
        running_on_cluster(in_order=True),
        closing(_records(shards, spec.data, task.columns)) as records,
    ):
        examples = first_of(task.read_examples(_enough(records, task, spec.limit)), spec.limit)
    if not examples:
        raise spec.mistake("data", f"{spec.data.source} holds no examples. Give data with some.")
    return examples


def _records(shards: Sequence[Shard], data: DataSpec, columns: Collection[str]) -> Any:
    import ray.data

    progress.log.info("Reading %s on the cluster", counted(len(shards), "shard"))
    rows = [{"message": pack(shard)} for shard in shards]
    listed = ray.data.from_items(rows, override_num_blocks=len(rows))
    for row in listed.flat_map(_read_shard, fn_args=(data, columns)).iter_rows():
        yield from unpack(row["message"])


def _read_shard(
    row: dict[str, bytes], data: DataSpec, columns: Collection[str]
) -> Iterator[dict[str, bytes]]:
    """This runs on a worker."""
    try:
        records = unpack(row["message"]).records(data, columns)
        while some := list(islice(records, _RECORDS_IN_A_MESSAGE)):
            yield {"message": pack(some)}
    except TritonproofError as error:
        yield {"message": pack(error)}


def _enough(records: Iterable[Record], task: Task, limit: int | None) -> Iterable[Record]:
    """With a limit, the later shards need not be read."""
    if limit is None:
        return records
    least = _RECORDS_IN_A_MESSAGE if "image" in task.columns else MIN_TEXT_ROWS
    return islice(records, max(limit, least))
