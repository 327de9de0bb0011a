"""Holds a model to itself: again, in a batch, under load and over the other protocol."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import TensorConnection, TensorOutcome
from tritonproof.core.ignoring import without_fields
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round, in_turn
from tritonproof.core.standard import Standard
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import counted
from tritonproof.tensors import PARAMETERS, Arrays, joined, row_count, take_rows
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.consistency.answers import LoneAnswers
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.tensors.declarations import DeclarationLog, as_declared
from tritonproof.validation.tensors.outputs import Expectation
from tritonproof.validation.tensors.recording import TensorRecording
from tritonproof.validation.tolerances import ToleranceCurve

_BURSTS = 4
_MOST_ROWS = 32
# The numbers of the rows in each request of a round.
Plan = Sequence[Sequence[int]]


def refusal_result(error: RequestFailed, is_valid: bool) -> CheckResult:
    """Judge a failed request. One that we only guessed to be valid is no fault of the model's."""
    if is_valid:
        diagnosis = Diagnosis("unknown", "It fails on input that it declares.", kind="error")
        return CheckResult(CheckName.DATA, "fail", describe_failure(error), 1, diagnosis=diagnosis)
    detail = f"on made-up input, {describe_failure(error)}. Give real input with --data"
    return CheckResult(CheckName.DATA, "inconclusive", detail)


