"""One module or package for each task, and one line here to register it."""

from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof import progress, registry
from tritonproof.core.names import plain_name
from tritonproof.data.arrays import array_names
from tritonproof.data.recordings.reading import read_recording
from tritonproof.data.shards import read_source
from tritonproof.disk_lists import first_of
from tritonproof.errors import did_you_mean
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.module_source import ModuleSource, is_program
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, Task
from tritonproof.tasks.model_task import ModelTask

# The first that suits a model is its task.
TASKS = {
    "question-answering": "text.question_answering.task:QuestionAnswering",
    "audio-classification": "audio.audio_classification:AudioClassification",
    "text-classification": "text.text_classification:TextClassification",
    "token-classification": "text.token_classification:TokenClassification",
    "image-classification": "vision.image_classification:ImageClassification",
    "object-detection": "vision.object_detection:ObjectDetection",
    "image-segmentation": "vision.segmentation:Segmentation",
    "automatic-speech-recognition": "audio.speech_recognition:SpeechRecognition",
    "translation": "generation.translation:Translation",
    "summarization": "generation.summarization:Summarization",
    "text-generation": "generation.task:TextGeneration",
    "code-generation": "generation.code:CodeGeneration",
    "feature-extraction": "text.feature_extraction:FeatureExtraction",
    "image-feature-extraction": "vision.image_embedding:ImageEmbedding",
    "fill-mask": "text.fill_mask:MaskFilling",
    "module": "module.task:ModuleTask",
    "tensor-comparison": "module.any_model:AnyModel",
}
ENTRY_POINT_GROUP = "tritonproof.tasks"
GENERATED_EXAMPLES = 64


def open_task(spec: Spec, given: Any = None) -> ModelTask:
    """Return the task for the spec's model. Its weights stay on disk until something runs.

    `given` is a caller's own transformers model, or a ModuleSource.
    """
    known = _known_tasks()
    if spec.task:
        task_class(spec, spec.task)
    if given is None and is_program(spec.model):
        given = ModuleSource.load_torch(spec)
    if isinstance(given, ModuleSource) or spec.task == "module":
        if not isinstance(given, ModuleSource) or spec.task not in (None, "module"):
            raise spec.mistake(
                "task",
                "a factory or a plain torch module has the task 'module', and no other model has.",
            )
        return task_class(spec, "module")(given, spec)
    checkpoint = Checkpoint(spec, given)
    # Tasks from other packages go before the one that suits every model.
    for name in [spec.task] if spec.task else sorted(known, key=list(TASKS)[-1].__eq__):
        task = task_class(spec, name)
        if spec.task or task.suits(checkpoint):
            return task.variant_for(checkpoint)(checkpoint, spec)
    found = ", ".join(checkpoint.architectures) or "no architecture"
    raise spec.mistake(
        "model",
        f"Cannot infer a supported task for {checkpoint.label}, whose config names {found}. "
        f"Give --task, one of: {', '.join(known)}.",
    )


def load_examples(task: Task, spec: Spec) -> Sequence[Example]:
    """Return the spec's data as the task's examples, or the bundled sample if it names none."""
    source = spec.data.source
    if source is None:
        if spec.data.model_dump(exclude_defaults=True):
            raise spec.mistake("data", "Settings for data need a data set. Add --data.")
        examples = task.sample_examples()
    elif source == "generated":
        random = np.random.default_rng(spec.seed)
        examples = task.generated_examples(spec.limit or GENERATED_EXAMPLES, random)
    else:
        with progress.waiting("Reading the data", about=source, announce=False):
            examples = _recorded(task, spec) or task.read_examples(
                read_source(source, spec.data, task.columns, spec.limit)
            )
    if not examples:
        raise spec.mistake("data", f"{source} holds no examples. Give data with at least one.")
    return first_of(examples, spec.limit)


def _recorded(task: Task, spec: Spec) -> Sequence[Example] | None:
    """Return the data as recorded requests, unless it is examples that the task reads itself."""
    source = str(spec.data.source)
    if source.lower().endswith(".npz"):
        names = {plain_name(name) for name in array_names(Path(source))}
        is_positional = task.name == "module" and "arr_0" in names
        # An array can hold no path, so a file's name there is the deployment's.
        own = set(task.columns) - ({"image", "img", "audio"} if task.name != "module" else set())
        if spec.data.columns or is_positional or names & own:
            return None
    recording = read_recording(spec.data, spec.limit)
    if recording and task.modality != "tensors":
        raise spec.mistake(
            "data",
            "a generating model's task reads prompts, and these are recorded requests. Compare it "
            "with another deployment, with --reference URL and no --task.",
        )
    return recording


def task_class(spec: Spec, name: str) -> type[ModelTask]:
    """Return the task of that name, or raise InputError at the spec's `task`."""
    known = _known_tasks()
    if name not in known:
        raise spec.mistake("task", f"'{name}' is not a supported task. {did_you_mean(name, known)}")
    task = registry.load(known[name])
    task.name = name
    return task


def _known_tasks() -> Mapping[str, EntryPoint]:
    own = {name: f"{__name__}.{place}" for name, place in TASKS.items()}
    return registry.registered(ENTRY_POINT_GROUP, own)
