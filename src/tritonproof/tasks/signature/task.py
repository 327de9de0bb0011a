"""Take a deployment's signature as it is, for a reference that has no task of its own."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.core.deployment import purpose_of
from tritonproof.core.reference import NEEDS_STATE, NoReference, OpaqueReference
from tritonproof.core.runner import FunctionRunner
from tritonproof.data.recordings.reading import recording_of
from tritonproof.data.records import ANY_COLUMN, Record
from tritonproof.disk_lists import spooled
from tritonproof.errors import InputError, RequestFailed, SignatureMismatch
from tritonproof.spec import Spec
from tritonproof.spec.resolution import ignored_names
from tritonproof.spec.section import parse_section
from tritonproof.tasks.audio.word_errors import transcript_agreement
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec, Random
from tritonproof.tasks.recorded import Outputs, closeness
from tritonproof.tasks.signature.answers import Answer, Scoring
from tritonproof.tasks.signature.codec import SignatureCodec, step_tensors
from tritonproof.tasks.signature.examples import FILE_COLUMNS, read_examples
from tritonproof.tasks.signature.files import FileInputs, GivenFile
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.tasks.signature.options import DataOptions
from tritonproof.tasks.signature.tables import ColumnBinding, Row
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    Arrays,
    Capacity,
    Signature,
    TensorInfo,
    alternatives_of,
)

_SAMPLE_SIZE = 32
_TRIAL_ROWS = 3


class SignatureTask(TensorTask):
    """Sends requests in the deployment's own names, and compares every output that both give."""

    name = "signature"
    columns = (ANY_COLUMN, *FILE_COLUMNS, "text", "label")
    metrics_in_own_units = ("mae", "rmse")
    inputs = ()
    outputs = ()
    options_class = DataOptions

    checkpoint: OpaqueReference

    def __init__(self, checkpoint: OpaqueReference, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec
        self.options = parse_section(
            self.options_class, spec.task_options, spec.origin, ("task_options",)
        )
        if self.options.columns and checkpoint.feature_names:
            raise spec.mistake(
                "task_options.columns",
                f"{checkpoint.label} knows its own columns. Leave these out.",
            )
        inputs = checkpoint.signature.inputs if checkpoint.signature else ()
        self.purpose = purpose_of(info.name for info in inputs)
        self._scoring = Scoring("classes")
        self.quality_metric = self._scoring.quality_metric

    def read_examples(self, records: Iterable[Record]) -> Sequence[Any]:
        box = self.checkpoint
        features = self.options.columns or box.feature_names
        examples, self._scoring = read_examples(
            spooled(records), self._spec, features, self.options.classes or box.class_names
        )
        self.quality_metric = self._scoring.quality_metric
        self.least_quality = self._scoring.chance / 2
        return examples

    def sample_examples(self) -> Sequence[Any]:
        if self.checkpoint.examples:
            return recording_of(self.checkpoint.examples, "the example inputs")
        return [MadeUpRequest(f"made-up-{seed}", seed) for seed in range(1, _SAMPLE_SIZE + 1)]

    def generated_examples(self, count: int, random: Random) -> Sequence[Any]:
        seeds = enumerate(random.integers(2**32, size=count).tolist(), 1)
        return [MadeUpRequest(f"made-up-{number}", seed) for number, seed in seeds]

    def score(self, example: Any, prediction: Any) -> dict[str, float]:
        return self._scoring.score(example.label, prediction)

    def pooled_metrics(
        self, examples: Sequence[Any], predictions: Sequence[Any]
    ) -> dict[str, float]:
        return self._scoring.pooled([each.label for each in examples], predictions)

    def agreement(
        self, examples: Sequence[Any], ours: Sequence[Any], theirs: Sequence[Any]
    ) -> dict[str, list[float]]:
        if self._scoring.kind == "transcripts" and ours[0].choice is not None:
            return transcript_agreement(
                *([each.choice for each in side] for side in (ours, theirs))
            )
        return closeness(ours, theirs)

    def bind(
        self, offered: Signature, name_map: Mapping[str, str], examples: Sequence[Any]
    ) -> Binding:
        self._require_same_kind(offered)
        if isinstance(self.checkpoint, NoReference):
            return self._binding(offered, offered.outputs, examples)
        reference = AsDeployed(self.checkpoint, offered, name_map)
        reference.require_inputs()
        try:
            given = reference.run_whole(self._first_request(offered, examples, rows=1))
        except RequestFailed as error:
            raise examples[0].refusal(error) from error
        ignored = ignored_names(self._spec)
        ignored |= {name for pair in name_map.items() if ignored & set(pair) for name in pair}
        ignored |= set(map(alternatives_of, given))
        wanted = {name: array for name, array in given.items() if name not in ignored}
        outputs = reference.compared_outputs(wanted)
        return self._binding(offered, outputs, examples, self._answers_by_row(reference, examples))

    def model_ports(self, binding: Binding) -> tuple[Sequence[Port], Sequence[Port]]:
        return binding.input_ports, binding.output_ports

    def reference_names(self, name_map: Mapping[str, str]) -> Mapping[str, str]:
        return name_map

    def whole_codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        return self.codec(binding, examples)

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        offered = binding.signature
        if isinstance(examples[0], GivenFile):
            files = FileInputs(offered, examples[0].kind, self.options)
            return files.codec(binding, examples, self._spec, _answer_to_file)
        deployed = AsDeployed(self.checkpoint, offered, self._spec.name_map)
        return SignatureCodec(
            binding,
            examples,
            self.checkpoint,
            FunctionRunner(lambda inputs: deployed.run_whole(binding.outgoing(inputs))),
            self._spec.limits,
            offered.has_steps,
            deployed.input_names(),
            deployed.unshared_inputs(),
            self._columns(offered, examples),
        )

    def _binding(
        self,
        offered: Signature,
        outputs: Sequence[TensorInfo],
        examples: Sequence[Any],
        by_row: bool = False,
    ) -> Binding:
        """Bind the examples to the deployment's inputs, and those outputs to themselves."""
        binding = replace(_as_it_is(offered, outputs), ignored=ignored_names(self._spec))
        if isinstance(examples[0], GivenFile):
            if offered.has_steps:
                raise InputError("The deployment takes sequences. Give recorded ones as --data.")
            return FileInputs(offered, examples[0].kind, self.options).applied_to(binding, by_row)
        columns = self._columns(offered, examples)
        return replace(binding, notes=tuple(columns.notes())) if columns else binding

    def _columns(self, offered: Signature, examples: Sequence[Any]) -> ColumnBinding | None:
        if not isinstance(examples[0], Row):
            return None
        wanted, order = self.options.columns, "in the order that the options give"
        if not wanted and (wanted := tuple(self.checkpoint.feature_names)):
            order = "in the order that the estimator was fitted on"
        inputs = step_tensors(offered.inputs) if offered.has_steps else offered.inputs
        order = order if wanted else "in the data's order"
        return ColumnBinding.of(
            examples[0].table, inputs, wanted, order, self.checkpoint.categories
        )

    def _first_request(self, offered: Signature, examples: Sequence[Any], rows: int) -> Arrays:
        binding = self._binding(offered, offered.outputs, examples, by_row=rows > 1)
        codec = self.codec(binding, examples)
        return binding.outgoing(codec.collate(codec.encode(examples[:1])[:1] * rows))

    def _answers_by_row(self, reference: AsDeployed, examples: Sequence[Any]) -> bool:
        """Say whether a model that Triton does not batch gives a row for each of several files."""
        offered = reference.served
        is_free = all(info.shape[:1] == (DYNAMIC,) for info in (*offered.inputs, *offered.outputs))
        if offered.max_batch_size or not (is_free and isinstance(examples[0], GivenFile)):
            return False
        with suppress(RequestFailed, ValueError):
            request = self._first_request(offered, examples, _TRIAL_ROWS)
            sizes = {
                array.shape[:1] for array in (*request.values(), *reference.run(request).values())
            }
            return sizes == {(_TRIAL_ROWS,)}
        return False

    def _require_same_kind(self, offered: Signature) -> None:
        reference = self.checkpoint
        if isinstance(reference, NoReference) or reference.takes_sequences == offered.has_steps:
            return
        if offered.has_steps and reference.in_process:
            raise InputError(NEEDS_STATE)
        sides = ("the deployment", "the reference")
        has, lacks = sides if offered.has_steps else sides[::-1]
        raise SignatureMismatch(f"{has} keeps state between requests, and {lacks} none", "config")


def _answer_to_file(outputs: Arrays) -> Answer:
    return Answer.read(outputs, Outputs.of(outputs, exact=True))


def _as_it_is(offered: Signature, outputs: Sequence[TensorInfo]) -> Binding:
    """Bind every tensor to itself. With no batching, a whole request is one row."""
    batched = bool(offered.max_batch_size)
    inputs, compared = (
        {info.name: info if batched else replace(info, shape=(1, *info.shape)) for info in side}
        for side in (offered.inputs, outputs)
    )
    spare = tuple(info.name for info in offered.outputs if info not in outputs)
    return Binding(
        inputs,
        compared,
        {},
        Capacity(offered.max_batch_size or 1, fixed_rows=not batched),
        (),
        tuple(map(_port, compared.values())),
        spare,
        frozenset() if batched else frozenset([*inputs, *compared]),
        offered,
        tuple(map(_port, inputs.values())),
    )


def _port(info: TensorInfo) -> Port:
    axes = (f"{info.name}[{n}]" if size == DYNAMIC else size for n, size in enumerate(info.shape))
    own = (BATCH, *list(axes)[1:])
    if info.datatype == "BYTES":
        return Port(info.name, "text", axes=own)
    return Port(info.name, "float" if info.datatype in FLOAT_TYPES else "integer", axes=own)
