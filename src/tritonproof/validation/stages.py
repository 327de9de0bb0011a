"""Hold each stage of our own ensembles to the reference, at the boundaries between them.

A stage is given the reference's hidden state, so an error in one does not spread to the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tritonproof.reports.report import Json, check_result
from tritonproof.tensors import AFTER, BEFORE, Arrays, numpy_type
from tritonproof.triton.model import TritonModel, ensemble_steps
from tritonproof.validation.comparison import Expectation, compare
from tritonproof.validation.exchange import attempt
from tritonproof.validation.judge import Judge, Ruling, compared
from tritonproof.validation.reference import Reference


def boundaries_of(config: Mapping[str, Any]) -> list[str]:
    """Empty unless it is a pipeline that we cut."""
    steps = ensemble_steps(config)[:-1]
    names = [name for step in steps for name in step.get("output_map", {})]
    ours = len(names) == len(steps) and all(name.startswith((AFTER, BEFORE)) for name in names)
    return names if ours else []


@dataclass(frozen=True)
class StageRuling:
    number: int
    model: str
    ruling: Ruling


@dataclass(frozen=True)
class Stages:
    config: Mapping[str, Any]
    reference: Reference
    judge: Judge

    def expect(self, inputs: Arrays) -> dict[str, Arrays]:
        """Every boundary, by precision."""
        rule, names = self.judge.tolerances.rule, boundaries_of(self.config)
        values = {p: self.reference.tapped(p, names).run(inputs) for p in (rule.rough, rule.fine)}
        self.reference.release(keep="fp32")
        return values

    def rule(self, ensemble: TritonModel, inputs: Arrays) -> list[StageRuling]:
        rule, values = self.judge.tolerances.rule, self.expect(inputs)
        hidden = values.get("fp32") or values[rule.fine]
        final, rulings = self.judge.expect(inputs), []
        for number, step in enumerate(ensemble_steps(self.config), 1):
            stage = TritonModel(ensemble.client, step["model_name"])
            feed = {
                info.name: (inputs | hidden)[info.name].astype(numpy_type(info.datatype))
                for info in stage.signature.inputs
            }
            expected, allowed = final, self.judge.tolerances.allowed
            for name in hidden.keys() & step["output_map"].keys():
                real = inputs.get("attention_mask", final.significant).astype(bool)
                expected = Expectation({name: hidden[name]}, real)
                fine = Expectation({name: values[rule.fine][name]}, real)
                rounding = np.nan_to_num(compare(fine, values[rule.rough]).errors[name], posinf=0)
                allowed = {name: rule.allowed(rounding, float(np.abs(hidden[name][real]).max()))}
            outcome = attempt(partial(stage.run, feed))
            rulings.append(
                StageRuling(number, stage.name, Ruling(compared(expected, outcome, True), allowed))
            )
        return rulings


def stage_check(rulings: Sequence[StageRuling]) -> Json:
    table = [{"stage": r.number, "model": r.model, "ratio": r.ruling.ratio} for r in rulings]
    if wrong := first_wrong(rulings):
        detail = f"in stage {wrong.number} of {len(rulings)}, {wrong.ruling.describe()}"
        return check_result("stages", "fail", detail, stages=table)
    detail = f"each of {len(rulings)} stages matches the reference at its boundary"
    return check_result("stages", "pass", detail, stages=table)


def first_wrong(rulings: Sequence[StageRuling]) -> StageRuling | None:
    return next((each for each in rulings if not each.ruling.passed), None)
