"""Golden files: a model's outputs, written down, for checking later with no reference."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from tritonproof.decoding.settings import shared_start
from tritonproof.errors import InputError
from tritonproof.files import fingerprint, replace_text
from tritonproof.reports.results import CheckResult
from tritonproof.reports.wording import brief, counted
from tritonproof.spec import Spec
from tritonproof.spec.fields import SOURCE_KEYS
from tritonproof.spec.text import read_text
from tritonproof.tasks.base import Example
from tritonproof.tensors import Array
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tolerances import ToleranceCurve

FORMAT_VERSION = 2
MAX_BYTES = 64 << 20
MAX_EXAMPLES = 500
MAX_VALUES = 128
_DIFF_LINES = 24


class Tie(BaseModel):
    """Another token that was within rounding of the recorded one, and the text up to it."""

    step: int
    token: int
    text: str


class Entry(BaseModel):
    """What a deployment gave for one example."""

    id: str
    input: str
    prediction: str
    values: dict[str, list[float | None]] = {}
    # For generated text.
    tokens: list[int] = []
    near_ties: list[Tie] = []

    def tie_taken_by(self, new: "Entry") -> Tie | None:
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

    @classmethod
    def of(cls, example: Example, prediction: object, values: Mapping[str, Array]) -> "Entry":
        """Record a prediction, with evenly spread values of each output."""

        def sampled(array: Array) -> list[float | None]:
            flat = np.ravel(array).astype(float)
            picks = np.unique(np.linspace(0, len(flat) - 1, MAX_VALUES).astype(int))
            return [float(f"{v:.8g}") if np.isfinite(v) else None for v in flat[picks[: len(flat)]]]

        return cls(
            id=example.id,
            input=example.summary[:200],
            prediction=str(prediction),
            values={name: sampled(array) for name, array in values.items()},
        )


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


def require_golden_settings(spec: Spec) -> None:
    """Refuse golden flags that lack a file, or that contradict each other."""
    if (spec.golden_only or spec.update_golden) and not spec.golden:
        raise InputError("No golden file is named. Add --golden FILE.")
    if spec.golden_only and spec.update_golden:
        raise InputError(
            "Outputs are recorded only once they match the reference. Drop --golden-only."
        )


def path_of(spec: Spec) -> Path:
    """Return the path of the spec's golden file, with its precision filled in."""
    return Path(str(spec.golden).replace("{precision}", spec.precision or "fp32"))


def read(spec: Spec) -> Golden:
    """Read the spec's golden file, and refuse one of another precision or a later format."""
    path = path_of(spec)
    if not path.exists():
        raise InputError(f"The golden file {path} does not exist. Record it with --update-golden.")
    try:
        golden = Golden.model_validate_json(read_text(path, MAX_BYTES))
    except ValidationError as error:
        raise InputError(
            f"{path} is not a golden file: {error.errors()[0]['msg']}. Restore it, or record it "
            "again."
        ) from error
    if golden.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a later tritonproof. Upgrade to read it.")
    if spec.precision not in (None, golden.precision):
        raise InputError(
            f"{path} holds {golden.precision} outputs, and this model is {spec.precision}. "
            "Each precision has its own file: put {precision} in the path."
        )
    return golden


def require_same_data(golden: Golden, spec: Spec, examples: Sequence[Example]) -> None:
    """Refuse examples other than those that the file was recorded on."""
    if golden.data != _data_key(examples) or not golden.examples:
        raise InputError(
            f"{path_of(spec)} was recorded on other examples. Give the same --data and --limit, "
            "or record it again with --update-golden."
        )


def write(
    target: ValidationTarget,
    precision: str,
    curves: Mapping[str, ToleranceCurve],
    entries: list[Entry],
    settled: Mapping[str, Any],
) -> None:
    """Write the spec's golden file, so that a reader never sees a part of it.

    `settled` are keys of a spec that the run worked out, such as how outputs are read.
    """
    spec = target.spec
    # A black box has no say in how examples are encoded, and its URL may hold a password.
    unused = {"model", "example_inputs"} if target.task.black_box else set()
    settings = spec.model_dump(
        mode="json", include={*SOURCE_KEYS, "task_options"} - unused, exclude_defaults=True
    )
    steps = {
        name: [(top, float(f"{allowed:.2g}")) for top, allowed in curve.steps]
        for name, curve in curves.items()
    }
    golden = Golden(
        format="tritonproof-golden",
        format_version=FORMAT_VERSION,
        precision=precision,
        spec={**settings, **settled, "task": target.task.name},
        data=_data_key(target.examples),
        allowed={name: own[-1][1] for name, own in steps.items()},
        allowed_below={name: own[:-1] for name, own in steps.items() if own[:-1]},
        examples=entries,
    )
    text = json.dumps(golden.model_dump(exclude_defaults=True), indent=1, ensure_ascii=False)
    # Each list of numbers on one line, so that a change shows as a short diff.
    text = re.sub(r"\[\n[-+.,\denul\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    path = path_of(spec)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, text + "\n", path.with_name(f".{path.name}.new"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def compare(golden: Golden, entries: Sequence[Entry]) -> CheckResult:
    """Hold what is served now to what was recorded, and show any difference as a diff."""
    diff: list[str] = []
    differing = 0
    for old, new in zip(golden.examples, entries, strict=True):
        if lines := list(_differences(old, new, golden)):
            diff += [f"@@ {old.id}: {' '.join(old.input.split()):.80}", *lines]
            differing += 1
    total = counted(len(entries), "example")
    if not differing:
        bare = any(
            old.values and not new.values for old, new in zip(golden.examples, entries, strict=True)
        )
        how = " in text; the engine gives no numbers to compare" * bare
        return CheckResult("golden", "pass", f"{total} match the golden file{how}", len(entries))
    detail = f"{differing} of {total} differ from the golden file"
    figures = {"diff": ["--- golden", "+++ served", *diff[:_DIFF_LINES]]}
    return CheckResult("golden", "fail", detail, len(entries), figures=figures)


def _differences(old: Entry, new: Entry, golden: Golden) -> Iterator[str]:
    tie = old.tie_taken_by(new)
    shared = tie.step if tie else None
    if old.prediction != new.prediction and not tie:
        before, after = (each.prediction.split("\n") for each in (old, new))
        yield from (f"{line:.200}" for line in difflib.ndiff(before, after) if line[0] in "+-")
        return
    # An engine may give text with no numbers. Any numbers that come must be the recorded ones.
    if old.values and new.values and old.values.keys() - new.values.keys():
        yield from (f"- outputs {', '.join(old.values)}", f"+ outputs {', '.join(new.values)}")
        return
    for name, recorded in old.values.items() if new.values else ():
        want, got = (np.array(values[:shared], float) for values in (recorded, new.values[name]))
        if want.shape != got.shape:
            yield from (f"- {name}: {len(want)} values", f"+ {name}: {len(got)} values")
            continue
        gaps = np.where(
            np.isnan(want) & np.isnan(got), 0, np.nan_to_num(abs(want - got), nan=np.inf)
        )
        allowed = golden.curve(name).at(np.nan_to_num(want))
        if (gaps > allowed).any():
            at = int(np.where(gaps > allowed, gaps, 0).argmax())
            yield f"- {name}[{at}] = {want[at]:.6g}"
            yield f"+ {name}[{at}] = {got[at]:.6g} (allowed {brief(allowed[at])})"


def _data_key(examples: Sequence[Example]) -> str:
    return fingerprint([[each.id, each.summary, each.cluster] for each in examples[:MAX_EXAMPLES]])[
        :16
    ]
