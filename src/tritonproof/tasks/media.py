"""What the tasks share whose examples are files: pictures and sounds."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tritonproof.core.binding import Binding, Port
from tritonproof.data.paths import located
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.spec import Spec
from tritonproof.tasks.audio.segments import Segment
from tritonproof.tasks.codec import Prediction, Random
from tritonproof.tasks.media_codec import Finish
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.model_task import ExportableTask, PretrainedTask
from tritonproof.tensors import ALTERNATIVES_SUFFIX, Arrays, Signature

_PATH_COLUMNS = ("path", "file", "file_name", "filename")

AnyMedia = TypeVar("AnyMedia", bound=Media)


def file_columns(*names: str) -> tuple[str, ...]:
    """Return the columns that may hold a file: these, and the usual names for a path."""
    return (*names, *_PATH_COLUMNS)


def media_in(
    make: type[AnyMedia],
    record: Record,
    number: int,
    columns: Sequence[str],
    spec: Spec,
    **more: Any,
) -> AnyMedia:
    """Return the example whose file is in one of these columns. The first says what that holds."""
    segment = Segment.in_record(record) if columns[0] == "audio" else None
    source = file_in(record, columns, spec)
    return make(record.identifier(number), source, record.where, segment=segment, **more)


def file_in(record: Record, columns: Sequence[str], spec: Spec) -> str | bytes:
    """Return the bytes that a record holds, or its path, which is relative to the data."""
    source = record.value(*columns)
    source = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
    if isinstance(source, bytes):
        return source
    given = source if isinstance(source, str) else record.text(*columns)
    data = Path(spec.data.source or "")
    folder = data if data.is_dir() else data.parent
    # Common Voice keeps its files in `clips`, and NeMo also looks in the working directory.
    folders = [
        folder,
        folder / "clips",
        *([Path.cwd()] if "audio_filepath" in record.fields else []),
    ]
    return str(
        located(given, [spec.data.root] if spec.data.root else folders, columns[0], record.where)
    )


def made_up_examples(count: int, random: Random | None = None) -> list[Media]:
    """Return examples that are only seeds: fixed ones, or those that `random` draws."""
    seeds = random.integers(2**32, size=count).tolist() if random else range(1, count + 1)
    return [Media(f"generated-{number}", seed) for number, seed in enumerate(seeds, 1)]


class MediaTask(PretrainedTask, ExportableTask):
    """The base of the tasks whose model takes a picture or a sound."""

    # The columns that may hold the file. The first is its usual name.
    file_columns: ClassVar[tuple[str, ...]]
    # An output that a deployment with raw input may give in place of the model's own. Its `reading`
    # is a pattern for the names that such an output goes by.
    finished_output: ClassVar[Port | None] = None
    _sample_size = 12

    def predict(self, outputs: Arrays) -> Prediction:
        """Return the prediction for one example's outputs, which have no batch axis."""
        raise NotImplementedError

    def finish(self, item: Any, outputs: Arrays, tie: float) -> Arrays:
        """Return `finished_output` for one picture or sound, and what else is right at a `tie`."""
        return {}

    def read_examples(self, records: Iterable[Record]) -> Sequence[Media]:
        return spooled(
            media_in(
                Media, record, number, self.file_columns, self._spec, label=self._label(record)
            )
            for number, record in enumerate(records, 1)
        )

    def sample_examples(self) -> Sequence[Media]:
        return made_up_examples(self._sample_size)

    def generated_examples(self, count: int, random: Random) -> Sequence[Media]:
        return made_up_examples(count, random)

    def output_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        is_raw = self.input_ports(offered, name_map) is not self.inputs
        own = super().output_ports(offered, name_map)
        return self.with_finished(self.finished_output if is_raw else None, own, offered, name_map)

    def _label(self, record: Record) -> Any:
        return None

    def _finisher(self, binding: Binding) -> Finish:
        """Return what turns the model's outputs for one row into those that the deployment has."""
        finished = self.finished_output
        if not (finished and finished.name in binding.outputs):
            return lambda item, outputs: outputs
        tie = binding.precision.near_tie

        def finish(item: Any, outputs: Arrays) -> Arrays:
            made = (outputs | self.finish(item, outputs, tie)).items()
            return {n: a for n, a in made if n.removesuffix(ALTERNATIVES_SUFFIX) in binding.outputs}

        return finish
