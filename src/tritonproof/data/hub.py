"""Read a data set through the `datasets` library, from the Hugging Face hub or a local folder."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tritonproof.core.names import plain_name
from tritonproof.data.records import Record
from tritonproof.errors import InputError, first_line
from tritonproof.spec import DataSpec

DEFAULT_SPLIT = "validation"
# A task may decide something from rows past the limit, such as that a set has unanswerable
# questions. Rows of text are cheap, so this many are read however low the limit is.
MIN_TEXT_ROWS = 5000


def read_dataset(source: str, data: DataSpec, limit: int | None) -> Iterator[Record]:
    """Yield the rows of one split. With a `limit`, the rows of a set on the hub are streamed."""
    split = data.split or DEFAULT_SPLIT
    try:
        for number, (row, class_names) in enumerate(_rows(source, data.config, split, limit), 1):
            record = Record.of(row, f"{source} ({split}) row {number}")
            yield replace(record, class_names=class_names)
    except InputError:
        raise
    except Exception as error:  # `datasets` lets the errors of every file format through.
        raise InputError(
            f"Cannot load split '{split}' of the data set '{source}': {first_line(error)}. "
            "Check the id, --data-config and --data-split, or give a file."
        ) from error


def class_names_in(features: Any) -> dict[str, list[str]]:
    """Return the class names of each column that holds a ClassLabel, or a list of them."""
    return {
        plain_name(column): names
        for column, feature in features.items()
        if (names := getattr(getattr(feature, "feature", feature), "names", None))
    }


def _rows(
    source: str, config: str | None, split: str, limit: int | None
) -> Iterator[tuple[dict[str, Any], dict[str, list[str]]]]:
    import datasets
    from datasets.utils.file_utils import xopen

    datasets.disable_progress_bars()
    # Unless it streams, `datasets` downloads every split. It cannot stream a slice of one.
    streaming = limit is not None and not Path(source).is_dir() and "[" not in split
    rows = datasets.load_dataset(source, config, split=split, streaming=streaming)
    features = rows.features or {}
    class_names = class_names_in(features)
    kinds = (datasets.Image, datasets.Audio)
    files = [name for name, feature in features.items() if isinstance(feature, kinds)]
    if not streaming:
        for name in files:
            rows = rows.cast_column(name, type(features[name])(decode=False))
    elif files:
        rows = islice(rows.decode(False), limit)
    else:
        rows = islice(rows, max(limit or 0, MIN_TEXT_ROWS))
    for row in rows:
        for item in (row[name] for name in files if streaming):
            # A streamed folder of files gives each one's address on the hub.
            if item and not item["bytes"]:
                with xopen(item["path"], "rb") as file:
                    item["bytes"] = file.read()
        yield row, class_names
