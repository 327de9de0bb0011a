"""Further probes from the user's own examples: edits of them, and other draws of a check's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from tritonproof.core.check_names import CheckName
from tritonproof.core.rounds import Round
from tritonproof.tasks.edits.base import Editor, Measure, SizeEditor
from tritonproof.tensors import Arrays, row_count
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.edit_plan import EditPlan
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.blank import is_blank
from tritonproof.validation.tensors.calibration import Calibration
from tritonproof.validation.tensors.probes import ProbePlan, make_plan

_KEPT_EXAMPLES = 8
_SEARCHED_EXAMPLES = 64
_SPARE_PLANS = 3
_SHORT = 8
_USUAL_ROWS = 32
_MOST_ROWS = 1024


@dataclass(frozen=True)
class ExampleProbes:
    """Each part is worked out when it is first needed, since it may cost runs of the reference."""

    run: Run
    calibration: Calibration

    @cached_property
    def edit_plan(self) -> EditPlan:
        codec = self.calibration.interface.codec
        plain = self._telling or list(islice(self._requests(), _KEPT_EXAMPLES))
        editors = codec.editors(plain, self._ask, self.run.standard.random("edits"))
        return EditPlan(
            [*editors, self._row_counts()], plain, self.run.constants, self.run.standard
        )

    def spare_rounds(self, check: str) -> Iterator[Sequence[Round]]:
        """Yield other draws of a check's probes, made from the examples that say something."""
        for plan in self._spare_plans:
            yield from (each.rounds for each in plan.checks if each.name == check)

    @cached_property
    def _spare_plans(self) -> list[ProbePlan]:
        interface = self.calibration.interface
        standard = self.run.standard
        random = standard.random("spare")
        if not self._telling:
            return []
        spaces = (interface.codec.space_like(self._telling, random) for _ in range(_SPARE_PLANS))
        has_steps = interface.binding.signature.has_steps
        is_frugal = self.calibration.plan.is_frugal
        return [
            make_plan(interface.codec, standard, has_steps, space=each, is_frugal=is_frugal)
            for each in spaces
        ]

    @cached_property
    def _telling(self) -> list[Arrays]:
        """Requests of one example each, in which the reference finds something."""
        ports = self.calibration.reference.output_ports or ()
        requests = self._requests()
        if not any(port.kind == "float" for port in ports):
            requests = filter(self._says_something, requests)
        return list(islice(requests, _KEPT_EXAMPLES))

    def _requests(self) -> Iterator[Arrays]:
        codec = self.calibration.interface.codec
        examples = self.run.examples
        order = self.run.standard.random("edits").choice(
            len(examples), min(len(examples), _SEARCHED_EXAMPLES), replace=False
        )
        for number in order.tolist():
            yield codec.collate(codec.encode([examples[number]])[:1])

    def _ask(self, request: Arrays) -> Arrays | None:
        try:
            return self.calibration.comparator.expect(request).outputs
        except ReferenceFailed:
            return None

    def _says_something(self, request: Arrays) -> bool:
        answer = self._ask(request)
        return answer is not None and not is_blank(answer)

    def _row_counts(self) -> Editor:
        """The `batch-sizes` check sends only a ladder of sizes where the limit is large."""
        codec = self.calibration.interface.codec
        [check] = (c for c in self.calibration.plan.checks if c.name == CheckName.BATCH_SIZES)
        sent = {row_count(each.requests[0]) for each in check.rounds}
        if codec.capacity.fixed_rows or len(sent) == codec.capacity.max_rows:
            return SizeEditor(())
        space = codec.space(self.run.standard.random("edits"))
        most = min(codec.capacity.max_rows, _MOST_ROWS)
        return SizeEditor(
            [Measure("rows", lambda n, _: space.batch(n, _SHORT), 2, _USUAL_ROWS, most)]
        )
