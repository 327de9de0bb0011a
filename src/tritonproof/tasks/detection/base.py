"""What the two kinds of detection task share: their metrics, and a deployment's layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tritonproof.core.binding import Binding
from tritonproof.errors import InputError
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.detection.annotations import named, objects_in, size_for
from tritonproof.tasks.detection.boxes import Boxes
from tritonproof.tasks.detection.coco_metrics import CocoEvaluation
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.media_example import Media
from tritonproof.tensors import Array, Signature

# Among the readings, this stands before the name of an output of the reference's.
OF_REFERENCE = "reference."


class DetectionTask(TensorTask):
    """A task whose predictions are `Boxes`, and whose labels are `Annotation`s."""

    quality_metric = "map"
    # The data's name for each of the model's classes that it calls otherwise.
    class_names: Mapping[str, str] = {}
    # What the user says that outputs hold, and what makes an error at a key of the spec.
    _readings: Mapping[str, str]
    _mistake: Callable[[str, str], InputError]

    def gives_box_tensors(self, offered: Signature) -> bool:
        """Say whether this deployment's outputs are boxes whose layout must be found out."""
        return True

    def request_codec(self, offered: Signature, examples: Sequence[Any]) -> tuple[Binding, Codec]:
        """Return the means to send examples to a deployment whose outputs are not yet read."""
        raise NotImplementedError

    def expected_layout(self, offered: Signature, examples: Sequence[Any]) -> BoxLayout | None:
        """Return the layout that the reference sets for a deployment with the same outputs."""
        return None

    def pinned_layout(self, of_reference: bool = False) -> BoxLayout | None:
        """Return the layout that the user has given for one side."""
        readings = {
            name.removeprefix(OF_REFERENCE): reading
            for name, reading in self._readings.items()
            if name.startswith(OF_REFERENCE) == of_reference and reading != "ignored"
        }
        try:
            return BoxLayout.parse(readings) if readings else None
        except ValueError as error:
            raise self._mistake("readings", f"{error}.") from None

    def score(self, example: Media, prediction: Boxes) -> dict[str, float]:
        found = named(prediction, self.class_names).scaled(size_for(example), in_pixels=False)
        return {"f1": objects_in(example).f1(found)}

    def pooled_metrics(
        self, examples: Sequence[Media], predictions: Sequence[Boxes | None]
    ) -> dict[str, float]:
        return self._evaluation(examples, predictions).metrics()

    def weighted_quality(
        self, examples: Sequence[Media], predictions: Sequence[Boxes | None]
    ) -> Callable[[Array], float]:
        return self._evaluation(examples, predictions).weighted

    def gaps_in(self, predictions: Sequence[Boxes]) -> Sequence[str]:
        is_empty = not any(each.confident for each in predictions)
        return ["pictures with an object in them, since the data has none"] if is_empty else []

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[Boxes], theirs: Sequence[Boxes]
    ) -> dict[str, list[float]]:
        return {"box_agreement": [a.f1(b) for a, b in zip(ours, theirs, strict=True)]}

    def _evaluation(
        self, examples: Sequence[Media], found: Sequence[Boxes | None]
    ) -> CocoEvaluation:
        return CocoEvaluation(examples, [each and named(each, self.class_names) for each in found])
