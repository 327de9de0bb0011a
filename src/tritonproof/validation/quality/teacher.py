"""Hold a served student's quality to another model's. No tensors are compared with a teacher's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonproof.progress import log
from tritonproof.references import open_reference
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.spec.loading import reference_of
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.base import Task
from tritonproof.tasks.codec import Prediction
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.validator import Validator

_TIMED_EXAMPLES = 8


@dataclass(frozen=True)
class Teacher:
    """This is the model that a student was distilled from, with its own reading of the data."""

    target: ValidationTarget

    @classmethod
    def of(cls, student: ValidationTarget) -> "Teacher | None":
        """Open the teacher that the student's spec names, if it names one."""
        spec = student.spec
        if spec.teacher is None or spec.golden_only:
            return None
        alone: dict[str, object] = {
            "reference": spec.teacher,
            "reference_runtime": "torch",
            "task": student.task.name,
            "tokenizer": None,
            "revision": None,
            "config_overrides": {},
        }
        own = reference_of(spec.model_copy(update=alone))
        task = open_task(own)
        # It reads the data itself, since it may number its classes in another order.
        examples = load_examples(task, own)
        if [each.labelled for each in examples] != [each.labelled for each in student.examples]:
            raise spec.mistake(
                "teacher", "the teacher has other classes. Choose one for the same job."
            )
        return cls(replace(student, spec=own, task=task, examples=examples))

    def measure(self, student: Validator) -> "TeacherCheck":
        """Run the teacher on the data while no server holds the accelerator."""
        log.info("Running the teacher")
        target = self.target
        with open_reference(target.task, target.spec) as reference:
            teacher = type(student)(target, reference)
            predictions = teacher.predict_in_process(target.examples)
            speed = _seconds(teacher) / _seconds(student)
        size = _parameters(student.target.task) / _parameters(target.task)
        return TeacherCheck(target, predictions, speed, size)


@dataclass
class TeacherCheck(Check):
    """This check judges the served student's quality as a share of its teacher's."""

    teacher: ValidationTarget
    predictions: Sequence[Prediction]
    # The student's speed in torch and its parameters, as multiples of the teacher's.
    speed: float
    size: float
    name: str = "teacher"

    def run(self, context: CheckContext) -> CheckResult:
        task = context.target.task
        scores = Scores(task, context.examples, self.predictions, context.data.served, self.teacher)
        result = scores.quality_check(context.spec.margin, self.name, "teacher")
        figures = {
            "model": self.teacher.task.checkpoint.label,
            "speed": self.speed,
            "size": self.size,
        }
        note = (
            f"The student has {self.size:.2f}x the teacher's parameters, and {self.speed:.2f}x its "
            "speed in torch."
        )
        reason = "The student is further from its teacher than the margin allows."
        return replace(
            result,
            figures={**result.figures, **figures},
            sections={"metrics": {"teacher": scores.metrics["reference"]}},
            notes=(note,),
            diagnosis=Diagnosis("reference", reason),
        )


def _seconds(validator: Validator) -> float:
    examples = validator.target.examples
    validator.predict_in_process(examples[:1])
    started = time.perf_counter()
    validator.predict_in_process(examples[:_TIMED_EXAMPLES])
    return time.perf_counter() - started


def _parameters(task: Task) -> int:
    return sum(parameter.numel() for parameter in task.skeleton().parameters())
