"""Read folders of images, and folders of parallel `.source` and `.target` line files."""

from collections.abc import Iterator
from pathlib import Path

from tritonproof.data.json_files import read_data_text
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError, did_you_mean
from tritonproof.progress import log

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_SPLIT_ORDER = ("val", "test", "train")


def read_images(folder: Path) -> list[Record]:
    """Return a record for each image under a folder, in order of path.

    An image in a subfolder has that subfolder's name as its `folder` field.
    """
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if images and (others := sorted(set(files) - set(images))):
        log.warning("Not read as images: %d other files, such as %s", len(others), others[0])
    return [
        Record(
            {"id": path.relative_to(folder).as_posix(), "image": str(path)}
            | ({} if path.parent == folder else {"folder": path.parent.name}),
            str(path),
        )
        for path in images
    ]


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
