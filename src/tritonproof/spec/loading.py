"""Build one spec from a file, flags or keywords, and what a manifest stored."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.redaction import redact
from tritonproof.spec.fields import SOURCE_KEYS, STANDARD_KEYS, Spec
from tritonproof.spec.locations import is_url, parse_location
from tritonproof.spec.pipeline import gather_pipeline
from tritonproof.spec.section import parse_section
from tritonproof.spec.yaml_file import KeyPath, Origin, read_yaml

SPEC_SUFFIXES = (".yaml", ".yml")
SUITE_KEYS = {"models", "defaults", "excused"}

_SERVERS = ("server", "reference_server")
_STAND_IN = ("server", "stand_in")
_PATH_KEYS: tuple[KeyPath, ...] = (
    _STAND_IN,
    ("repository",),
    ("report_dir",),
    ("onnx_file",),
    ("example_inputs",),
    ("golden",),
    ("codec",),
    ("data", "root"),
    ("poplar_python",),
    ("pipeline", "executable_cache"),
    ("server", "poplar_sdk"),
    ("benchmark", "baseline"),
    ("server", "binary"),
    ("server", "backend_directory"),
    *((side, "tls", file) for side in _SERVERS for file in ("ca", "certificate", "key")),
)
# These hold either a path or an id on the hub.
_PATH_OR_ID_KEYS: tuple[KeyPath, ...] = (
    ("model",),
    ("tokenizer",),
    ("reference",),
    ("teacher",),
    ("data", "source"),
)
# These may also be in a bucket.
_BUCKET_KEYS: tuple[KeyPath, ...] = (("repository",), ("data", "source"))
_INPUT_KEYS = ("example_inputs", "dynamic_axes", "state")
_SECTIONS = (
    *((name,) for name in ("data", "benchmark", "pipeline", *_SERVERS)),
    *((side, "tls") for side in _SERVERS),
)
_FILE_SUFFIX = re.compile(
    r"\.(jsonl?|ndjson|gz|csv|tsv|txt|conll|parquet|npz|ya?ml|pt[h2]?|ckpt)$", re.I
)
_FACTORY = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")


def is_spec_file(source: object) -> bool:
    """Say whether `source` is a path with the suffix of a YAML file."""
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith(SPEC_SUFFIXES)


def factory_parts(model: str | None) -> tuple[str, str] | None:
    """Split `package.module:factory` into its module and function. Other text gives None."""
    match = _FACTORY.fullmatch(model or "")
    return (match[1], match[2]) if match else None


def looks_like_path(source: str) -> bool:
    """Say whether `source` can only be a path, and not an id on the hub."""
    return (
        source.startswith((".", "/", "~"))
        or source.count("/") > 1
        or bool(_FILE_SUFFIX.search(source))
    )


def load_spec(source: str | os.PathLike[str] | Spec | None, options: Mapping[str, Any]) -> Spec:
    """Build a spec from `source`, which is a spec, a spec file, a model's name or None.

    Each option that is not None overrides the same key of the source.
    """
    if isinstance(source, Spec):
        values = anchored(source.model_dump(exclude_unset=True), Path())
        origin = source.origin
    elif source is not None and is_spec_file(source):
        path = Path(source).expanduser()
        values, origin = read_yaml(path)
        if SUITE_KEYS & values.keys():
            raise InputError(
                f"{path} is a suite. Run it with `tritonproof validate --all --spec {path}`, or "
                f"with `pytest --triton-spec {path}`."
            )
        values = anchored(values, path.parent)
    else:
        values = anchored({"model": source}, Path())
        origin = Origin()
    return spec_from(values, origin, options)


def spec_from(values: Mapping[str, Any], origin: Origin, options: Mapping[str, Any]) -> Spec:
    """Validate `values`, whose paths are already absolute, with `options` laid over them."""
    given = anchored(options, Path())
    lines = {key: line for key, line in origin.lines.items() if not _overridden(key, given)}
    spec = _build(merged(values, given), Origin(origin.path, lines))
    if spec.model and spec.model.lower().endswith(".onnx"):
        # From here on, `model` is always the torch model.
        source = {key: getattr(reference_of(spec), key) for key in SOURCE_KEYS}
        source["model"] = source["model"] if spec.reference else None
        file = Path(spec.model).absolute()
        update = {"name": derived_name(spec), "onnx_file": file, "reference": None}
        return spec.model_copy(update=source | update)
    return spec


def inherit(spec: Spec, stored: Mapping[str, Any]) -> Spec:
    """Fill in the keys that the user left unset from the spec that a manifest stored."""
    # A spec that names its model is whole: a limit that it has dropped must stay dropped.
    dropped: tuple[str, ...] = (
        SOURCE_KEYS + STANDARD_KEYS if spec.model else SOURCE_KEYS if spec.reference else ()
    )
    if factory_parts(spec.model or spec.reference) and factory_parts(stored.get("model")):
        # Naming a factory again should not mean describing its inputs again.
        dropped = tuple(key for key in dropped if key not in _INPUT_KEYS)
    stored = {key: value for key, value in stored.items() if key not in dropped}
    return _build(merged(stored, spec.model_dump(exclude_unset=True)), spec.origin)


def reference_of(spec: Spec) -> Spec:
    """Return a copy of the spec in which `model` names the reference."""
    if spec.reference is None:
        return spec
    if is_spec_file(spec.reference):
        other = load_spec(spec.reference, {})
        return spec.model_copy(update={key: getattr(other, key) for key in SOURCE_KEYS})
    if spec.model is None or spec.model == spec.reference:
        return spec.model_copy(update={"model": spec.reference})
    # A revision or an override written for one model must not bend another.
    kept = {key: getattr(spec, key) for key in ("tokenizer", *_INPUT_KEYS)}
    defaults = Spec(model=spec.reference, **kept)
    return spec.model_copy(update={key: getattr(defaults, key) for key in SOURCE_KEYS})


def derived_name(spec: Spec) -> str:
    """Return the model's name in the repository: the spec's own, or one made from `model`."""
    if spec.name:
        return spec.name
    if not spec.model:
        where = f"{spec.origin.path}: " if spec.origin.path else ""
        raise InputError(f"{where}no model is named. Add 'model:' with a hub id or a folder.")
    path = Path(redact(spec.model))
    stem = re.sub(r"\.(json|onnx|py(?=:)|pt[h2]?$)", "", path.name)
    stem = path.parent.name if path.name in ("config.json", "model.onnx") else stem
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip(".-")[:128] or "model"


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `base` with those of `top` laid over them, section by section."""
    result = dict(base)
    for key, value in top.items():
        both_nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        # The config and split of one data source mean nothing to another.
        replaces = key == "data" and both_nested and "source" in value
        result[key] = merged(result[key], value) if both_nested and not replaces else value
        if key == "pipeline" and both_nested and "stages" in value and "stage_count" not in value:
            result[key].pop("stage_count", None)
    return result


