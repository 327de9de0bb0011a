"""Fail a config whose states a native backend would pair in another way than it is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritonproof.reports.results import CheckResult, Diagnosis, Json
from tritonproof.triton.config_fields import crossed_states, state_pairs
from tritonproof.triton.model import TritonModel
from tritonproof.validation.checks import Check, CheckContext


@dataclass
class StatesCheck(Check):
    """Holds the config's pairs of states to those that Triton makes by sorting their names."""

    configs: Sequence[Json]
    name: str = "states"

    @classmethod
    def of(cls, model: TritonModel) -> list["StatesCheck"]:
        """Return the check, unless Triton keeps no state for the model."""
        configs = [each for each in model.member_configs() if state_pairs(each)]
        return [cls(configs)] if configs else []

    def run(self, context: CheckContext) -> CheckResult:
        count = sum(len(state_pairs(config)) for config in self.configs)
        for problem, fix, _ in (each for own in self.configs for each in crossed_states(own)):
            diagnosis = Diagnosis("config", f"{fix}.")
            return CheckResult(self.name, "fail", problem, count, diagnosis=diagnosis)
        return CheckResult(self.name, "pass", "every backend pairs them as the config does", count)
