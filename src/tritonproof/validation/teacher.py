"""Hold a served student's quality to another model's. No tensors are compared with a teacher's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonproof.progress import log
from tritonproof.reports.report import check_result
from tritonproof.spec.loading import reference_of
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.base import Example, Task
from tritonproof.validation import validator_for
from tritonproof.validation.quality import Scores
from tritonproof.validation.reference import open_reference
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.validator import Validator

_TIMED_EXAMPLES = 8


@dataclass(frozen=True)
class Teacher:
    student: ValidationTarget
    own: ValidationTarget

    @classmethod
    def of(cls, student: ValidationTarget) -> "Teacher | None":
        spec = student.spec
        if spec.teacher is None or spec.golden_only:
            return None
        alone: dict[str, object] = {
            "tokenizer": None,
            "revision": None,
            "config_overrides": {},
            "golden": None,
        }
        alone |= {
            "reference": spec.teacher,
            "task": student.task.name,
            "reference_runtime": "torch",
        }
        own = reference_of(spec.model_copy(update=alone))
        task = open_task(own)
        # It reads the data itself, since it may number its classes in another order.
        examples = load_examples(task, own)
        if [each.labelled for each in examples] != [each.labelled for each in student.examples]:
            raise spec.mistake(
                "teacher", "the teacher has other classes. Choose one for the same job."
            )
        return cls(student, replace(student, spec=own, task=task, examples=examples))

    def judge(self, validator: Validator) -> None:
        report, examples = validator.report, self.own.examples
        if not validator.predictions:
            report.checks.append(check_result("teacher", "skipped", "an earlier check failed"))
            return
        log.info("Running the teacher")
        with open_reference(self.own.task, self.own.spec) as reference:
            teacher = validator_for(self.own)(self.own, reference)
            predictions = teacher.predict_in_process(examples)
            speed = _seconds(teacher, examples) / _seconds(validator, self.student.examples)
        size = _parameters(self.student.task) / _parameters(self.own.task)
        scores = Scores(
            self.student.task, self.student.examples, predictions, validator.predictions, self.own
        )
        report.metrics["teacher"] = scores.metrics_of_reference()
        result = scores.quality_check(self.student.spec.margin, "teacher", "teacher")
        result |= {"model": self.own.task.checkpoint.label, "speed": speed, "size": size}
        report.notes.append(
            f"The student has {size:.2f}x the teacher's parameters, and {speed:.2f}x its speed in "
            "torch."
        )
        reason = "The student is further from its teacher than the margin allows."
        validator.add_quality(result, reason, "reference")
        validator.conclude()


def _seconds(validator: Validator, examples: Sequence[Example]) -> float:
    validator.predict_in_process(examples[:1])
    started = time.perf_counter()
    validator.predict_in_process(examples[:_TIMED_EXAMPLES])
    return time.perf_counter() - started


def _parameters(task: Task) -> int:
    return sum(parameter.numel() for parameter in task.skeleton().parameters())
