"""Read COCO's `instances_*.json`, and the files that labelling tools write in its format."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritonproof.data.paths import located
from tritonproof.data.recordings.json_stream import JsonStream
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError
from tritonproof.text_files import open_text

# Masks take most of a file, so only these keys are kept.
_KEPT = {
    "images": ("id", "file_name", "width", "height"),
    "annotations": ("image_id", "category_id", "bbox", "iscrowd", "ignore"),
    "categories": ("id", "name"),
}
_USUAL_NAMES = ("_annotations.coco.json", "annotations.json", "labels.json", "result.json")

Item = dict[str, Any]


def is_coco(path: Path, options: ReadOptions) -> bool:
    """Say whether a JSON file lists pictures as COCO does."""
    with open_text(path, options.encoding, warn=False) as file:
        try:
            images = (item for key, item in _items(JsonStream(file, path)) if key == "images")
            first = next(images, None)
        except InputError:
            return False
    return isinstance(first, dict) and "file_name" in first


def files_by_split(folder: Path) -> dict[str, Path]:
    """Return the annotation files in a data set's folder, by the split that each is for."""
    listed = sorted(folder.glob("annotations/instances_*.json"))
    found = {path.stem.removeprefix("instances_"): path for path in listed}
    found |= {path.parent.name: path for path in sorted(folder.glob(f"*/{_USUAL_NAMES[0]}"))}
    for path in (folder / name for name in _USUAL_NAMES):
        if not found and path.is_file() and is_coco(path, ReadOptions()):
            return {"": path}
    return found


def read_coco(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each picture, with its objects if the file has annotations."""
    lists = _lists(path, options)
    names = {each.get("id"): str(each.get("name", "")) for each in lists["categories"]}
    if not all(isinstance(number, int) for number in names):
        raise InputError(f"{path}: each category needs a whole number as its 'id'. Mend them.")
    numbers = sorted(names)  # type: ignore[type-var]
    classes = {"objects": [names[number] for number in numbers]}
    by_image = _by_image(path, lists, names) if "objects" in options.columns else None
    folders = [options.root] if options.root else _picture_folders(path)
    for place, image in enumerate(lists["images"]):
        where = f"{path}: images[{place}]"
        file = located(Record(image, where).text("file_name"), folders, "image", where)
        fields = {"id": image.get("id"), "image": str(file)}
        if by_image:
            fields["objects"] = _objects(by_image.get(image.get("id"), []), names)
            fields |= {"category_ids": numbers}
            fields |= {side: image[side] for side in ("width", "height") if side in image}
        yield Record(fields, where, class_names=classes)


def _items(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    """Yield each item of each list in the file's first object, with the list's key."""
    if stream.peek() != "{":
        return
    for key in stream.keys():  # noqa: SIM118
        if stream.peek() == "[":
            yield from ((key, stream.value()) for _ in stream.items())
        else:
            stream.value()


def _lists(path: Path, options: ReadOptions) -> dict[str, list[Item]]:
    lists: dict[str, list[Item]] = {key: [] for key in _KEPT}
    with open_text(path, options.encoding) as file:
        for key, item in _items(JsonStream(file, path)):
            if key not in lists:
                continue
            kept = (
                {name: item[name] for name in _KEPT[key] if name in item}
                if _is_item(item)
                else None
            )
            if kept is None:
                raise InputError(
                    f"{path}: {key}[{len(lists[key])}] must be an object whose ids are numbers "
                    "or text. Mend it."
                )
            lists[key].append(kept)
    return lists


def _is_item(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return all(
        isinstance(item.get(key, 0), int | float | str) for key in ("id", "image_id", "category_id")
    )


def _by_image(
    path: Path, lists: dict[str, list[Item]], names: dict[Any, str]
) -> dict[Any, list[Item]]:
    known = {image.get("id") for image in lists["images"]}
    if len(known) < len(lists["images"]):
        raise InputError(f"{path}: two of its images have one 'id'. Give each its own.")
    by_image = defaultdict(list)
    for place, each in enumerate(lists["annotations"]):
        where = f"{path}: annotations[{place}]"
        for key, listed, among in (
            ("image_id", known, "images"),
            ("category_id", names, "categories"),
        ):
            if each.get(key) not in listed:
                raise InputError(
                    f"{where}: its {key}, {each.get(key)!r:.40}, is none of the file's {among}. "
                    "Mend or remove it."
                )
        box = each.get("bbox")
        if not (isinstance(box, list) and len(box) == 4):
            raise InputError(f"{where}: it needs a 'bbox' of x, y, width and height. Add one.")
        by_image[each["image_id"]].append(each)
    return by_image


def _objects(annotations: list[Item], names: dict[Any, str]) -> dict[str, list[Any]]:
    return {
        "bbox": [each["bbox"] for each in annotations],
        "category": [names[each["category_id"]] for each in annotations],
        "iscrowd": [each.get("iscrowd") or each.get("ignore") or 0 for each in annotations],
    }


def _picture_folders(path: Path) -> list[Path]:
    """Where COCO itself keeps a file's pictures, and then where labelling tools do."""
    here = path.parent
    split = path.name.partition(".")[0].rpartition("_")[2]
    inside = [here.parent / split, here.parent / "images" / split, here / split]
    return [*inside, here, here / "images", here / "data", here.parent / "images", here.parent]
