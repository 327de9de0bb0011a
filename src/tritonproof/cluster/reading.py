"""Have the workers read the shards of a data set, and keep its examples on the driver's disk."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from tritonproof import progress, tasks
from tritonproof.cluster.connection import connected, running_on_cluster
from tritonproof.cluster.messages import pack, unpack
from tritonproof.data.hub import MIN_TEXT_ROWS
from tritonproof.data.records import Record
from tritonproof.data.shards import Shard, find_shards
from tritonproof.disk_lists import Selection, Spool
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
        examples = examples_of(task, records, spec.limit)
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


def examples_of(task: Task, records: Iterable[Record], limit: int | None) -> Sequence[Example]:
    """Turn records into examples a group at a time, and keep those on disk.

    A task may decide something from the whole set, such as that some questions have no answer. So
    each group is read after a leading one, which is the first until another changes how that reads.
    """
    size = _RECORDS_IN_A_MESSAGE if "image" in task.columns else MIN_TEXT_ROWS
    numbered = (_with_id(record, number) for number, record in enumerate(records, 1))
    leading = list(islice(numbered, size))
    alone = task.read_examples(leading)
    groups: Spool[list[Record]] = Spool()
    groups.extend([leading])
    examples: Spool[Example] = Spool()
    examples.extend(alone)
    while not (limit and len(examples) >= limit) and (group := list(islice(numbered, size))):
        together = task.read_examples([*leading, *group])
        added = together[len(alone) :]
        if alone and pack(together[0]) != pack(alone[0]):
            leading = group
            alone = task.read_examples(leading)
            examples = Spool()
            for earlier in groups:
                examples.extend(task.read_examples([*leading, *earlier])[len(alone) :])
        groups.extend([group])
        examples.extend(added)
    return Selection(examples, range(len(examples))[:limit]) if limit else examples


def _with_id(record: Record, position: int) -> Record:
    """Without an id, an example is named after its place, which must be that in the whole set."""
    if record.fields.get("id", record.fields.get("task_id")) is not None:
        return record
    return replace(record, fields={**record.fields, "id": position})
