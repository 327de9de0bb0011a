"""Find the step of an ensemble that goes wrong, by walking back from the wrong output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tritonproof.core.ensemble import Ensemble, Step, Trace
from tritonproof.tensors import Arrays

# For each tensor that can be judged: None if it is right, and else what its maker does wrongly.
# The words are empty if the values show no more than that they differ.
Verdicts = Mapping[str, str | None]


@dataclass(frozen=True)
class WrongStep:
    """A step that turns right inputs into a wrong output."""

    step: Step
    # What it does wrongly, in the user's terms, if the values show it.
    mistake: str
    # False if some of its inputs could not be compared with anything.
    is_certain: bool

    @property
    def sentence(self) -> str:
        """Say what the step does, and how sure that is."""
        what = self.mistake or "gives a wrong output"
        inputs = "are right" if self.is_certain else "could not all be checked"
        # Any advice comes after the first sentence of the mistake.
        what, stop, advice = what.partition(". ")
        return f"The step '{self.step.name}' {what}. Its own inputs {inputs}{stop}{advice}."


@dataclass(frozen=True)
class StepSearch:
    """Follows wrong tensors upstream. A deviation that leads to a right tensor is harmless."""

    ensemble: Ensemble
    trace: Trace
    # Judges the tensors that one step is given.
    judge: Callable[[Arrays], Verdicts]

    def find(self, wrong_outputs: Sequence[str]) -> WrongStep | None:
        """Return the first wrong step behind these outputs, or behind the step that failed."""
        if self.trace.failed:
            return self._behind(self.trace.failed, "answers with an error")
        makers = [self.ensemble.makers[n] for n in wrong_outputs if n in self.ensemble.makers]
        return self._behind(min(makers, key=self.ensemble.steps.index), "") if makers else None

    def _behind(self, step: Step, mistake: str) -> WrongStep:
        made = [name for name in step.inputs.values() if name in self.ensemble.makers]
        is_certain = all(name in self._verdicts for name in made) or any(
            self.trace.tensors[name].dtype.kind == "f" for name in made if name in self._verdicts
        )
        return self._upstream(step) or WrongStep(step, mistake, is_certain)

    def _upstream(self, step: Step) -> WrongStep | None:
        makers = self.ensemble.makers
        made = [name for name in step.inputs.values() if name in makers]
        wrong = [name for name in made if self._verdicts.get(name) is not None]
        if wrong:
            # A script that also gets the ids shows their error directly, and in better words.
            name = min(wrong, key=lambda each: self.ensemble.steps.index(makers[each]))
            return self._behind(makers[name], self._verdicts[name] or "")
        unknown = (makers[name] for name in made if name not in self._verdicts)
        return next(filter(None, map(self._upstream, unknown)), None)

    @cached_property
    def _verdicts(self) -> Verdicts:
        tensors = self.trace.tensors
        found: dict[str, str | None] = {}
        for step in self.ensemble.steps:
            given = (name for name in step.inputs.values() if name in self.ensemble.makers)
            found = {**self.judge({n: tensors[n] for n in given if n in tensors}), **found}
        return found
