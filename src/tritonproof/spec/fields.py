"""The keys of a spec, with their types and defaults. docs/spec.md describes them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from tritonproof.errors import InputError
from tritonproof.spec.limits import Limits
from tritonproof.spec.locations import LocationField
from tritonproof.spec.pipeline import Layout, PipelineSpec, gather_pipeline
from tritonproof.spec.section import CommaList, Device, ModelName, Section, Text
from tritonproof.spec.servers import ConnectionSpec, ServerSpec
from tritonproof.spec.yaml_file import Origin

PrecisionName = Literal["fp32", "tf32", "bf16", "fp16", "int8", "fp8", "int4"]


def _urls(value: object) -> object:
    if value is None:
        return None
    urls = list(value) if isinstance(value, list | tuple) else [value]
    if urls == [""]:
        return ""
    if not urls or not all(isinstance(url, str) and len(url.split()) == 1 for url in urls):
        raise ValueError("should be one URL, or a list with one URL in each entry")
    return urls[0] if len(urls) == 1 else tuple(urls)


# One URL is kept as text, and several as a tuple, which only `Spec.urls` gives out.
Url = Annotated[
    str | None,
    PlainValidator(_urls, json_schema_input_type=str | list[str] | None),
    PlainSerializer(lambda value: value),
]


class DataSpec(Section):
    """Where the examples come from, and how to read them. Plain text stands for `source`."""

    source: Text | None = None
    config: Text | None = None
    split: Text | None = None
    columns: dict[str, Text] = Field(default_factory=dict)
    encoding: Text | None = None
    # The folder that the paths of pictures and sounds start from.
    root: Path | None = None
    # For recorded requests that leave a shape unsaid.
    shapes: dict[str, Annotated[tuple[PositiveInt, ...], CommaList]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_source(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str | Path) else value


class BenchmarkSpec(Section):
    """The loads that a benchmark measures, and the gates that it must meet."""

    clients: Annotated[tuple[Annotated[int, Field(ge=1, le=512)], ...], CommaList] = ()
    request_types: Annotated[
        tuple[Literal["sync", "async"], ...], Field(min_length=1), CommaList
    ] = ("sync", "async")
    batch_sizes: Annotated[tuple[PositiveInt, ...], CommaList] = ()
    rates: Annotated[tuple[Annotated[float, Field(ge=0.01, le=1e6)], ...], CommaList] = ()
    length: PositiveInt | None = None
    window: PositiveFloat = 1.0
    max_windows: Annotated[int, Field(ge=3)] = 10
    latency_bound: PositiveFloat | None = None
    min_throughput: PositiveFloat | None = None
    max_p99: PositiveFloat | None = None
    baseline: Path | None = None


class Spec(Section):
    """The settings of a run: which model to export, where to serve it, and how to validate it."""

    spec_version: Literal[1] = 1
    name: ModelName | None = None
    repository: LocationField = Path("model_repository")

    model: Text | None = None
    revision: Text | None = None
    tokenizer: Text | None = None
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    attention: Literal["eager", "sdpa"] | None = None
    allow_random_weights: bool = False
    weights_seed: NonNegativeInt = 0
    trust_remote_code: bool = False
    example_inputs: Path | None = None
    dynamic_axes: dict[str, dict[NonNegativeInt, str]] = Field(default_factory=dict)
    state: dict[str, Text] = Field(default_factory=dict)
    task: str | None = None
    task_options: dict[str, Any] = Field(default_factory=dict)

    format: Literal["onnx", "popef"] = "onnx"
    interface: Literal["tensors", "raw"] = "tensors"
    onnx_file: Path | None = None
    pipeline: PipelineSpec = PipelineSpec()
    layouts: tuple[Layout, ...] = ()
    poplar_python: Path | None = None
    precision: PrecisionName | None = None
    precisions: Annotated[tuple[PrecisionName, ...], CommaList] = ()
    fp32_layers: Annotated[tuple[Text, ...], CommaList] = ()
    export_method: Literal["torch.export", "sdpa", "torchscript"] | None = None
    triton_release: Text | None = None
    triton_config: dict[str, Any] = Field(default_factory=dict)
    serve: bool = False
    overwrite_config: bool = False
    lock_timeout: NonNegativeFloat = 3600

    reference: Text | None = None
    reference_server: ConnectionSpec = ConnectionSpec()
    compare_speed: bool = False
    device: Device = "cpu"
    reference_runtime: Text = "torch"
    reference_first: bool = False
    cache: bool = True
    data: DataSpec = DataSpec()
    limit: PositiveInt | None = None
    seed: NonNegativeInt = 0
    name_map: dict[str, Text] = Field(default_factory=dict)
    readings: dict[str, Text] = Field(default_factory=dict)
    input_form: Text | None = None
    codec: Path | None = None
    ignore: tuple[Text, ...] = ()
    resampling: Literal["exact", "quality"] = "exact"
    limits: Limits = Limits()
    tolerances: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    margin: Annotated[float, Field(gt=0, le=1)] = 0.99
    stop_early: bool = False
    exhaustive: bool = False
    explore: Annotated[float, Field(ge=0, le=86_400)] | None = None
    teacher: Text | None = None
    golden: Path | None = None
    golden_only: bool = False
    update_golden: bool = False
    run_code: bool = False
    accept_inconclusive: bool = False
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    report_dir: Path | None = None
    ray: Annotated[str, Field(min_length=1)] | None = None
    ray_workers: PositiveInt | None = None

    benchmark: BenchmarkSpec = BenchmarkSpec()
    budget: PositiveFloat = 600
    publish: bool = False
    tags: Annotated[tuple[Text, ...], CommaList] = ()

    url: Url = None
    all_addresses: bool = False
    model_version: PositiveInt | None = None
    server: ServerSpec = ServerSpec()

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @model_validator(mode="before")
    @classmethod
    def _gather_pipeline(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        precision = values.get("precision")
        if isinstance(precision, list | tuple) or "," in str(precision):
            values = values | {"precision": None, "precisions": precision}
        return gather_pipeline(values)

    # Hidden from type checkers, which would otherwise accept any attribute of a spec.
    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            """Refuse to give one `url` of several, so that no command can drop the others."""
            value = super().__getattribute__(name)
            if name == "url" and isinstance(value, tuple):
                raise self.mistake(
                    "url",
                    f"{len(value)} URLs were given, and only `validate` takes more than one. "
                    "Give one URL, and run this once for each.",
                )
            return value

    @property
    def urls(self) -> tuple[str, ...]:
        """Return every URL that was given, in order. Reading `url` is refused for several."""
        given = vars(self)["url"] or ()
        return (given,) if isinstance(given, str) else given

    @property
    def origin(self) -> Origin:
        """Return the file and lines that these settings came from."""
        return self._origin

    def mistake(self, key: str, message: str) -> InputError:
        """Return an error about a dotted key, with its file and line if it came from a file."""
        return InputError(self._origin.prefix(tuple(key.split("."))) + message)


# These keys say which torch model is meant. Naming another reference replaces them all.
SOURCE_KEYS = (
    "model",
    "revision",
    "tokenizer",
    "config_overrides",
    "attention",
    "allow_random_weights",
    "weights_seed",
    "example_inputs",
    "dynamic_axes",
    "state",
)
# These keys set the standard that a verdict was reached under.
STANDARD_KEYS = ("task_options", "limits", "tolerances", "margin", "ignore")
# A manifest stores these: facts about the model, and nothing about one run or one server.
STORED_KEYS = (
    "spec_version",
    *SOURCE_KEYS,
    "task",
    *STANDARD_KEYS,
    "format",
    "interface",
    "pipeline",
    "precision",
    "fp32_layers",
    "export_method",
    "triton_release",
    "triton_config",
)
