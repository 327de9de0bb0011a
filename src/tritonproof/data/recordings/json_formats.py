"""Read perf_analyzer's input JSON, and KServe v2 request bodies, a piece at a time."""

import base64
import binascii
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import ijson

from tritonproof.data.recordings.requests import RecordedTensor, Tensors
from tritonproof.data.recordings.spool import RecordedStep
from tritonproof.errors import InputError, first_line
from tritonproof.spec import DataSpec
from tritonproof.spec.text import open_text

MAX_RANK = 16
MAX_LINE_CHARACTERS = 512 << 20
# A file's kind is told from this many of its first characters.
_SAMPLED = 1 << 16
_STRING = r'"(?:[^"\\]|\\.)*"'
_OTHER_KEYS = rf'(?:\s*{_STRING}\s*:\s*(?:{_STRING}|[-\w.]+|\{{[^{{}}]*\}})\s*,)*'
_TENSOR = rf'{_STRING}\s*:\s*(?:\[\s*(?!\s|\{{)|\{{\s*"(?:b64|content|shape)")'
_PERF_ANALYZER = re.compile(
    rf'\s*\{{{_OTHER_KEYS}\s*"(?:validation_)?data"\s*:\s*\[\s*(?:\[\s*)?\{{\s*'
    rf'(?:{_TENSOR}|"ipc_stream")'
)
_KSERVE = re.compile(r'\s*(?:\[\s*)?\{[^\n]*?\s*"inputs"\s*:\s*\[\s*\{\s*"(?:name|shape|data)')
_KSERVE_INDENTED = re.compile(r'"inputs"\s*:\s*\[\s*\{\s*"(?:name|shape|data)(?s:.*?)"datatype"')


def read_json_recording(path: Path, data: DataSpec) -> Iterator[RecordedStep] | None:
    """Return the steps of a recording, or None if the file holds something else."""
    with open_text(path, data.encoding, warn=False) as file:
        start = file.read(_SAMPLED).lstrip("\ufeff")
    if _PERF_ANALYZER.match(start):
        return _perf_analyzer_steps(path, data)
    if _KSERVE.match(start) or (start.lstrip()[:1] in "[{" and _KSERVE_INDENTED.search(start)):
        return _kserve_steps(_bodies(path, data, start))
    return None


def _perf_analyzer_steps(path: Path, data: DataSpec) -> Iterator[RecordedStep]:
    # A tensor with no shape gets that of the last one of its name and size.
    earlier: dict[tuple[str, int], tuple[int, ...]] = {}
    counts = []
    for key in ("data", "validation_data"):
        counts.append(0)
        for number, where, entry in _items(path, data, f"{key}.item", key):
            counts[-1] += 1
            is_sequence = isinstance(entry, list)
            if is_sequence and not entry:
                raise InputError(f"{where}: the sequence has no steps. Remove it.")
            for index, step in enumerate(entry if is_sequence else [entry]):
                with _naming(f"{where}[{index}]" if is_sequence else where):
                    tensors = _perf_analyzer_tensors(step, data.shapes, earlier)
                yield RecordedStep(number, where, tensors, is_sequence, key != "data")
    if counts[1] not in (0, counts[0]):
        raise InputError(
            f"{path} has {counts[0]:,} entries in 'data' and {counts[1]:,} in 'validation_data'. "
            "They must match one for one."
        )


def _perf_analyzer_tensors(
    step: Any, defaults: Mapping[str, tuple[int, ...]], earlier: dict[tuple[str, int], Any]
) -> Tensors:
    if not isinstance(step, dict) or not step:
        raise ValueError("expected an object with a key for each tensor")
    if "ipc_stream" in step:
        raise ValueError("'ipc_stream' names a program for another kind of server, and is not run")
    tensors = {}
    for name, value in step.items():
        described = value if isinstance(value, dict) and "b64" not in value else {"content": value}
        content = described.get("content")
        if isinstance(content, dict) and isinstance(content.get("b64"), str):
            content = base64.b64decode("".join(content["b64"].split()), validate=True)
        else:
            content = _flat(name, content)
        shape = _shape(name, value["shape"]) if isinstance(value, dict) and "shape" in value else None
        if shape is not None and isinstance(content, list) and len(shape) > 1:
            earlier[name, math.prod(shape)] = shape
        shape = shape or defaults.get(name)
        if shape is None and isinstance(content, list):
            shape = earlier.get((name, len(content)))
        tensors[name] = RecordedTensor(content, shape)
    return tensors


