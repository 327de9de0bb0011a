"""Fail a config whose states a native backend would pair in another way than it is written."""

from collections.abc import Iterator

from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.triton.config_fields import crossed_states, state_pairs
from tritonproof.triton.model import TritonModel
from tritonproof.validation.checks import Check, CheckContext


class StatesCheck(Check):
    """Holds the config's pairs of states to those that Triton makes by sorting their names."""

    name = "states"

    def __init__(self, model: TritonModel) -> None:
        self._configs = [each for each in model.member_configs() if state_pairs(each)]

    def run(self, context: CheckContext) -> Iterator[CheckResult]:
        for config in self._configs:
            for problem, fix, _ in crossed_states(config):
                diagnosis = Diagnosis("config", f"{fix}.")
                yield CheckResult(self.name, "fail", problem, 1, diagnosis=diagnosis)
                return
        count = sum(len(state_pairs(config)) for config in self._configs)
        yield CheckResult(self.name, "pass", "every backend pairs them as the config does", count)

    @property
    def applies(self) -> bool:
        """Whether Triton keeps any state for the model."""
        return bool(self._configs)
