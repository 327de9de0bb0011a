"""Read a YOLO data set: `images` and `labels` folders, and the `data.yaml` that describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.data.folders import IMAGE_SUFFIXES
from tritonproof.data.json_files import read_data_text
from tritonproof.data.paths import chosen_split, files_under, located
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError
from tritonproof.spec.yaml_file import read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
_SPLITS = ("train", "val", "test")
_NAME_FILES = ("classes.txt", "obj.names", "labels/classes.txt")
# Labelling tools round a box at the picture's edge to a little more than 1.
_LARGEST_SHARE = 1.01
_MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class YoloSet:
    """The pictures of one split, and how their label files are read."""

    # Folders of pictures, or text files that list them.
    sources: Sequence[Path]
    names: list[str]
    # Whether a box is followed by key points. Otherwise further numbers are an outline.
    has_key_points: bool = False

    @classmethod
    def find(cls, path: Path, split: str | None, options: ReadOptions) -> "YoloSet | None":
        """Return the set in a folder, or None if it is not laid out as one."""
        splits = _picture_folders(path)
        if not splits:
            return None
        folder = splits[chosen_split(splits, split, path)]
        above = [path, *folder.parents[:2]]
        files = (file for each in above for file in sorted(each.glob("*.y*ml")))
        settings = next((own for file in files if "names" in (own := read_yaml(file)[0])), {})
        listed = (each / name for each in above for name in _NAME_FILES if (each / name).is_file())
        names = _names(settings)
        if not names and (file := next(listed, None)):
            names = [line.strip() for line in read_data_text(file, options).strip().split("\n")]
        return cls([folder], names, "kpt_shape" in settings)

    @classmethod
    def described_in(cls, path: Path, split: str | None, options: ReadOptions) -> "YoloSet":
        """Return the set that a YAML file describes."""
        settings, _ = read_yaml(path)
        splits = [name for name in _SPLITS if settings.get(name)]
        if not splits:
            raise InputError(f"{path} names no pictures. A YOLO data file has 'val: images/val'.")
        entries = settings[chosen_split(splits, split, path)]
        # A `path` is often that of the machine which trained the model.
        roots = [path.parent / str(settings.get("path") or ""), path.parent]
        sources = []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            # Roboflow writes `../valid/images` for a folder beside the file.
            places = [
                root / each
                for root in ([options.root] if options.root else roots)
                for each in (entry, entry.removeprefix("../"))
            ]
            if not any(place.exists() for place in places):
                raise InputError(
                    f"{path}: {places[0]} does not exist. Name the set's folder with --data-root."
                )
            sources.append(next(place for place in places if place.exists()))
        return cls(sources, _names(settings), "kpt_shape" in settings)

    def records(self, options: ReadOptions) -> Iterator[Record]:
        """Yield a record for each picture. One with no label file has no objects."""
        pictures = [pair for source in self.sources for pair in _pictures(source, options)]
        is_labelled = "objects" in options.columns and any(
            _label_file(picture).is_file() for _, picture in pictures
        )
        for name, picture in pictures:
            fields: dict[str, Any] = {"id": name, "image": str(picture)}
            if is_labelled:
                objects = self._objects(_label_file(picture), options)
                fields |= {"objects": objects, "in_shares": True}
            yield Record(fields, str(picture), class_names={"objects": self.names})

    def _objects(self, path: Path, options: ReadOptions) -> dict[str, list[Any]]:
        lines = read_data_text(path, options).split("\n") if path.is_file() else []
        # YOLO's own loader drops a line that is there twice.
        found = dict.fromkeys(
            self._object(line, f"{path}:{number}")
            for number, line in enumerate(lines, 1)
            if line.strip()
        )
        return {"category": [each[0] for each in found], "bbox": [each[1:] for each in found]}

    def _object(self, line: str, where: str) -> tuple[Any, ...]:
        """Return a line's class, and its box as x, y, width and height."""
        malformed = InputError(
            f"{where}: expected a class and then x, y, width and height, or an outline's points, "
            f"and got {line.strip()!r:.60}. Mend or remove it."
        )
        try:
            kind, *values = map(float, line.replace(",", ".").split())
        except ValueError:
            raise malformed from None
        values = values[:4] if self.has_key_points else values
        if len(values) < 4 or len(values) % 2 or not (kind.is_integer() and kind >= 0):
            raise malformed
        if not all(1 - _LARGEST_SHARE <= each <= _LARGEST_SHARE for each in values):
            raise InputError(
                f"{where}: a box must be in shares of the picture, from 0 to 1. Mend it."
            )
        if self.names and kind >= len(self.names):
            raise InputError(f"{where}: there are only {len(self.names)} classes. Mend the line.")
        if len(values) == 4:
            x, y, width, height = values
            return int(kind), x - width / 2, y - height / 2, width, height
        xs, ys = values[::2], values[1::2]
        return int(kind), min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _names(settings: dict[str, Any]) -> list[str]:
    names = settings.get("names") or []
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        # COCO's own numbers have gaps.
        last = max((int(each) for each in by_number if each.isdecimal()), default=-1)
        return [str(by_number.get(str(n), n)) for n in range(min(last + 1, _MOST_CLASSES))]
    return list(map(str, names)) if isinstance(names, list) else []


def _picture_folders(folder: Path) -> dict[str, Path]:
    """Return the folders of pictures that have labels, by split. A set with no splits has ''."""
    if (folder / "images").is_dir() and (folder / "labels").is_dir():
        inner = [each for each in sorted((folder / "images").iterdir()) if each.is_dir()]
        splits = {each.name: each for each in inner if each.name.startswith(_SPLITS)}
        return splits or {"": folder / "images"}
    beside = (each.parent for each in sorted(folder.glob("*/labels")))
    if splits := {each.name: each / "images" for each in beside if (each / "images").is_dir()}:
        return splits
    if "images" in folder.parts[-2:] and _label_file(folder / "any").parent.is_dir():
        return {"": folder}
    # Darknet keeps each label file beside its picture.
    pictures = (each for each in folder.iterdir() if each.suffix.lower() in IMAGE_SUFFIXES)
    return {"": folder} if any(each.with_suffix(".txt").is_file() for each in pictures) else {}


def _pictures(source: Path, options: ReadOptions) -> Iterator[tuple[str, Path]]:
    """Yield each picture in a folder or a list, after its name."""
    if source.is_dir():
        files = (each for each in files_under(source) if each.suffix.lower() in IMAGE_SUFFIXES)
        yield from ((each.relative_to(source).as_posix(), each) for each in files)
        return
    for number, line in enumerate(read_data_text(source, options).split("\n"), 1):
        if line.strip():
            yield line.strip(), located(line, [source.parent], "image", f"{source}:{number}")


def _label_file(picture: Path) -> Path:
    """The last `images` in a picture's path becomes `labels`."""
    before, found, after = picture.as_posix().rpartition("/images/")
    apart = Path(f"{before}/labels/{after}").with_suffix(".txt")
    beside = picture.with_suffix(".txt")
    return apart if found and not beside.is_file() else beside
