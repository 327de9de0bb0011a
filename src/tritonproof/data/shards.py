"""Read a data set that is many files, in a folder or in a bucket."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tritonproof.buckets.client import Bucket, StoredObject
from tritonproof.data.hub import DEFAULT_SPLIT
from tritonproof.data.records import Record
from tritonproof.data.sources import READERS, read_records
from tritonproof.errors import InputError
from tritonproof.files import scratch_folder
from tritonproof.spec import DataSpec
from tritonproof.spec.locations import BucketUrl, is_url

_SHARD_NAME = re.compile(r".*\.(parquet|(jsonl|ndjson)(\.gz)?)", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
# In the hub's layout a split may have any name.
_HUB_SPLIT = re.compile(r"^data/([^/]+)-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class Shard:
    """One file of a data set. For a file in a bucket, `place` is the URL that its key is under."""

    place: str
    stored: StoredObject | None = None

    def records(self, data: DataSpec, columns: Collection[str]) -> Iterator[Record]:
        """Yield the file's records, with the user's columns renamed to the task's."""
        # The config and the split have chosen this file, and mean nothing within it.
        data = data.model_copy(update={"config": None, "split": None})
        if self.stored is None:
            yield from read_records(self.place, data, columns)
            return
        url = f"{self.place}/{self.stored.key}"
        with scratch_folder() as folder:
            copy = folder / Path(url).name
            Bucket(BucketUrl(self.place)).download(self.stored, copy)
            try:
                for record in read_records(str(copy), data, columns):
                    yield replace(record, where=record.where.replace(str(copy), url))
            except InputError as error:
                raise InputError(str(error).replace(str(copy), url)) from None


def read_source(
    source: str, data: DataSpec, columns: Collection[str], limit: int | None = None
) -> Iterator[Record]:
    """Yield the records of any source: those of its shards in turn, if it has any."""
    if shards := find_shards(data):
        return (record for shard in shards for record in shard.records(data, columns))
    return read_records(source, data, columns, limit)


def find_shards(data: DataSpec) -> list[Shard]:
    """Return the source's shards in order of name, or none if it is another kind of source."""
    if data.source and is_url(data.source):
        return _in_bucket(BucketUrl(data.source), data)
    if not data.source or data.config or data.split or not Path(data.source).is_dir():
        return []
    folder = Path(data.source)
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = sorted(filter(_is_visible, files))
    # A folder with other files, or with several splits, is one for `datasets` to make sense of.
    if _has_several_splits(names) or not all(map(_SHARD_NAME.fullmatch, names)):
        return []
    return [Shard(str(folder / name)) for name in names]


def _in_bucket(url: BucketUrl, data: DataSpec) -> list[Shard]:
    parent, _, name = url.rpartition("/")
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    is_file = url.prefix and suffix and suffix in READERS
    if is_file and (stored := Bucket(BucketUrl(parent)).describe(name)):
        if data.config or data.split:
            raise InputError(f"{url} is a file, so it has no config or split. Leave them out.")
        return [Shard(parent, stored)]
    if data.config:
        # The hub's layout has a folder for each config.
        url = BucketUrl(f"{url}/{data.config}")
    # An empty object may be the marker of a folder, such as Spark's `dev.parquet/`.
    objects = {key: stored for key, stored in Bucket(url).objects().items() if stored.size}
    keys = sorted(key for key in objects if _is_visible(key) and _SHARD_NAME.fullmatch(key))
    if not keys:
        raise InputError(f"{url} is no data file, and holds no Parquet or JSON Lines. Check it.")
    if data.split or _has_several_splits(keys):
        splits = _by_split(keys)
        wanted = data.split or DEFAULT_SPLIT
        if wanted not in splits:
            raise InputError(
                f"{url} has no split '{wanted}'. Give --data-split one of: {', '.join(splits)}. "
                "To read only the first rows, use --limit."
            )
        keys = splits[wanted]
    return [Shard(url, objects[key]) for key in keys]


def _has_several_splits(names: list[str]) -> bool:
    return any(
        len({split for name in names for split in pattern.findall(name.lower())}) > 1
        for pattern in (_SPLIT_WORD, _HUB_SPLIT)
    )


def _by_split(keys: list[str]) -> dict[str, list[str]]:
    """Sort a bucket's keys into splits, as `datasets` does for a folder with these files."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    with scratch_folder() as scratch:
        folder = scratch.resolve()
        for key in keys:
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).touch()
        splits = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    return {
        str(split): sorted({Path(path).relative_to(folder).as_posix() for path in paths})
        for split, paths in splits.items()
    }


def _is_visible(name: str) -> bool:
    """Spark and its like leave files such as `_SUCCESS` and `.part-0.crc` beside the shards."""
    return not any(step.startswith((".", "_")) for step in name.split("/"))
