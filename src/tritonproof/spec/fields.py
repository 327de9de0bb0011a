"""The keys of a spec, with their types and defaults. Their docstrings go into the manual."""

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
    """A file, a folder, an `s3://` place, a `datasets` id, or `generated`."""
    config: Text | None = None
    """The data set's config."""
    split: Text | None = None
    """The data set's split, by default `validation`."""
    columns: dict[str, Text] = Field(default_factory=dict)
    """Your name for each of the task's columns, such as `text: review`."""
    encoding: Text | None = None
    """The encoding of a file that is not Unicode."""
    root: Path | None = None
    """The folder that the paths of pictures and sounds start from."""
    shapes: dict[str, Annotated[tuple[PositiveInt, ...], CommaList]] = Field(default_factory=dict)
    """The shape of each tensor that recorded requests give none for."""

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_source(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str | Path) else value


class BenchmarkSpec(Section):
    """The loads that a benchmark measures, and the gates that it must meet."""

    clients: Annotated[tuple[Annotated[int, Field(ge=1, le=512)], ...], CommaList] = ()
    """The numbers of requests in flight, in a closed loop. The default is 1, 4 and 8."""
    request_types: Annotated[
        tuple[Literal["sync", "async"], ...], Field(min_length=1), CommaList
    ] = ("sync", "async")
    """`sync` gives each client a connection of its own, and `async` puts them all on one."""
    batch_sizes: Annotated[tuple[PositiveInt, ...], CommaList] = ()
    """The numbers of rows in a request, by default 1."""
    rates: Annotated[tuple[Annotated[float, Field(ge=0.01, le=1e6)], ...], CommaList] = ()
    """Poisson rates for an open loop, in samples a second. They replace the default clients."""
    length: PositiveInt | None = None
    """Every row is cut or padded to this length, since Triton merges only requests of one shape.
    For a stateful model, it is the number of steps. Raw inputs and other recorded requests take no
    length."""
    window: PositiveFloat = 1.0
    """A window lasts at least this many seconds."""
    max_windows: Annotated[int, Field(ge=3)] = 10
    """A level that has not settled after this many windows is unstable."""
    latency_bound: PositiveFloat | None = None
    """A gate: some rate must keep p99 under this many ms. The highest such rate is searched for."""
    min_throughput: PositiveFloat | None = None
    """A gate: the best level must reach this many samples a second."""
    max_p99: PositiveFloat | None = None
    """A gate: no level may have a p99 above this many ms."""
    baseline: Path | None = None
    """A gate: no level may be slower than it was in this `report.json`, beyond the noise."""


