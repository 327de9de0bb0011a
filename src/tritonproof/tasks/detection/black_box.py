"""Object detection against any reference that gives boxes: a callable, a file or a server."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import PositiveInt

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.binding import Binding
from tritonproof.core.reference import NoReference, OpaqueReference
from tritonproof.core.results import Unaccounted
from tritonproof.core.runner import Runner
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.errors import InputError, RequestFailed, SignatureMismatch
from tritonproof.spec import Spec
from tritonproof.spec.resolution import ignored_names
from tritonproof.tasks.codec import Codec, Random
from tritonproof.tasks.detection.annotations import Annotation, numbering, objects_in
from tritonproof.tasks.detection.base import DetectionTask
from tritonproof.tasks.detection.boxes import Boxes, Size
from tritonproof.tasks.detection.codec import BoxCodec, picture_size, with_boxes
from tritonproof.tasks.detection.guessing import LayoutGuesser, answered_sample
from tritonproof.tasks.detection.layouts import BoxLayout, is_within
from tritonproof.tasks.detection.reference_boxes import ReferenceBoxes, answer_to_row
from tritonproof.tasks.media import made_up_examples, media_in
from tritonproof.tasks.signature.examples import FILE_COLUMNS
from tritonproof.tasks.signature.files import GivenFile
from tritonproof.tasks.signature.options import DataOptions
from tritonproof.tasks.signature.task import SignatureTask
from tritonproof.tensors import DYNAMIC, Arrays, Signature

_MADE_UP_PICTURES = 12
# Labels are far from a weak detector's boxes, and still nearer than a wrong format puts them.
_FIT_TO_LABELS = 0.5


class DetectorOptions(DataOptions):
    """The `task_options` of a detector that is a black box."""

    # The deployment is meant to give only this many of the reference's best boxes.
    max_boxes: PositiveInt | None = None


@dataclass(frozen=True)
class _ReferenceOutputs:
    """What a sample of the reference's answers has shown."""

    layout: BoxLayout
    # Its outputs that hold no boxes.
    others: Sequence[str]
    notes: tuple[str, ...]


