"""What all classifiers share: a pipeline's scores, and how two sides' predictions agree."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from pydantic import Field

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.pipelines import class_scores
from tritonproof.spec.fields import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.finishing.classes import ClassOutputs


class ClassOptions(Section):
    """The `task_options` of a classifier."""

    # A model with several labels gives those whose probability is above this.
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5


def class_outputs(
    pipeline: str, names: Sequence[str], checkpoint: Checkpoint, spec: Spec, options: ClassOptions
) -> ClassOutputs:
    """Return the outputs of a classifier whose scores are those of the named pipeline."""
    scoring = partial(class_scores, pipeline, checkpoint.config)
    return ClassOutputs(names, spec.readings, spec.mistake, scoring, threshold=options.threshold)


def is_regression(checkpoint: Checkpoint) -> bool:
    """Say whether the head predicts numbers, and has no classes to be right or wrong about."""
    return bool(checkpoint.config.problem_type == "regression")
