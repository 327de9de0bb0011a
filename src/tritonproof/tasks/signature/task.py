"""Take a deployment's signature as it is, for a reference that has no task of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.core.reference import NEEDS_STATE, NoReference, OpaqueReference
from tritonproof.core.runner import FunctionRunner
from tritonproof.data.recordings.reading import recording_of
from tritonproof.data.records import Record
from tritonproof.errors import InputError, RequestFailed, SignatureMismatch
from tritonproof.spec import Spec
from tritonproof.spec.resolution import ignored_names
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Random
from tritonproof.tasks.recorded import Outputs, closeness
from tritonproof.tasks.signature.codec import SignatureCodec
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Capacity, Signature, TensorInfo

_SAMPLE_SIZE = 32


class SignatureTask(TensorTask):
    """Sends requests in the deployment's own names, and compares every output that both give."""

    name = "signature"
    quality_metric = "closeness"
    inputs = ()
    outputs = ()

    checkpoint: OpaqueReference

    def __init__(self, checkpoint: OpaqueReference, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec
        if spec.task_options:
            raise spec.mistake("task_options", "only a task has options. Add --task, or drop them.")

    def read_examples(self, records: Iterable[Record]) -> Sequence[Any]:
        raise self._spec.mistake(
            "data",
            f"{self._spec.data.source} holds no recorded requests, and with {self.checkpoint.label}"
            " nothing says how to encode examples. Give perf_analyzer's JSON, KServe request bodies"
            " or an .npz file; or add --task and --tokenizer.",
        )

    def sample_examples(self) -> Sequence[Any]:
        if self.checkpoint.examples:
            return recording_of(self.checkpoint.examples, "the example inputs")
        return [MadeUpRequest(f"made-up-{seed}", seed) for seed in range(1, _SAMPLE_SIZE + 1)]

    def generated_examples(self, count: int, random: Random) -> Sequence[MadeUpRequest]:
        seeds = enumerate(random.integers(2**32, size=count).tolist(), 1)
        return [MadeUpRequest(f"made-up-{number}", seed) for number, seed in seeds]

    def agreement(
        self, examples: Sequence[Any], ours: Sequence[Outputs], theirs: Sequence[Outputs]
    ) -> dict[str, list[float]]:
        return closeness(ours, theirs)

    def bind(
        self, offered: Signature, name_map: Mapping[str, str], examples: Sequence[Any]
    ) -> Binding:
        whole = replace(_as_it_is(offered, offered.outputs), ignored=ignored_names(self._spec))
        self._require_same_kind(offered)
        if isinstance(self.checkpoint, NoReference):
            return whole
        reference = AsDeployed(self.checkpoint, offered, name_map)
        reference.require_inputs()
        codec = self.codec(whole, examples)
        first = whole.outgoing(codec.collate(codec.encode(examples[:1])[:1]))
        try:
            given = reference.run_whole(first)
        except RequestFailed as error:
            raise examples[0].refusal(error) from error
        ignored = ignored_names(self._spec)
        ignored |= {name for pair in name_map.items() if ignored & set(pair) for name in pair}
        wanted = {name: array for name, array in given.items() if name not in ignored}
        return _as_it_is(offered, reference.compared_outputs(wanted))

    def model_ports(self, binding: Binding) -> tuple[Sequence[Port], Sequence[Port]]:
        return binding.input_ports, binding.output_ports

    def reference_names(self, name_map: Mapping[str, str]) -> Mapping[str, str]:
        return name_map

    def whole_codec(self, binding: Binding, examples: Sequence[Any]) -> SignatureCodec:
        return self.codec(binding, examples)

    def codec(self, binding: Binding, examples: Sequence[Any]) -> SignatureCodec:
        deployed = AsDeployed(self.checkpoint, binding.signature, self._spec.name_map)
        reference = FunctionRunner(lambda inputs: deployed.run_whole(binding.outgoing(inputs)))
        limits = self._spec.limits
        return SignatureCodec(
            binding,
            examples,
            self.checkpoint,
            reference,
            limits,
            binding.signature.has_steps,
            deployed.input_names(),
            deployed.unshared_inputs(),
        )

    def _require_same_kind(self, offered: Signature) -> None:
        reference = self.checkpoint
        if isinstance(reference, NoReference) or reference.takes_sequences == offered.has_steps:
            return
        if offered.has_steps and reference.in_process:
            raise InputError(NEEDS_STATE)
        sides = ("the deployment", "the reference")
        has, lacks = sides if offered.has_steps else sides[::-1]
        raise SignatureMismatch(f"{has} keeps state between requests, and {lacks} none", "config")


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