def _build(values: Mapping[str, Any], origin: Origin) -> Spec:
    spec = parse_section(Spec, values, origin)
    spec._origin = origin
    return spec


def _overridden(key: KeyPath, options: Mapping[str, Any]) -> bool:
    value: Any = options
    for step in key:
        if not isinstance(value, Mapping) or step not in value:
            return False
        value = value[step]
    return not isinstance(value, Mapping)


def anchored(values: Mapping[str, Any], folder: Path, under: KeyPath = ()) -> dict[str, Any]:
    """Drop unset values, and make paths absolute from `folder`."""
    result = {}
    if not under:
        values = _with_stand_ins(gather_pipeline(values), folder)
    for name, value in values.items():
        key = (*under, name)
        if key == ("data",) and isinstance(value, str | os.PathLike):
            value = {"source": value}
        if isinstance(value, Mapping) and key in _SECTIONS:
            value = anchored(value, folder, key) or None
        elif isinstance(value, str | os.PathLike) and key in _PATH_KEYS + _PATH_OR_ID_KEYS:
            value = _anchored_path(key, os.fspath(value), folder)
        if value is not None:
            result[name] = value
    return result


def _with_stand_ins(values: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """Move `stand_in` under `server`, where it may also be written, and anchor its files."""
    server = values.get("server") or {}
    if not isinstance(server, Mapping):
        return values
    given = values.get("stand_in") or server.get("stand_in")
    if isinstance(given, Mapping):
        given = {name: _anchored_path(_STAND_IN, str(file), folder) for name, file in given.items()}
    others = {key: value for key, value in values.items() if key != "stand_in"}
    return others | {"server": {**server, "stand_in": given}} if given else others


def _anchored_module(name: str, folder: Path) -> str:
    """Return the path of a module that is one file beside the spec, or else its dotted name."""
    file = folder / (name if name.endswith(".py") else f"{name}.py")
    return str(file.absolute()) if name.endswith(".py") or file.is_file() else name


def _bucket_url(key: KeyPath, url: str) -> str:
    dotted = ".".join(map(str, key))
    if key not in _BUCKET_KEYS:
        raise InputError(f"'{dotted}' cannot be a URL. Give a local path.")
    try:
        return str(parse_location(url))
    except ValueError as error:
        raise InputError(f"'{dotted}' {error}.") from None


def _anchored_path(key: KeyPath, value: str, folder: Path) -> str:
    if not value.strip() or "\0" in value:
        raise InputError(f"'{'.'.join(map(str, key))}' is empty or unreadable. Give it a value.")
    if key == ("reference",) and "://" in value:
        return value
    if is_url(value) and key in (*_PATH_KEYS, *_BUCKET_KEYS):
        return _bucket_url(key, value)
    path = folder / os.path.expanduser(value)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if (factory := factory_parts(value)) and key in _PATH_OR_ID_KEYS:
        return f"{_anchored_module(factory[0], folder)}:{factory[1]}"
    if value == "generated" and key == ("data", "source"):
        return value
    if key in _PATH_KEYS or looks_like_path(value) or os.path.exists(path):  # noqa: PTH110
        return os.path.realpath(path) if ".." in path.parts else str(path.absolute())
    return value
