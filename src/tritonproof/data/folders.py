"""Read folders of images or sounds, and folders of parallel `.source` and `.target` line files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonproof.data.json_files import read_data_text
from tritonproof.data.paths import files_under
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError, did_you_mean
from tritonproof.progress import log

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
SUFFIXES = {"image": IMAGE_SUFFIXES, "audio": AUDIO_SUFFIXES}
_SPLIT_ORDER = ("val", "test", "train")


def read_files(folder: Path, options: ReadOptions) -> list[Record]:
    """Return a record for each image or sound under a folder, in order of path.

    A file in a subfolder has that subfolder's name as its `folder` field. A sound has the text of
    the .txt file of its name as its `text`, or its line of a LibriSpeech .trans.txt.
    """
    files = list(files_under(folder))
    column = media_column(files, options)
    wanted = [path for path in files if path.suffix.lower() in SUFFIXES[column]]
    notes = [path for path in files if column == "audio" and path.suffix.lower() == ".txt"]
    kind = "images" if column == "image" else column
    if wanted and (others := sorted(set(files) - {*wanted, *notes})):
        log.warning("Not read as %s: %d other files, such as %s", kind, len(others), others[0])
    texts = dict(pair for path in notes for pair in _transcripts(path, options))
    return [
        Record(
            {"id": path.relative_to(folder).as_posix(), column: str(path)}
            | ({} if path.parent == folder else {"folder": path.parent.name})
            | ({"text": texts[path.with_suffix("")]} if path.with_suffix("") in texts else {}),
            str(path),
        )
        for path in wanted
    ]


def media_column(files: Sequence[Path], options: ReadOptions) -> str:
    """Return "image" or "audio": of those that the task reads, the one that most files are."""
    kinds = sorted(options.columns & SUFFIXES.keys())
    return max(kinds, key=lambda kind: sum(each.suffix.lower() in SUFFIXES[kind] for each in files))


def _transcripts(path: Path, options: ReadOptions) -> list[tuple[Path, str]]:
    """Return each text in a file, with the path of its sound less the suffix."""
    text = read_data_text(path, options)
    if not path.name.endswith(".trans.txt"):
        return [(path.with_suffix(""), " ".join(text.split()))]
    lines = (" ".join(line.split()).partition(" ") for line in text.splitlines())
    return [(path.parent / name, words) for name, _, words in lines]


def read_line_pairs(folder: Path, split: str | None, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each line of SPLIT.source, with the same line of SPLIT.target if any."""
    splits = [path.stem for path in sorted(folder.glob("*.source"))]
    split = split or next((name for name in _SPLIT_ORDER if name in splits), splits[0])
    split = "val" if split == "validation" and split not in splits else split
    if split not in splits:
        raise InputError(f"{folder} has no {split}.source. {did_you_mean(split, splits)}")
    paths = {side: folder / f"{split}.{side}" for side in ("source", "target")}
    sides = {
        side: read_data_text(path, options).rstrip("\n").split("\n")
        for side, path in paths.items()
        if path.exists()
    }
    if len(sides.get("target", sides["source"])) != len(sides["source"]):
        raise InputError(
            f"{paths['source']} has {len(sides['source']):,} lines and {paths['target']} has "
            f"{len(sides['target']):,}. They must match line for line."
        )
    for number, lines in enumerate(zip(*sides.values(), strict=True), 1):
        if any(map(str.strip, lines)):
            yield Record(dict(zip(sides, lines, strict=True)), f"{paths['source']}:{number}")
