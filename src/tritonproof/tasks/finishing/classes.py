"""Recognise what each output of a served classifier holds, from its type, shape and name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port, takes_one_example
from tritonproof.errors import InputError, did_you_mean
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.finishing.codec import LOGITS, FinishedCodec
from tritonproof.tasks.finishing.entities import GROUPINGS
from tritonproof.tasks.finishing.readings import READINGS, Logits, ScoreKind, are_items
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Array, Signature, TensorInfo

# The reading of an output that is none of the task's.
IGNORED = "ignored"


@dataclass(frozen=True)
class Options:
    """The readings that one output may have."""

    info: TensorInfo
    # Its shape, without the batch axis.
    row: tuple[int, ...]
    readings: tuple[str, ...]
    # Whether it is surely the task's. Any other is left alone unless its values fit a reading.
    is_named: bool


@dataclass(frozen=True)
class ClassOutputs:
    """A classifier's classes, and the outputs that a deployment may make of its logits."""

    names: Sequence[str]
    # The readings that the user gave, by output, and what makes the error for a wrong one.
    pinned: Mapping[str, str]
    mistake: Callable[[str, str], InputError]
    # Gives the scores that the model's library makes of rows of logits.
    scoring: Callable[[Array], Array]
    per_token: bool = False
    # Where each class has a probability of its own, those above this are the answer.
    threshold: float = 0.5

    @cached_property
    def kind(self) -> ScoreKind:
        """What the library's scores are, as a trial shows."""
        logits = np.full((1, len(self.names)), 3.0)
        scores = self.scoring(logits)
        if np.allclose(scores, logits):
            return "values"
        return "exclusive" if np.isclose(scores.sum(), 1) else "independent"

    def options(
        self, offered: Signature, name_map: Mapping[str, str], inputs: Sequence[Port]
    ) -> list[Options]:
        """Return what each of the deployment's outputs may hold."""
        pinned = self._pins(offered, name_map)
        single = takes_one_example(inputs, offered, name_map)
        labelled = any(_kind_of(info) != "float" for info in offered.outputs)
        takes_text = inputs[0].kind == "text"
        found = []
        for info in offered.outputs:
            rank = 1 + self.per_token - (self.per_token and _kind_of(info) != "float")
            is_unbatched = single and info.shape[:1] != (1,) and len(info.shape) <= rank
            row = info.shape if is_unbatched else info.shape[1:]
            fitting = [r for r in (*READINGS, *GROUPINGS) if self._fits(r, info, row, takes_text)]
            pin = info.reading or pinned.get(info.name)
            if pin and pin not in (*fitting, IGNORED, LOGITS):
                raise self.mistake(
                    f"readings.{info.name}",
                    f"'{info.name}' is {info.datatype} {list(info.shape)}, so it cannot hold "
                    f"'{pin}'. {did_you_mean(pin, [*fitting, IGNORED])}",
                )
            named = self._by_name(info.name, fitting, labelled, row)
            usual = [r for r in fitting if self._is_usual(r, labelled, row)]
            readings = [pin] if pin else usual if named is None else named
            is_named = bool(pin or named) or len(offered.outputs) == 1
            found.append(Options(info, row, tuple(r for r in readings if r in fitting), is_named))
        return found

    def ports(
        self, offered: Signature, name_map: Mapping[str, str], inputs: Sequence[Port]
    ) -> list[Port]:
        """Return a port for each output that can be read. With none, the deployment is amiss."""
        ports: list[Port] = []
        has_own = any(info.name == LOGITS for info in offered.outputs)
        for options in (each for each in self.options(offered, name_map, inputs) if each.readings):
            # Until values have been seen, floats for all classes are taken for logits.
            reading = LOGITS if LOGITS in options.readings else options.readings[0]
            is_taken = has_own or any(port.name == LOGITS for port in ports)
            is_plain = reading == LOGITS and not is_taken
            name = LOGITS if is_plain else options.info.name
            axes = (BATCH, *self._axes(reading, options.row))
            kind = _kind_of(options.info)
            ports.append(Port(name, kind, axes=axes, served=options.info.name, reading=reading))
        return ports

    def could_be(self, reading: str, values: Array) -> bool:
        """Say whether served values could have that reading."""
        if reading in GROUPINGS:
            return are_items(values, self._like(0))
        return READINGS[reading].could_be(values, self._like(0))

    def finishing(self, codec: Codec, binding: Binding) -> Codec:
        """Extend a codec of logits to the outputs that this deployment gives."""
        if [(port.reading or LOGITS, len(port.axes)) for port in binding.output_ports] == [
            (LOGITS, 2 + self.per_token)
        ]:
            return codec
        return FinishedCodec(codec, binding.output_ports, self._like(binding.precision.near_tie))

    def _like(self, tie: float) -> Logits:
        return Logits(np.empty(0), self.names, self.scoring, self.kind, tie, self.threshold)

    def _pins(self, offered: Signature, name_map: Mapping[str, str]) -> dict[str, str]:
        known = {info.name for info in offered.outputs}
        for name in self.pinned.keys() - known:
            problem = f"the deployment has no output '{name}'. {did_you_mean(name, known)}"
            raise self.mistake(f"readings.{name}", problem)
        mapped = (set(pair) - {LOGITS} for pair in name_map.items() if LOGITS in pair)
        return {name: LOGITS for names in mapped for name in names} | dict(self.pinned)

    def _width(self, row: tuple[int, ...]) -> int:
        return row[-1] if len(row) > self.per_token else 1

    def _fits(self, reading: str, info: TensorInfo, row: tuple[int, ...], takes_text: bool) -> bool:
        if reading in GROUPINGS:
            is_one_text = info.datatype == "BYTES" and row in ((), (1,), (DYNAMIC,))
            return self.per_token and takes_text and is_one_text
        own = READINGS[reading]
        count = len(self.names)
        width = self._width(row)
        if _kind_of(info) not in own.kinds or not 0 <= len(row) - self.per_token <= 1:
            return False
        if own.width == "all":
            return width in (count, DYNAMIC)
        if own.width == "one":
            suits = count == 2 if "float" in own.kinds else not self.per_token
            return width in (1, DYNAMIC) and suits
        return count > 1 and width <= count and row[: self.per_token] != (1,)

    def _is_usual(self, reading: str, labelled: bool, row: tuple[int, ...]) -> bool:
        """The best classes' scores mean something only beside those classes."""
        if reading in ("scores", "top-logits"):
            return labelled
        return reading != "second-probability" or not labelled

    def _by_name(
        self, name: str, fitting: Sequence[str], labelled: bool, row: tuple[int, ...]
    ) -> list[str] | None:
        """Return the readings that an output's name allows, or None if the name says nothing."""
        name = name.lower()
        usual = [r for r in fitting if self._is_usual(r, labelled, row) or "pos" in name]
        if "entit" in name:
            return [reading for reading in usual if reading in GROUPINGS] or None
        words = {r: READINGS[r].words if r in READINGS else READINGS["labels"].words for r in usual}
        named = [reading for reading in usual if any(word in name for word in words[reading])]
        if named == ["flags"] and "probabilities" in usual:
            # Floats under such a name are more often scores.
            return None
        if "log-probabilities" in named:
            return named[:1]
        # One number for a label is its probability. Scores for all classes are often logits.
        if not named and "score" in name:
            is_one = self._width(row) == 1 and len(self.names) > 1
            named = [reading for reading in usual if not (is_one and reading == "top-logits")]
        return named or ([] if "logit" in name else None)

    def _axes(self, reading: str, row: tuple[int, ...]) -> tuple[str | int, ...]:
        if reading in GROUPINGS:
            return (1,) * len(row)
        width = self._width(row)
        width = len(self.names) if READINGS[reading].width == "all" else max(width, 1)
        positions = (LENGTH,) if self.per_token else ()
        return (*positions, *[width] * (len(row) - len(positions)))


def with_readings(signature: Signature, outputs: Mapping[str, TensorInfo]) -> Signature:
    """Return the signature with these outputs in the place of those of the same names."""
    return replace(signature, outputs=tuple(outputs.get(i.name, i) for i in signature.outputs))


def _kind_of(info: TensorInfo) -> Literal["integer", "float", "text"]:
    if info.datatype == "BYTES":
        return "text"
    return "float" if info.datatype in FLOAT_TYPES else "integer"