@dataclass
class Consistency:
    """Some requests of one row each, in the server's own names."""

    connection: TensorConnection
    requests: Sequence[Arrays]
    # Whether the requests are surely valid: they are the user's, or the signature leaves no doubt.
    are_valid: bool
    standard: Standard

    def __post_init__(self) -> None:
        ignored = self.standard.ignored
        outputs = self.connection.wire_signature.outputs
        self._declarations = DeclarationLog(tuple(i for i in outputs if i.name not in ignored))
        self._lone = LoneAnswers((), False)

    def results(self, other_protocol: TensorConnection | None) -> Iterator[CheckResult]:
        """Run every check. Once one fails, the later ones would only show the same."""
        first = self._alone()
        yield first
        if first.status != "pass":
            return
        each_alone = [[[number]] for number in range(len(self.requests))]
        checks = (
            (CheckName.REPEATS, "the same rows again, backwards", each_alone[::-1], None),
            (CheckName.BATCH_SIZES, "the same rows in batches", self._batches(), None),
            (CheckName.CONCURRENCY, "the same rows in flight together", self._bursts(), None),
            (CheckName.PROTOCOLS, "over both HTTP and gRPC", each_alone, other_protocol),
        )
        for name, about, plans, connection in checks:
            if not plans or (name == CheckName.PROTOCOLS and not connection):
                yield CheckResult(name, "skipped", f"it cannot be sent {about}", untested=(about,))
                continue
            result = self._compare(name, about, plans, connection or self.connection)
            yield result
            if result.status == "fail":
                break
        yield self._declared()

    def _alone(self) -> CheckResult:
        outcomes = [self._send(each, self.connection)[0] for each in in_turn(self.requests)]
        failed = [at for at, each in enumerate(outcomes) if isinstance(each, RequestFailed)]
        if failed and (self.are_valid or len(failed) == len(outcomes)):
            error = outcomes[failed[0]]
            assert isinstance(error, RequestFailed)
            result = refusal_result(error, self.are_valid)
            return self._with_case(result, Round([self.requests[failed[0]]]), None)
        pairs = zip(self.requests, outcomes, strict=True)
        answered = [(request, each) for request, each in pairs if isinstance(each, dict)]
        for name in answered[0][1]:
            arrays = (each[name] for _, each in answered if name in each)
            if all(a.dtype.kind == "f" and a.size and np.isnan(a).all() for a in arrays):
                return refusal_result(RequestFailed(f"'{name}' is all NaN"), self.are_valid)
        self.requests = [request for request, _ in answered]
        is_exact = self.standard.declared_precision == "fp32"
        self._lone = LoneAnswers([outputs for _, outputs in answered], is_exact)
        detail = f"it answers {counted(len(answered), 'request')} of one row"
        return CheckResult(CheckName.DATA, "pass", detail, len(answered))

    def _alike(self) -> list[int]:
        """Return the most rows that can share a request."""
        groups = defaultdict(list)
        for number, request in enumerate(self.requests):
            shapes = tuple((name, array.shape) for name, array in request.items())
            groups[shapes, str(request.get(PARAMETERS))].append(number)
        return max(groups.values(), key=len)

    def _batches(self) -> list[Plan]:
        most = min(self.connection.signature.max_batch_size, _MOST_ROWS)
        rows = cycle(self._alike())
        sizes = sorted(size for size in {2, 3, most} if 1 < size <= most)
        return [[list(islice(rows, size))] for size in sizes * 2]

    def _bursts(self) -> list[Plan]:
        """Unequal numbers of rows show a wrong split of merged requests."""
        in_flight = self.standard.load.in_flight
        most = max(min(self.connection.signature.max_batch_size // 2, 2), 1)
        alike = self._alike()
        rows = cycle(alike if len(alike) > 1 else range(len(self.requests)))
        sizes = [1 + number % most if len(alike) > 1 else 1 for number in range(in_flight)]
        bursts = ([list(islice(rows, size)) for size in sizes] for _ in range(_BURSTS))
        return list(bursts) if in_flight > 1 else []

    def _compare(
        self, name: str, about: str, plans: Sequence[Plan], connection: TensorConnection
    ) -> CheckResult:
        rounds = [Round.together([self._request(numbers) for numbers in plan]) for plan in plans]
        rows: list[tuple[int, Arrays]] = []
        origins = []
        for at, (plan, round) in enumerate(zip(plans, rounds, strict=True)):
            for numbers, outcome in zip(plan, self._send(round, connection), strict=True):
                if problem := _problem(outcome, len(numbers)):
                    return self._failure(name, f"{about}: {problem}", round, plan)
                assert isinstance(outcome, dict)
                parts = (
                    [take_rows(outcome, [row]) for row in range(len(numbers))]
                    if numbers[1:]
                    else [outcome]
                )
                rows += zip(numbers, parts, strict=True)
                origins += [at] * len(numbers)
        if mismatch := self._lone.mismatch(rows):
            at = origins[mismatch.place]
            return self._failure(name, f"{about}: {mismatch.problem}", rounds[at], plans[at])
        return CheckResult(name, "pass", f"{counted(len(rows), 'row')}: {about}", len(rows))

    def _request(self, numbers: Sequence[int]) -> Arrays:
        requests = [self.requests[number] for number in numbers]
        return joined(requests) if requests[1:] else requests[0]

    def _send(self, round: Round, connection: TensorConnection) -> list[TensorOutcome]:
        outcomes = connection.send(round)
        ignored = self.standard.ignored
        for at, (request, outcome) in enumerate(zip(round.requests, outcomes, strict=True)):
            if isinstance(outcome, dict):
                self._declarations.record(request, outcome)
                kept = without_fields(as_declared(outcome, connection.signature), ignored)
                outcomes[at] = {name: a for name, a in kept.items() if name not in ignored}
        return outcomes

    def _failure(self, name: str, problem: str, round: Round, plan: Plan) -> CheckResult:
        diagnosis = Diagnosis("serving", "Each of those rows was answered when it came alone.")
        result = CheckResult(name, "fail", problem, len(plan), diagnosis=diagnosis)
        # A replay speaks one protocol.
        return result if name == CheckName.PROTOCOLS else self._with_case(result, round, plan)

    def _with_case(self, result: CheckResult, round: Round, plan: Plan | None) -> CheckResult:
        if result.diagnosis is None:
            return result
        recording = TensorRecording.of_declarations(round.requests[0], self.standard.ignored)
        if plan:
            try:
                answers = [joined([self._lone.answers[n] for n in numbers]) for numbers in plan]
            except (ValueError, KeyError):
                # Answers of unlike shapes do not say how a batch of them should be padded.
                return result
            expected = [Expectation(each, np.ones(row_count(each), bool)) for each in answers]
            curves = {n: ToleranceCurve.flat(each) for n, each in self._lone.allowed.items()}
            recording = replace(
                recording, rounds=[round.requests], expected=expected, curves=curves
            )
        case = SavedCase(self.connection.name, result.diagnosis.stage, recording)
        return replace(result, diagnosis=replace(result.diagnosis, case=case))

    def _declared(self) -> CheckResult:
        log = self._declarations
        name = CheckName.DECLARATIONS
        detail = "; ".join(problem for problem, _ in log.firsts.values())
        if not detail:
            return CheckResult(name, "pass", "its outputs are as declared", log.responses)
        if name in self.standard.ignored:
            return CheckResult(name, "skipped", f"ignored: {detail}")
        reason = f"Mend the config, or give --ignore {name}."
        diagnosis = Diagnosis("config", reason, kind="declaration")
        return CheckResult(name, "fail", detail, log.responses, diagnosis=diagnosis)


def _problem(outcome: TensorOutcome, rows: int) -> str | None:
    if isinstance(outcome, RequestFailed):
        return f"with {counted(rows, 'row')}, {describe_failure(outcome)}"
    for name, array in outcome.items():
        if rows > 1 and array.shape[:1] != (rows,):
            return f"'{name}' has the shape {list(array.shape)}, for {rows} rows"
    return None
