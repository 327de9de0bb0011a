"""One module or package for each task, and one line here to register it."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from tritonproof.data.sources import read_records
from tritonproof.errors import did_you_mean
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, Task
from tritonproof.tasks.checkpoint import Checkpoint

TASKS = {"question-answering": "tritonproof.tasks.question_answering.task:QuestionAnswering"}

GENERATED_EXAMPLES = 64


def open_task(spec: Spec, module: Any = None) -> Task:
    """Reads the config and the tokenizer. Weights stay on disk until something runs."""
    if spec.task and spec.task not in TASKS:
        hint = did_you_mean(spec.task, TASKS)
        raise spec.mistake("task", f"'{spec.task}' is not a supported task. {hint}")
    checkpoint = Checkpoint(spec, module)
    return _task_class(spec.task or _inferred_task(checkpoint, spec))(checkpoint, spec)


def load_examples(task: Task, spec: Spec) -> Sequence[Example]:
    source = spec.data.source
    if source is None:
        if spec.data.config or spec.data.split:
            raise spec.mistake("data", "A data config or split needs a data set. Add --data.")
        examples = task.sample_examples()
    elif source == "generated":
        random = np.random.default_rng(spec.seed)
        examples = task.generated_examples(spec.limit or GENERATED_EXAMPLES, random)
    else:
        examples = task.read_examples(read_records(source, spec.data))
    if not examples:
        raise spec.mistake("data", f"{source} holds no examples. Give data with at least one.")
    return examples[: spec.limit]


def _task_class(name: str) -> type[Task]:
    module, _, attribute = TASKS[name].partition(":")
    return getattr(import_module(module), attribute)


def _inferred_task(checkpoint: Checkpoint, spec: Spec) -> str:
    for name in TASKS:
        suffix = _task_class(name).architecture_suffix
        if any(architecture.endswith(suffix) for architecture in checkpoint.architectures):
            return name
    found = ", ".join(checkpoint.architectures) or "no architecture"
    raise spec.mistake(
        "model",
        f"Cannot infer a supported task for {checkpoint.label}, whose config names {found}. "
        f"Give --task, one of: {', '.join(TASKS)}.",
    )