class Spec(Section):
    """The settings of a run: which model to export, where to serve it, and how to validate it."""

    spec_version: Literal[1] = 1
    """The version of this format."""
    name: ModelName | None = None
    """The model's name in the repository, by default made from `model`. It may have up to 128
    letters, digits and `. _ + @ -`."""
    repository: LocationField = Path("model_repository")
    """The model repository: a folder, or `s3://bucket/prefix`."""

    model: Text | None = None
    """A hub id, a folder from `save_pretrained()`, a config alone, a factory, a torch file or an
    ONNX file."""
    revision: Text | None = None
    """A branch, tag or commit on the hub, by default `main`. The manifest records the commit."""
    tokenizer: Text | None = None
    """The hub id or folder of another tokenizer or processor than the model's own."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """New values for fields of the model's config, for both the export and the reference."""
    attention: Literal["eager", "sdpa"] | None = None
    """The attention kernel of both sides. If it is unset, the export is eager and the reference
    uses the library's default."""
    allow_random_weights: bool = False
    """Accept a checkpoint that lacks some weights, such as a task head."""
    weights_seed: NonNegativeInt = 0
    """The seed of any random weights."""
    trust_remote_code: bool = False
    """Run code that comes with the model, or open a pickle."""
    example_inputs: Path | None = None
    """For a torch module, an `.npz` file of inputs. Its rows are the default data."""
    dynamic_axes: dict[str, dict[NonNegativeInt, str]] = Field(default_factory=dict)
    """For a torch module, the axes that may vary, such as `{signal: {2: time}}`."""
    state: dict[str, Text] = Field(default_factory=dict)
    """For a stateful model, the output that each input gets in the next step."""
    task: str | None = None
    """The model's task, which is inferred where its config tells."""
    task_options: dict[str, Any] = Field(default_factory=dict)
    """The task's options. `--option KEY=VALUE` sets one."""

    format: Literal["onnx", "popef"] = "onnx"
    """The artifact's format."""
    interface: Literal["tensors", "raw"] = "tensors"
    """With `raw`, the export takes text or files, and gives finished answers."""
    onnx_file: Path | None = None
    """An ONNX file to publish as it is. `model` then names its reference."""
    pipeline: PipelineSpec = PipelineSpec()
    """How the model is cut into stages."""
    layouts: tuple[Layout, ...] = ()
    """Several ways to cut it, such as `[whole, [3, 3]]`, which are each exported and checked."""
    poplar_python: Path | None = None
    """The Python of the Poplar SDK, by default the first on `PATH` that has poptorch."""
    precision: PrecisionName | None = None
    """By default fp32. Only `validate` takes `bf16`, and for an engine that generates text, `fp8`
    and `int4`."""
    precisions: Annotated[tuple[PrecisionName, ...], CommaList] = ()
    """Several that can be exported, which may also be a list under `precision`. `check`, `export`
    and pytest take each in turn. The first keeps the model's name, and another is named like `NAME-
    fp16`."""
    fp32_layers: Annotated[tuple[Text, ...], CommaList] = ()
    """The modules that an fp16 export keeps in fp32. `check` finds them."""
    export_method: Literal["torch.export", "sdpa", "torchscript"] | None = None
    """The way to export. Unless it is set, each is tried in turn."""
    triton_release: Text | None = None
    """The oldest Triton container that must be able to load the model, by default 24.12."""
    triton_config: dict[str, Any] = Field(default_factory=dict)
    """Fields of `config.pbtxt`, laid over those that tritonproof writes."""
    serve: bool = False
    """Let `export` serve its version in place of one that passed."""
    overwrite_config: bool = False
    """Replace a config that was edited by hand, and keep a copy of it."""
    lock_timeout: NonNegativeFloat = 3600
    """How many seconds to wait for another process that is writing the same model."""

    reference: Text | None = None
    """What the served model must equal, or another spec that names it. By default it is `model`, or
    the manifest's source. Naming another model drops `revision` and `config_overrides`."""
    reference_server: ConnectionSpec = ConnectionSpec()
    """The `headers`, `tls` and `request_timeout` of a reference that is a server."""
    compare_speed: bool = False
    """Measure both sides, where the reference is a server too."""
    device: Device = "cpu"
    """Where the reference runs: `cpu`, `cuda` or `cuda:N`."""
    reference_runtime: Text = "torch"
    """What runs the reference: `torch`, `poptorch`, or the name of an installed plugin."""
    reference_first: bool = False
    """Finish the reference's work and release it before the server starts."""
    cache: bool = True
    """Use and keep the reference's outputs, and the pass of an unchanged `check`."""
    data: DataSpec = DataSpec()
    """The source of examples, alone or with the keys under `data`. By default it is a bundled
    sample."""
    limit: PositiveInt | None = None
    """Use only the first N examples."""
    seed: NonNegativeInt = 0
    """The seed of the probes and of generated data."""
    name_map: dict[str, Text] = Field(default_factory=dict)
    """The deployment's name for each of the task's tensors, such as `input_ids: input_0`."""
    readings: dict[str, Text] = Field(default_factory=dict)
    """What each finished output holds. Unless it is given, that is worked out."""
    input_form: Text | None = None
    """Which form of a raw input is sent, as a golden file records it. It is worked out too."""
    codec: Path | None = None
    """A Python file that says how the deployment is spoken to."""
    ignore: tuple[Text, ...] = ()
    """The inputs, outputs, fields and settings that need not be compared."""
    resampling: Literal["exact", "quality"] = "exact"
    """How pictures and sounds that the deployment resizes are judged."""
    limits: Limits = Limits()
    """The inputs that the model supports."""
    tolerances: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """An absolute tolerance for each named output, in place of the measured one."""
    margin: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The share of quality that a model must keep, where its answers may rightly differ."""
    stop_early: bool = False
    """Stop the data check as soon as the quality is decided."""
    exhaustive: bool = False
    """Send every probe and example, however slow a row is and whatever has failed."""
    explore: Annotated[float, Field(ge=0, le=86_400)] | None = None
    """The seconds to spend on further probes. By default that is a few."""
    teacher: Text | None = None
    """Another model, whose quality the served model must keep."""
    golden: Path | None = None
    """A file of recorded outputs, which the model must give."""
    golden_only: bool = False
    """Load no reference, and check the golden file alone."""
    update_golden: bool = False
    """Record the golden file, if the model passes."""
    run_code: bool = False
    """Run generated code, in a sandbox."""
    accept_inconclusive: bool = False
    """Let `check` publish an inconclusive version, and exit with 0. It keeps a gate green too."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many probes are in flight at once: by default 32, or 4 with `url`. Setting it also lifts
    the cap on the size of requests to a `url`."""
    report_dir: Path | None = None
    """The folder that receives the reports."""
    ray: Annotated[str, Field(min_length=1)] | None = None
    """The Ray cluster that runs the data check: `local`, `auto` or `HOST:PORT`."""
    ray_workers: PositiveInt | None = None
    """How many workers it starts. The default is one for each CPU, or for each GPU."""

    benchmark: BenchmarkSpec = BenchmarkSpec()
    """The loads and gates of `bench`."""
    budget: PositiveFloat = 600
    """The seconds after which `tune` starts no new candidate."""
    publish: bool = False
    """Let `tune` serve the best config."""
    tags: Annotated[tuple[Text, ...], CommaList] = ()
    """Names by which pytest's `--triton-tag` picks the model."""

    url: Url = None
    """A running server. `validate` also takes a list, and checks every one."""
    all_addresses: bool = False
    """Check each address that the URL's host has."""
    model_version: PositiveInt | None = None
    """The version to validate, by default the one that is served."""
    server: ServerSpec = ServerSpec()
    """How to start a server, or to speak to one that is running."""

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
