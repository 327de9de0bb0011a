"""What the classification of pictures and of sounds has in common: classes, labels and metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.classifying import ClassOptions, class_outputs, is_regression
from tritonproof.tasks.labels import Labels, Ranking
from tritonproof.tasks.media import MediaTask
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.recorded import Outputs, closeness
from tritonproof.tasks.text.text_task import LABEL
from tritonproof.tensors import Arrays


class MediaClassification(MediaTask):
    """Scores a classifier of files by top-1 and top-5 accuracy. Folders may name the classes."""

    quality_metric = "accuracy"
    # The class of transformers' pipeline for this task.
    _pipeline: ClassVar[str]

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.columns = (*self.file_columns, *LABEL, "id")
        self.labels = Labels.of(checkpoint.config)
        names = self.labels.names
        self.outputs = (Port("logits", "float", axes=(BATCH, len(names))),)
        options = self._options(ClassOptions)
        self.classes = class_outputs(self._pipeline, names, checkpoint, spec, options)

    def read_examples(self, records: Iterable[Record]) -> Sequence[Media]:
        rows = spooled(records)
        folders = {row.fields["folder"] for row in rows if "folder" in row.fields}
        by_folder = any(name.isdecimal() or self.labels.knows(name) for name in folders)
        if folders and not by_folder:
            self.checkpoint.warnings.append("No folder names a class, so the files have no labels.")
        pairs = zip(super().read_examples(rows), rows, strict=True)
        return spooled(replace(each, label=self._class(row, by_folder)) for each, row in pairs)

    def predict(self, outputs: Arrays) -> Ranking | Outputs:
        if is_regression(self.checkpoint):
            return Outputs.of(outputs)
        return self.labels.ranking(outputs["logits"])

    def score(self, example: Media, prediction: Ranking) -> dict[str, float]:
        return {
            "accuracy": float(example.label in prediction.chosen),
            "top5_accuracy": float(example.label in prediction.best),
        }

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[Any], theirs: Sequence[Any]
    ) -> dict[str, list[float]]:
        if is_regression(self.checkpoint):
            return closeness(ours, theirs)
        pairs = [(a.best, b.best) for a, b in zip(ours, theirs, strict=True)]
        return {
            "top1_agreement": [float(a[0] == b[0]) for a, b in pairs],
            "top5_agreement": [len({*a} & {*b}) / len(a) for a, b in pairs],
        }

    def _class(self, record: Record, by_folder: bool) -> int | None:
        column = record.find(*LABEL, *(["folder"] if by_folder else []))
        value = record.fields.get(column or "")
        if value is None or is_regression(self.checkpoint):
            return None
        return self.labels.number(value, record, column or "")