def _bodies(path: Path, data: DataSpec, start: str) -> Iterator[tuple[str, Any]]:
    """Yield each request body with its place: from JSON Lines, or else from one JSON document."""
    opening = start.lstrip().partition("\n")[0]
    if opening.startswith("[") or '"inputs"' not in opening or opening.rstrip()[-1] in "[{":
        prefix = "item" if opening.startswith("[") else ""
        yield from ((where, body) for _, where, body in _items(path, data, prefix, "request"))
        return
    with open_text(path, data.encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            # Files joined with `cat` keep each part's byte-order mark.
            if text := line.strip("\ufeff\x1a \t\n"):
                with _naming(f"{path}:{number}"):
                    body = json.loads(text)
                yield f"{path}:{number}", body


def _kserve_steps(bodies: Iterator[tuple[str, Any]]) -> Iterator[RecordedStep]:
    numbers = count()
    open_sequences: dict[object, int] = {}
    for where, body in bodies:
        with _naming(where):
            tensors = _kserve_tensors(body)
            parameters = dict(body.get("parameters") or {})
            sequence = parameters.get("sequence_id")
            if sequence and parameters.get("sequence_start"):
                open_sequences[sequence] = next(numbers)
            if sequence and sequence not in open_sequences:
                raise ValueError(f"the sequence {sequence!r:.40} was not started before this step")
        number = open_sequences[sequence] if sequence else next(numbers)
        if parameters.get("sequence_end"):
            open_sequences.pop(sequence, None)
        yield RecordedStep(number, where, tensors, bool(sequence))


def _kserve_tensors(body: Any) -> Tensors:
    inputs = body.get("inputs") if isinstance(body, dict) else None
    if not (inputs and isinstance(inputs, list) and all(isinstance(each, dict) for each in inputs)):
        raise ValueError("expected a request body with a list of 'inputs'")
    tensors = {}
    for each in inputs:
        if missing := [key for key in ("name", "shape", "data") if key not in each]:
            raise ValueError(f"an input has no '{missing[0]}'")
        name = str(each["name"])
        if name in tensors:
            raise ValueError(f"the input '{name}' is there twice")
        shape = _shape(name, each["shape"])
        tensors[name] = RecordedTensor(_flat(name, each["data"]), shape, "request")
    return tensors


def _flat(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list):
        raise ValueError(f"the content of '{name}' must be a list, or {{\"b64\": ...}}")
    for _ in range(MAX_RANK):
        if not (values and all(isinstance(each, list) for each in values)):
            break
        values = [item for each in values for item in each]
    if not all(isinstance(each, int | float | Decimal | str) for each in values):
        raise ValueError(f"'{name}' must hold numbers or strings, in lists of one depth")
    return [float(each) if isinstance(each, Decimal) else each for each in values]


def _shape(name: str, sizes: Any) -> tuple[int, ...]:
    if not (isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)):
        raise ValueError(f"the shape of '{name}' must be a list of sizes")
    return tuple(sizes)


def _items(path: Path, data: DataSpec, prefix: str, word: str) -> Iterator[tuple[int, str, Any]]:
    """Yield each value under the prefix, with its number and its place."""
    with open_text(path, data.encoding, warn=word != "validation_data") as file:
        items = ijson.items(_Utf8(file), prefix, multiple_values=True)
        for number in count():
            where = f"{path}: {word}[{number}]"
            with _naming(where):
                item = next(items, _Utf8)
            if item is _Utf8:
                return
            yield number, where, item


class _Utf8:
    """Gives a text file's content as the bytes that ijson reads."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size // 4 + bool(size)).strip("\x1a").encode()


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise
    except (ijson.JSONError, json.JSONDecodeError) as error:
        reason = getattr(error, "msg", None) or str(error).strip().partition("\n")[0]
        raise InputError(f"{where}: not valid JSON: {reason.rstrip('.')}. Mend it.") from error
    except binascii.Error as error:
        raise InputError(f"{where}: not valid base64: {error}. Mend it.") from error
    except RecursionError as error:
        raise InputError(f"{where}: nested too deeply to read. Flatten it.") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{where}: {first_line(error)}. Mend or remove it.") from error
