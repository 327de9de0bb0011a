"""The keys that say how a model is cut into stages, for ONNX ensembles and for IPUs alike."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from tritonproof.errors import InputError
from tritonproof.spec.section import CommaList, Device, Section, Text

GRAPHCORE_NAMES = {
    "layers_per_ipu": "stages",
    "micro_batch_size": "micro_batch",
    "replication_factor": "replication",
    "embedding_serialization_factor": "embedding_serialization",
    "matmul_proportion": "memory_proportions",
    "available_memory_proportion": "memory_proportions",
    "enable_half_partials": "partials",
    "executable_cache_dir": "executable_cache",
    "ipus_per_replica": "stage_count",
}


def _as_layout(value: object) -> object:
    return 1 if value == "whole" else value


# The layers of each stage; or one number, which is a count of stages.
Layout = Annotated[
    tuple[NonNegativeInt, ...], Field(min_length=1), CommaList, BeforeValidator(_as_layout)
]


class PipelineSpec(Section):
    """How a model is cut into stages, and how those stages are compiled for IPUs."""

    stages: Layout | None = None
    """The layers of each stage, of which the first and last may have 0. One number is a count of
    stages, with the layers spread evenly."""
    stage_count: PositiveInt | None = None
    """The count of stages, which must agree with `stages`."""
    layers: Text | None = None
    """The path of the list of layers. It is found for BERT, RoBERTa, DistilBERT, ViT, GPT-2, Llama
    and their like."""
    devices: Annotated[tuple[Device, ...], CommaList] = ()
    """For ONNX: `cpu` or `cuda:N`, for each stage or for all. By default the server chooses."""

    sequence_length: PositiveInt | None = None
    """The fixed number of tokens, by default 384. This key and those below it are for PopEF."""
    micro_batch: PositiveInt = 1
    """The rows in one step of the pipeline."""
    device_iterations: PositiveInt | None = None
    """The micro-batches in one call. The default and the least is one for each stage."""
    replication: PositiveInt = 1
    """The copies of the pipeline."""
    embedding_serialization: PositiveInt = 1
    """The parts that the embedding table is split into. It must divide the vocabulary."""
    memory_proportions: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], CommaList] = ()
    """The share of memory for temporary values, for each IPU or for all."""
    partials: Literal["fp16", "fp32"] = "fp32"
    """The type of partial sums."""
    ipu_version: Literal[1, 2, 21] = 2
    """The generation of IPU."""
    executable_cache: Text | None = None
    """Where PopTorch keeps what it has compiled, by default in the cache folder."""

    @property
    def is_staged(self) -> bool:
        """Say whether the model is cut into more than one stage."""
        return (self.stages or (self.stage_count or 1,)) != (1,)


TOP_LEVEL_KEYS = {*GRAPHCORE_NAMES, *PipelineSpec.model_fields} - {"layers", "devices"}


def gather_pipeline(values: Mapping[str, Any]) -> dict[str, Any]:
    """Move every pipeline key into the `pipeline` section, under our name for it.

    Users may write those keys at the top of a spec, and under Graphcore's names.
    """
    nested = values.get("pipeline") or {}
    if not isinstance(nested, Mapping):
        return dict(values)
    plan: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for name, value in [
        *nested.items(),
        *(item for item in values.items() if item[0] in TOP_LEVEL_KEYS),
    ]:
        key = GRAPHCORE_NAMES.get(name, name)
        if value is None:
            continue
        if key in written_as:
            raise InputError(f"'{written_as[key]}' and '{name}' set the same thing. Keep one.")
        if name == "enable_half_partials" and isinstance(value, bool):
            value = "fp16" if value else "fp32"
        if name == "layers_per_ipu" and "," not in str(value):
            # For Graphcore that is a number of layers, and here it would be a count of stages.
            raise InputError("Give 'layers_per_ipu' one entry for each IPU, or use 'stages: 1'.")
        plan[key] = value
        written_as[key] = name
    rest = {
        name: value for name, value in values.items() if name not in {*TOP_LEVEL_KEYS, "pipeline"}
    }
    return rest | ({"pipeline": plan} if plan else {})
