"""Golden files: a model's outputs, written down, for checking later with no reference."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import shared_start
from tritonproof.core.precisions import PRECISIONS
from tritonproof.core.results import CheckResult
from tritonproof.errors import InputError
from tritonproof.files import fingerprint, replace_text
from tritonproof.reports.wording import brief, counted
from tritonproof.tasks.base import Example
from tritonproof.tensors import Array
from tritonproof.text_files import read_text
from tritonproof.validation.golden_sketch import Sketch
from tritonproof.validation.tolerances import ToleranceCurve

FORMAT_VERSION = 3
MAX_BYTES = 64 << 20
MAX_EXAMPLES = 500
# So many values of each output are written out. A sketch holds the rest.
SAMPLED_VALUES = 128
# All the sketches of a file share these, which come to 5.6 MB of text.
SKETCH_BITS = 1 << 25
_FIRST_WITH_SKETCHES = 3
_DIFF_LINES = 24
_PRECISION = "{precision}"

# Versions 1 and 2 have None for any value that is not finite.
Value = float | Literal["nan", "inf", "-inf"] | None


class Tie(BaseModel):
    """Another token that was within rounding of the recorded one, and the text up to it."""

    step: int
    token: int
    text: str


@dataclass(frozen=True)
class Answer:
    """What a deployment gives for one example."""

    example: Example
    prediction: str
    # Flat arrays of numbers.
    outputs: Mapping[str, Array]
    # Generated text has a value for each step. They are all written out, as its tokens are.
    is_generated: bool = False
    tokens: list[int] = field(default_factory=list)
    near_ties: list[Tie] = field(default_factory=list)

    def written_places(self, name: str, version: int = FORMAT_VERSION) -> Array:
        """Return the places of the values that a file of that version writes out."""
        size = self.outputs[name].size
        if self.is_generated and version >= _FIRST_WITH_SKETCHES:
            return np.arange(size)
        if self.is_generated or size <= SAMPLED_VALUES:
            return np.arange(min(size, SAMPLED_VALUES))
        return np.linspace(0, size - 1, SAMPLED_VALUES).astype(int)


class Entry(BaseModel):
    """What a file keeps of one answer."""

    id: str
    input: str
    prediction: str
    values: dict[str, list[Value]] = {}
    sketches: dict[str, Sketch] = {}
    # For generated text.
    tokens: list[int] = []
    near_ties: list[Tie] = []

    def tie_taken_by(self, new: Answer) -> Tie | None:
        """Return the near-tie at which the new text leaves this one, if it leaves it at one."""
        at = shared_start(self.tokens, new.tokens)
        for tie in self.near_ties:
            by_token = (at, new.tokens[at : at + 1]) == (tie.step, [tie.token])
            leads_away = not self.prediction.startswith(tie.text)
            by_text = new.prediction == tie.text or (
                leads_away and new.prediction.startswith(tie.text)
            )
            if by_token or (by_text and at == len(new.tokens)):
                return tie
        return None


class Golden(BaseModel):
    """The contents of a golden file."""

    format: Literal["tritonproof-golden"]
    format_version: int
    precision: str
    # Enough to encode the examples again. No weights are read.
    spec: dict[str, Any]
    # A hash of the examples.
    data: str
    allowed: dict[str, float]
    # Tighter tolerances for small values: pairs of a magnitude and the tolerance up to it.
    # Version 1 has none.
    allowed_below: dict[str, list[tuple[float, float]]] = {}
    examples: list[Entry]

    def curve(self, name: str) -> ToleranceCurve:
        """Return the tolerances for one output's values."""
        return ToleranceCurve((*self.allowed_below.get(name, ()), (0, self.allowed.get(name, 0))))