class BlackBoxDetection(DetectionTask, SignatureTask):
    """Reads each side's boxes in its own layout, and compares them as sets."""

    name = "object-detection"
    columns = (*FILE_COLUMNS["image"], "id", "objects")
    options_class = DetectorOptions
    options: DetectorOptions

    def __init__(self, checkpoint: OpaqueReference, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.quality_metric = DetectionTask.quality_metric
        self.class_names = {str(n): name for n, name in enumerate(self.options.classes)}
        self._readings = spec.readings
        self._mistake = spec.mistake
        self._sampled: _ReferenceOutputs | None = None

    def read_examples(self, records: Iterable[Record]) -> Sequence[GivenFile]:
        columns = FILE_COLUMNS["image"]
        return spooled(
            media_in(GivenFile, each, number, columns, self._spec, label=Annotation.in_record(each))
            for number, each in enumerate(records, 1)
        )

    def sample_examples(self) -> Sequence[Any]:
        if self.checkpoint.examples:
            return super().sample_examples()
        return [GivenFile(each.id, each.source) for each in made_up_examples(_MADE_UP_PICTURES)]

    def generated_examples(self, count: int, random: Random) -> Sequence[GivenFile]:
        return [GivenFile(each.id, each.source) for each in made_up_examples(count, random)]

    def request_codec(self, offered: Signature, examples: Sequence[Any]) -> tuple[Binding, Codec]:
        binding = self._binding(offered, (), examples, _lists_by_row(offered))
        return binding, SignatureTask.codec(self, binding, examples)

    def expected_layout(self, offered: Signature, examples: Sequence[Any]) -> BoxLayout | None:
        if isinstance(self.checkpoint, NoReference):
            return None
        own = self._reference_outputs(offered, examples).layout
        is_served = (any(is_within(key, i.name) for i in offered.outputs) for key in own.fields)
        return own if all(is_served) else None

    def bind(
        self, offered: Signature, name_map: Mapping[str, str], examples: Sequence[Any]
    ) -> Binding:
        if not offered.box_readings:
            return self.request_codec(offered, examples)[0]
        served = BoxLayout(offered.box_readings)
        spare = [i for i in offered.outputs if not any(is_within(k, i.name) for k in served.fields)]
        if isinstance(self.checkpoint, NoReference):
            binding = self._binding(offered, spare, examples, _lists_by_row(offered))
            return with_boxes(binding, served, has_extra=True)
        own = self._reference_outputs(offered, examples)
        self._require_same_fields(own.layout, served)
        others = self._other_outputs(own, [info.name for info in spare])
        compared = [info for info in spare if info.name in others.values()]
        binding = self._binding(offered, compared, examples, _lists_by_row(offered))
        binding = with_boxes(binding, served, has_extra=bool(own.layout.holder_of("extra")))
        unaccounted = tuple(self._unaccounted(own.layout, served))
        return replace(binding, notes=(*binding.notes, *own.notes), unaccounted=unaccounted)

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        codec = super().codec(binding, examples)
        readings = binding.signature.box_readings
        return BoxCodec(codec, binding, BoxLayout(readings)) if readings else codec

    def reference_runner(self, deployed: AsDeployed, binding: Binding) -> Runner:
        own = self._sampled
        if not (own and binding.signature.box_readings):
            return super().reference_runner(deployed, binding)
        served = BoxLayout(binding.signature.box_readings)
        constants = self.checkpoint.constants()
        numbers = {each.value for each in constants if isinstance(each.value, float)}
        return ReferenceBoxes(
            deployed,
            binding,
            own.layout,
            served,
            self._translation(own.layout, served),
            self._other_outputs(
                own, [name for name in binding.outputs if name not in binding.derived]
            ),
            tuple(sorted(each for each in numbers if 0.001 <= each < 1)),
            self.options.max_boxes,
        )

    def _reference_outputs(self, offered: Signature, examples: Sequence[Any]) -> _ReferenceOutputs:
        self._sampled = self._sampled or self._sample(offered, examples)
        return self._sampled

    def _sample(self, offered: Signature, examples: Sequence[Any]) -> _ReferenceOutputs:
        self._require_same_kind(offered)
        binding, codec = self.request_codec(offered, examples)
        deployed = AsDeployed(self.checkpoint, offered, self._spec.name_map)
        deployed.require_inputs()

        def ask(example: Any) -> tuple[Arrays, Size]:
            request = codec.collate(codec.encode([example])[:1])
            try:
                return answer_to_row(deployed, binding, request, 0), picture_size(request)
            except RequestFailed as error:
                raise example.refusal(error) from error

        sample, guesser = answered_sample(examples, ask)
        layout = self.pinned_layout(of_reference=True) or self._guessed(guesser, sample)
        found = guesser.read(layout)
        if found is None:
            raise InputError(
                f"Cannot read the reference's {layout.phrase}. Say what each of its outputs holds, "
                "as in --reading reference.OUTPUT=xyxy+score+class."
            )
        notes = [f"Read the reference's {layout.phrase}."]
        if not self.class_names and not layout.holder_of("name"):
            self.class_names, rule = numbering(sample, found)
            notes += [f"Took a class's number for {rule} (--option classes)."] if rule else []
        ignored = ignored_names(self._spec)
        others = [
            name
            for name in guesser.unread(layout)
            if name in guesser.answers[0] and name not in ignored
        ]
        return _ReferenceOutputs(layout, others, tuple(notes))

    def _guessed(self, guesser: LayoutGuesser, sample: Sequence[Any]) -> BoxLayout:
        layouts = guesser.layouts()
        if not layouts:
            shapes = ", ".join(f"'{n}' {list(a.shape)}" for n, a in guesser.answers[0].items())
            raise InputError(
                f"Cannot find boxes in what the reference gives for {len(sample)} examples: "
                f"{shapes}. Give --data in which it finds objects. If those are a network's "
                "outputs from before suppression, leave out --task."
            )
        labelled = [objects_in(each) if each.labelled else Boxes.of((), ()) for each in sample]
        return guesser.fitting(layouts, labelled, _FIT_TO_LABELS)

    def _require_same_fields(self, own: BoxLayout, served: BoxLayout) -> None:
        for fields in (("score",), ("class", "name"), ("extra",)):
            holder = own.holder_of(*fields)
            if holder and not served.holder_of(*fields) and holder not in ignored_names(self._spec):
                problem = (
                    f"each box's {fields[0]}, which the reference has in '{holder}', is missing"
                )
                raise SignatureMismatch(problem, "config")

    def _other_outputs(self, own: _ReferenceOutputs, served: Sequence[str]) -> dict[str, str]:
        name_map = self._spec.name_map
        names = {theirs: ours for ours, theirs in name_map.items()} | dict(name_map)
        pairs = {name: names.get(name, name) for name in own.others}
        for name in (name for name, other in pairs.items() if other not in served):
            raise SignatureMismatch(f"the reference's output '{name}' is missing", "config")
        return pairs

    def _unaccounted(self, own: BoxLayout, served: BoxLayout) -> Iterator[Unaccounted]:
        for fields in (("score",), ("class", "name"), ("extra",)):
            if served.holder_of(*fields) and not own.holder_of(*fields):
                yield Unaccounted(f"box-{fields[0]}", "the reference gives none for its boxes")
        if served.holder_of("row"):
            yield Unaccounted("box-row", "it is sent one picture at a time, so each box's row is 0")
        is_namesake = own.carrier == served.carrier and not self.pinned_layout()
        if is_namesake and own.box_field != served.box_field:
            why = f"'{own.carrier}' holds {served.box_field}, and the reference's {own.box_field}"
            yield Unaccounted("box-format", why)

    def _translation(self, own: BoxLayout, served: BoxLayout) -> Mapping[str, str]:
        """Return the deployment's class for each of the reference's that it spells otherwise."""
        if not (own.holder_of("class", "name") and served.holder_of("class", "name")):
            return {}
        if bool(own.holder_of("name")) == bool(served.holder_of("name")):
            return {}
        if not self.class_names:
            raise InputError(
                "One side names its classes and the other numbers them. List the names in order "
                "with --option classes=A,B."
            )
        if served.holder_of("name"):
            return self.class_names
        return {name: number for number, name in self.class_names.items()}


def _lists_by_row(offered: Signature) -> bool:
    """Say whether a model that Triton does not batch has a list of boxes for each picture."""
    is_free = all(info.shape[:1] == (DYNAMIC,) for info in offered.outputs)
    return is_free and any(len(info.shape) > 2 for info in offered.outputs)
