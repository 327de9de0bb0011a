"""What the classification of pictures and of sounds has in common: classes, labels and metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.labels import Labels, Ranking
from tritonproof.tasks.media import Media, MediaTask
from tritonproof.tasks.text.text_task import LABEL
from tritonproof.tensors import Arrays


class MediaClassification(MediaTask):
    """Scores a classifier of files by top-1 and top-5 accuracy. Folders may name the classes."""

    quality_metric = "accuracy"

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self._require_no_options()
        self.columns = (*self.file_columns, *LABEL, "id")
        self._labels = Labels.of(checkpoint.config)
        names = self._labels.names
        self.outputs = (Port("logits", "float", axes=(BATCH, len(names))),)
        several = checkpoint.config.problem_type == "multi_label_classification"
        self.classes = ClassOutputs(names, spec.readings, spec.mistake, several or len(names) < 2)

    def read_examples(self, records: Iterable[Record]) -> Sequence[Media]:
        rows = list(records)
        folders = {row.fields["folder"] for row in rows if "folder" in row.fields}
        by_folder = any(name.isdecimal() or self._labels.knows(name) for name in folders)
        if folders and not by_folder:
            self.checkpoint.warnings.append("No folder names a class, so the files have no labels.")
        pairs = zip(super().read_examples(rows), rows, strict=True)
        return [replace(each, label=self._class(row, by_folder)) for each, row in pairs]

    def predict(self, outputs: Arrays) -> Ranking:
        return self._labels.ranking(outputs["logits"])

    def score(self, example: Media, prediction: Ranking) -> dict[str, float]:
        return {
            "accuracy": float(example.label in prediction.chosen),
            "top5_accuracy": float(example.label in prediction.best),
        }

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[Ranking], theirs: Sequence[Ranking]
    ) -> dict[str, list[float]]:
        pairs = [(a.best, b.best) for a, b in zip(ours, theirs, strict=True)]
        return {
            "top1_agreement": [float(a[0] == b[0]) for a, b in pairs],
            "top5_agreement": [len({*a} & {*b}) / len(a) for a, b in pairs],
        }

    def _class(self, record: Record, by_folder: bool) -> int | None:
        column = record.find(*LABEL, *(["folder"] if by_folder else []))
        value = record.fields.get(column or "")
        return None if value is None else self._labels.number(value, record, column or "")