@dataclass(frozen=True)
class GoldenFiles:
    """The files that one path names. With `{precision}` in it, each precision has its own."""

    pattern: Path

    def path(self, precision: str) -> Path:
        """Return the path for one precision."""
        return Path(str(self.pattern).replace(_PRECISION, precision))

    @property
    def is_one_file(self) -> bool:
        """Whether the path is the same for every precision."""
        return _PRECISION not in str(self.pattern)

    def read(self, precision: str | None) -> Golden:
        """Read the file of that precision. While that is not known, the file of any will do."""
        paths = [self.path(each) for each in ([precision] if precision else PRECISIONS)]
        path = next((each for each in paths if each.exists()), None)
        if path is None:
            missing = paths[0] if precision else self.pattern
            raise InputError(
                f"The golden file {missing} does not exist. Record it with --update-golden."
            )
        golden = _parsed(path)
        if golden.format_version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later tritonproof. Upgrade to read it.")
        if precision not in (None, golden.precision):
            raise InputError(
                f"{path} holds {golden.precision} outputs, and this model is taken to be "
                f"{precision}. Each precision has its own file: put {_PRECISION} in the path. "
                f"If the model is {golden.precision}, add --precision {golden.precision}."
            )
        return golden

    def require_replaceable(self, precision: str) -> None:
        """Refuse to record over the outputs of another precision."""
        path = self.path(precision)
        try:
            held = _parsed(path).precision
        except InputError:
            return
        if held != precision:
            raise InputError(
                f"{path} holds {held} outputs, and these would be {precision}. Each precision has "
                f"its own file: put {_PRECISION} in the path, or delete that file."
            )

    def write(self, golden: Golden) -> Path:
        """Write the file of its precision, so that a reader never sees a part of it."""
        self.require_replaceable(golden.precision)
        text = json.dumps(golden.model_dump(exclude_defaults=True), indent=1, ensure_ascii=False)
        # Each list of numbers on one line, so that a change shows as a short diff.
        numbers = r'\[\n(?:[-+.,\de\s]|"nan"|"-?inf")++\]'
        text = re.sub(numbers, lambda match: json.dumps(json.loads(match[0])), text)
        path = self.path(golden.precision)
        if len(text.encode()) >= MAX_BYTES:
            raise InputError(
                f"{path} would be over {MAX_BYTES >> 20} MiB, the limit. Give a smaller --limit."
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(path, text + "\n", path.with_name(f".{path.name}.new"))
        except OSError as error:
            message = f"Cannot write {path}: {error.strerror}. Choose another path."
            raise InputError(message) from error
        return path


def _parsed(path: Path) -> Golden:
    try:
        return Golden.model_validate_json(read_text(path, MAX_BYTES))
    except ValidationError as error:
        raise InputError(
            f"{path} is not a golden file: {error.errors()[0]['msg']}. Restore it, or record it "
            "again."
        ) from error


def require_same_data(golden: Golden, path: Path, examples: Sequence[Example]) -> None:
    """Refuse examples other than those that the file at `path` was recorded on."""
    if golden.data != _data_key(examples) or not golden.examples:
        raise InputError(
            f"{path} was recorded on other examples. Give the same --data and --limit, "
            "or record it again with --update-golden."
        )


def record(
    precision: str,
    settings: Mapping[str, Any],
    curves: Mapping[str, ToleranceCurve],
    examples: Sequence[Example],
    answers: Iterable[Answer],
) -> Golden:
    """Sum up the answers to the first MAX_EXAMPLES examples, one answer at a time.

    `settings` are the keys of a spec that a later run needs to encode the examples again.
    """
    steps = {
        name: [(top, float(f"{allowed:.2g}")) for top, allowed in curve.steps]
        for name, curve in curves.items()
    }
    golden = Golden(
        format="tritonproof-golden",
        format_version=FORMAT_VERSION,
        precision=precision,
        spec=dict(settings),
        data=_data_key(examples),
        allowed={name: own[-1][1] for name, own in steps.items()},
        allowed_below={name: own[:-1] for name, own in steps.items() if own[:-1]},
        examples=[],
    )
    bits = SKETCH_BITS // min(len(examples), MAX_EXAMPLES)
    golden.examples = [_entry(answer, golden, bits) for answer in answers]
    return golden


def _entry(answer: Answer, golden: Golden, bits: int) -> Entry:
    written = {name: _written(answer, name, FORMAT_VERSION) for name in answer.outputs}
    sketched = {name: array for name, array in answer.outputs.items() if _needs_sketch(array)}
    sketches = {}
    if not answer.is_generated:
        for name, array in sketched.items():
            sketches[name] = Sketch.of(array, golden.curve(name), max(bits // len(sketched), 1))
    return Entry(
        id=answer.example.id,
        input=answer.example.summary[:200],
        prediction=answer.prediction,
        values={name: list(map(_as_json, values.tolist())) for name, values in written.items()},
        sketches=sketches,
        tokens=answer.tokens,
        near_ties=answer.near_ties,
    )


def _as_json(value: float) -> Value:
    if math.isnan(value):
        return "nan"
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    return value


def _written(answer: Answer, name: str, version: int) -> Array:
    """The values that a file writes out, with the digits that it keeps."""
    values = answer.outputs[name][answer.written_places(name, version)].astype(float)
    return np.array([float(f"{value:.8g}") for value in values])


def _needs_sketch(array: Array) -> bool:
    """Say whether writing the values out loses some of them, or some of their digits."""
    if array.size > SAMPLED_VALUES:
        return True
    if array.dtype.kind == "f":
        return array.size > 0 and array.dtype == np.float64
    return bool((np.abs(array.astype(float)) >= 1e8).any())


def compare(golden: Golden, answers: Iterable[Answer]) -> CheckResult:
    """Hold what is served now to what was recorded, and show any difference as a diff."""
    diff: list[str] = []
    differing = 0
    lacks_numbers = False
    largest = 0
    for old, new in zip(golden.examples, answers, strict=True):
        lacks_numbers |= bool(old.values and not new.outputs)
        largest = max([largest, *(array.size for array in new.outputs.values())])
        if lines := list(_differences(old, new, golden)):
            diff += [f"@@ {old.id}: {' '.join(old.input.split()):.80}", *lines]
            differing += 1
    count = len(golden.examples)
    total = counted(count, "example")
    if differing:
        detail = f"{differing} of {total} differ from the golden file"
        figures = {"diff": ["--- golden", "+++ served", *diff[:_DIFF_LINES]]}
        return CheckResult(CheckName.GOLDEN, "fail", detail, count, figures=figures)
    how = " in text; the engine gives no numbers to compare" if lacks_numbers else ""
    detail = f"{total} match the golden file{how}"
    return CheckResult(CheckName.GOLDEN, "pass", detail, count, notes=limits_of(golden, largest))


def limits_of(golden: Golden, largest_output: int = 0) -> tuple[str, ...]:
    """Say what the file cannot show, if anything. `largest_output` is a number of values."""
    if golden.format_version < _FIRST_WITH_SKETCHES and largest_output > SAMPLED_VALUES:
        return (
            f"The golden file holds only {SAMPLED_VALUES} of an output's {largest_output:,} "
            "values. Record it again with --update-golden to hold them all.",
        )
    sketches = [sketch for entry in golden.examples for sketch in entry.sketches.values()]
    coarsest = max(sketches, key=lambda sketch: sketch.group, default=None)
    if coarsest and coarsest.group > 1:
        return (
            f"To stay small, the golden file sums up to {coarsest.group:,} values into one, so a "
            f"lone value is only sure to show beyond {coarsest.resolution:,} tolerances. "
            "A file of fewer examples is finer.",
        )
    return ()


def _differences(old: Entry, new: Answer, golden: Golden) -> Iterator[str]:
    tie = old.tie_taken_by(new)
    if old.prediction != new.prediction and not tie:
        before, after = (each.prediction.split("\n") for each in (old, new))
        yield from (f"{line:.200}" for line in difflib.ndiff(before, after) if line[0] in "+-")
        return
    # An engine may give text with no numbers. Any numbers that come must be the recorded ones.
    if new.is_generated and not new.outputs:
        return
    if old.values.keys() - new.outputs.keys():
        yield from (f"- outputs {', '.join(old.values)}", f"+ outputs {', '.join(new.outputs)}")
        return
    for name in old.values:
        yield from _output_differences(old, new, golden, name, tie.step if tie else None)


def _output_differences(
    old: Entry, new: Answer, golden: Golden, name: str, shared_steps: int | None
) -> list[str]:
    version = golden.format_version
    served = new.outputs[name]
    sketch = old.sketches.get(name)
    want = np.array(old.values[name][:shared_steps], float)
    got = _written(new, name, version)[:shared_steps]
    if version < _FIRST_WITH_SKETCHES or new.is_generated:
        sizes = (len(want), len(got))
    else:
        sizes = (sketch.size if sketch else len(want), served.size)
    if sizes[0] != sizes[1] or len(want) != len(got):
        return [f"- {name}: {sizes[0]} values", f"+ {name}: {sizes[1]} values"]

    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if version < _FIRST_WITH_SKETCHES:
        same |= np.isnan(want) & np.isinf(got)
    with np.errstate(invalid="ignore"):
        gaps = np.where(same, 0, np.nan_to_num(abs(want - got), nan=np.inf))
    allowed = golden.curve(name).at(np.nan_to_num(want))
    if (gaps > allowed).any():
        at = int(np.where(gaps > allowed, gaps, 0).argmax())
        place = new.written_places(name, version)[at]
        return [
            f"- {name}[{place}] = {want[at]:.6g}",
            f"+ {name}[{place}] = {got[at]:.6g} (allowed {brief(allowed[at])})",
        ]
    if sketch and (changed := sketch.changed(served, golden.curve(name))):
        places = ", ".join(f"{name}[{each.start}:{each.stop}]" for each in changed)
        most = brief(golden.allowed.get(name, 0))
        return [f"! some value has changed in {places} (allowed {most} at most)"]
    return []


def _data_key(examples: Sequence[Example]) -> str:
    return fingerprint([[each.id, each.summary, each.cluster] for each in examples[:MAX_EXAMPLES]])[
        :16
    ]
