"""The requests and expected tensors of a saved case, in the server's own names and types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, cast

import numpy as np
from pydantic import BaseModel, Field

from tritonproof.core.binding import Binding
from tritonproof.core.deployment import (
    Deployment,
    TensorConnection,
    TensorOutcome,
    WithCodec,
    purpose_of,
)
from tritonproof.core.ignoring import without_fields
from tritonproof.core.precisions import PRECISIONS
from tritonproof.core.results import Json
from tritonproof.core.rounds import Round
from tritonproof.errors import RequestFailed
from tritonproof.tasks.detection.codec import ResponseReader
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tensors import Array, Arrays, Signature, alternatives_of
from tritonproof.validation.comparison import Difference, describe_failure
from tritonproof.validation.request_log import Failure
from tritonproof.validation.saved_case import Put
from tritonproof.validation.tensors.client import WithInnerTensors
from tritonproof.validation.tensors.comparator import (
    TensorComparison,
    output_errors,
)
from tritonproof.validation.tensors.declarations import as_declared, misdeclared
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation
from tritonproof.validation.tolerances import ToleranceCurve, Tolerances


class _TensorIndex(BaseModel):
    """Maps the names of tensors to the entries of the file that hold them."""

    allowed: dict[str, float]
    # Tighter tolerances for small values, as in a golden file. Version 1 has none.
    allowed_below: dict[str, list[tuple[float, float]]] = {}
    exact: bool = Field(alias="tight")
    server_pads: bool
    rounds: list[list[dict[str, str]]]
    expected: list[dict[str, str]]
    significant: list[str]
    unfinished: list[int] = []
    unbatched: list[str] = Field([], alias="bare")
    inner_tensors: list[str] = Field([], alias="tapped")
    # Versions 1 and 2 have none of these.
    drift: dict[str, float] = {}
    ignored: list[str] = []
    shapes: dict[str, list[int]] = {}
    # Only version 4 has these.
    box_readings: dict[str, str] = {}
    boxes_have_rows: bool = False


@dataclass(frozen=True)
class TensorRecording:
    """Rounds of tensor requests, with the outputs that the last round should give."""

    kind: ClassVar[str] = "tensors"

    rounds: Sequence[Sequence[Arrays]]
    expected: Sequence[Expectation]
    curves: Mapping[str, ToleranceCurve]
    exact: bool
    # The rounds whose sequences are left unfinished.
    unfinished: Sequence[int] = ()
    # The outputs that the server gives with no batch axis.
    unbatched: Sequence[str] = ()
    # The tensors between an ensemble's steps that are expected too.
    inner_tensors: Sequence[str] = ()
    # How far each output may move with its batch, where it is not `exact`.
    drift: Mapping[str, float] = field(default_factory=dict)
    # The fields of answers in JSON that are left out.
    ignored: frozenset[str] = frozenset()
    # The shape that each output was taken to have, whatever the config declared.
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # For a detector, whose expected outputs are its boxes.
    boxes: ResponseReader | None = None

    @classmethod
    def of_declarations(cls, request: Arrays, ignored: frozenset[str]) -> "TensorRecording":
        """Record a request whose response breaks the config. It expects no value."""
        return cls([[request]], [Expectation({}, np.ones(1, bool))], {}, True, ignored=ignored)

    @classmethod
    def of(
        cls,
        failure: Failure,
        rounds: Sequence[Round],
        binding: Binding,
        inner_tensors: Sequence[str],
    ) -> "TensorRecording":
        """Record rounds that show the failure, at the tolerances that it was judged by."""
        comparison = cast(TensorComparison, failure.comparison)
        names = {n: info.name for n, info in binding.outputs.items() if n not in binding.derived}
        names |= {alternatives_of(ours): alternatives_of(theirs) for ours, theirs in names.items()}
        return cls(
            [[binding.outgoing(inputs) for inputs in round.requests] for round in rounds],
            [
                comparison.standard.defined_part(inputs).renamed(names)
                for inputs in rounds[-1].requests
            ],
            {names.get(name, name): curve for name, curve in comparison.tolerances.curves.items()},
            comparison.caveat is None,
            [number for number, round in enumerate(rounds) if round.mode == "unfinished"],
            [info.name for name, info in binding.outputs.items() if name in binding.unbatched],
            inner_tensors,
            {names.get(name, name): size for name, size in comparison.standard.drift.items()},
            binding.ignored,
            {info.name: info.shape for info in binding.signature.outputs},
            binding.derive if isinstance(binding.derive, ResponseReader) else None,
        )

    def store(self, put: Put) -> Json:
        def put_all(arrays: Arrays) -> dict[str, str]:
            return {name: put(array) for name, array in arrays.items()}

        return _TensorIndex(
            allowed={name: curve.steps[-1][1] for name, curve in self.curves.items()},
            allowed_below={name: list(curve.steps[:-1]) for name, curve in self.curves.items()},
            tight=self.exact,
            server_pads=self.expected[0].server_pads,
            rounds=[[put_all(inputs) for inputs in requests] for requests in self.rounds],
            expected=[put_all(each.outputs) for each in self.expected],
            significant=[put(each.significant) for each in self.expected],
            unfinished=list(self.unfinished),
            bare=list(self.unbatched),
            tapped=list(self.inner_tensors),
            drift=dict(self.drift),
            ignored=sorted(self.ignored),
            shapes={name: list(shape) for name, shape in self.shapes.items()},
            box_readings=dict(self.boxes.layout.readings) if self.boxes else {},
            boxes_have_rows=bool(self.boxes and self.boxes.has_rows),
        ).model_dump(by_alias=True)

    @classmethod
    def restore(cls, index: Json, entries: Mapping[str, Array]) -> "TensorRecording":
        def get_all(keys: dict[str, str]) -> Arrays:
            return {name: entries[key] for name, key in keys.items()}

        stored = _TensorIndex.model_validate(index)
        if not stored.rounds or not 0 < len(stored.rounds[-1]) == len(stored.expected):
            raise ValueError("it holds nothing to compare")
        expected = [
            Expectation(get_all(keys), entries[mask], stored.server_pads)
            for keys, mask in zip(stored.expected, stored.significant, strict=True)
        ]
        rounds = [[get_all(keys) for keys in requests] for requests in stored.rounds]
        curves = {
            name: ToleranceCurve((*stored.allowed_below.get(name, ()), (0, allowed)))
            for name, allowed in stored.allowed.items()
        }
        layout = BoxLayout.parse(stored.box_readings) if stored.box_readings else None
        return cls(
            rounds,
            expected,
            curves,
            stored.exact,
            stored.unfinished,
            stored.unbatched,
            stored.inner_tensors,
            stored.drift,
            frozenset(stored.ignored),
            stored.shapes,
            ResponseReader(layout, stored.boxes_have_rows) if layout else None,
        )

    def connect(self, deployment: Deployment, with_codec: WithCodec | None) -> TensorConnection:
        connection = deployment.connect_tensors(purpose=purpose_of(self.rounds[-1][0]))
        return with_codec(connection) if with_codec else connection

    def replay(self, connection: TensorConnection) -> Difference:
        if self.inner_tensors:
            connection = WithInnerTensors(connection, self.inner_tensors)
        for number, requests in enumerate(self.rounds):
            left_open = number in self.unfinished
            round = Round(requests, "unfinished") if left_open else Round.together(requests)
            given = connection.send(round)
        if not self.expected[0].outputs:
            return self._declarations(given[0], connection.signature)
        outcomes = [self._as_expected(each, connection.signature) for each in given]
        tolerances = Tolerances(PRECISIONS["fp32"], self.curves)
        differences = (
            output_errors(own, outcome, self.expected, self.exact, self.drift).worst(tolerances)
            for own, outcome in zip(self.expected, outcomes, strict=True)
        )
        return max(differences, key=lambda each: each.ratio)

    def _declarations(self, outcome: TensorOutcome, signature: Signature) -> Difference:
        if isinstance(outcome, RequestFailed):
            return Difference.fault(RESPONSE, describe_failure(outcome))
        given = (i for i in signature.outputs if i.name in outcome and i.name not in self.ignored)
        problem = next(filter(None, (misdeclared(outcome[i.name], i) for i in given)), None)
        return Difference.fault(RESPONSE, problem) if problem else Difference(RESPONSE)

    def _as_expected(self, outcome: TensorOutcome, signature: Signature) -> TensorOutcome:
        if not isinstance(outcome, dict):
            return outcome
        outputs = (
            replace(i, shape=tuple(self.shapes.get(i.name, i.shape))) for i in signature.outputs
        )
        conformed = as_declared(outcome, replace(signature, outputs=tuple(outputs)))
        kept = without_fields(conformed, self.ignored)
        plain = {name: a[None] if name in self.unbatched else a for name, a in kept.items()}
        return plain | (self.boxes(kept) if self.boxes else {})
