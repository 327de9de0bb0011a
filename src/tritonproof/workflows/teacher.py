"""Hold a served student's quality to another model's. No tensors are compared with a teacher's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.plan import Plan
from tritonproof.progress import waiting
from tritonproof.references.judges import Judge
from tritonproof.spec.loading import reference_of
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.base import Task
from tritonproof.tasks.codec import Prediction
from tritonproof.tasks.model_task import ModelTask
from tritonproof.validation.checks import EARLIER_FAILURE, Check, CheckContext
from tritonproof.validation.modality import Modality
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.run import Run

_TIMED_EXAMPLES = 8


def teacher_of(student: Plan) -> Plan | None:
    """Open the model that the student was distilled from, if its spec names one."""
    spec = student.spec
    if spec.teacher is None or spec.golden_only:
        return None
    alone: dict[str, object] = {
        "reference": spec.teacher,
        "reference_runtime": "torch",
        "task": student.judge.task.name,
        "tokenizer": None,
        "revision": None,
        "config_overrides": {},
    }
    own = reference_of(spec.model_copy(update=alone))
    task = open_task(own)
    # It reads the data itself, since it may number its classes in another order.
    examples = load_examples(task, own)
    if [each.labelled for each in examples] != [each.labelled for each in student.examples]:
        raise spec.mistake("teacher", "the teacher has other classes. Choose one for the same job.")
    return Plan(student.name, own, Judge(task), examples, folder=None)


def measure_teacher(plan: Plan, student: Modality) -> "TeacherCheck":
    """Run the teacher on the data while no server holds the accelerator."""
    with waiting("Running the teacher", about=plan.name), plan.opened() as teacher:
        predictions = teacher.predict_in_process(plan.examples)
        if student.run.model_reference is None:
            # Only a torch student can be timed and counted as its teacher is.
            return TeacherCheck(teacher.run, predictions, None, None)
        speed = _seconds(teacher) / _seconds(student)
    size = _parameters(student.run.task) / _parameters(teacher.run.task)
    return TeacherCheck(teacher.run, predictions, speed, size)


@dataclass
class TeacherCheck(Check):
    """This check judges the served student's quality as a share of its teacher's."""

    teacher: Run
    predictions: Sequence[Prediction]
    # The student's speed in torch and its parameters, as multiples of the teacher's.
    speed: float | None
    size: float | None
    name = CheckName.TEACHER

    def run(self, context: CheckContext) -> CheckResult:
        task = context.run.task
        served = context.compare_data().served
        if CheckName.DATA in context.log.cut_short:
            return CheckResult(self.name, "skipped", EARLIER_FAILURE)
        scores = Scores(task, context.examples, self.predictions, served, self.teacher)
        result = scores.quality_check(context.run.standard.margin, self.name, "teacher")
        figures = {
            "model": self.teacher.task.checkpoint.label,
            "speed": self.speed,
            "size": self.size,
        }
        notes = []
        if self.size and self.speed:
            notes.append(
                f"The student has {self.size:.2f}x the teacher's parameters, and "
                f"{self.speed:.2f}x its speed in torch."
            )
        reason = "The student is further from its teacher than the margin allows."
        return replace(
            result,
            figures={**result.figures, **figures},
            sections={"metrics": {"teacher": scores.metrics["reference"]}},
            notes=tuple(notes),
            diagnosis=Diagnosis("reference", reason),
        )


def _seconds(modality: Modality) -> float:
    examples = modality.run.examples
    modality.predict_in_process(examples[:1])
    started = time.perf_counter()
    modality.predict_in_process(examples[:_TIMED_EXAMPLES])
    return time.perf_counter() - started


def _parameters(task: Task) -> int:
    assert isinstance(task, ModelTask)
    return sum(parameter.numel() for parameter in task.skeleton().parameters())
