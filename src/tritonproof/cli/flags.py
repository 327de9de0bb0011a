"""The flags that set a key of the spec. Each is defined once, and commands take them in groups."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import Annotated, Any, get_args

import typer

from tritonproof.errors import InputError
from tritonproof.progress import log


@dataclass(frozen=True)
class Flag:
    """A command-line option, and the key of the spec that it sets."""

    name: str
    # Dotted, as in the spec.
    key: str
    help: str
    metavar: str | None = None
    type: Any = str
    # From what was typed to the key's value.
    convert: Callable[[Any], Any] | None = None


def _pairs(
    separator: str, shape: str, commas: bool = True
) -> Callable[[list[str]], dict[str, str]]:
    def convert(items: list[str]) -> dict[str, str]:
        parts = [part for item in items for part in (item.split(",") if commas else [item])]
        if not all(separator in part for part in parts):
            raise InputError(f"Write it as {shape}.")
        pairs = (part.partition(separator) for part in parts)
        return {key.strip(): value.strip() for key, _, value in pairs}

    return convert


def _switch(name: str, key: str, help: str, value: bool = True) -> Flag:
    return Flag(name, key, help, type=bool, convert=lambda _: value)


def _connection(prefix: str, section: str) -> tuple[Flag, ...]:
    """Return the flags for one server's headers and TLS settings."""
    return (
        Flag(
            f"{prefix}header",
            f"{section}.headers",
            "Sent with every request; ${NAME} reads the environment.",
            "'NAME: VALUE'",
            list[str],
            _pairs(":", f"--{prefix}header 'Name: value'", commas=False),
        ),
        Flag(f"{prefix}tls-ca", f"{section}.tls.ca", "The certificates to trust.", "FILE"),
        Flag(f"{prefix}tls-certificate", f"{section}.tls.certificate", "A client's own.", "FILE"),
        Flag(f"{prefix}tls-key", f"{section}.tls.key", "Its private key.", "FILE"),
        Flag(f"{prefix}tls-server-name", f"{section}.tls.server_name", "If not the host.", "NAME"),
    )


REPOSITORY = Flag(
    "repository", "repository", "A folder (./model_repository), or s3://bucket/prefix.", "PLACE"
)
PRECISION = Flag(
    "precision",
    "precision",
    "fp32, tf32, fp16 or int8. For validate, also bf16, fp8 and int4.",
    "NAME",
)
RELEASE = Flag("triton-release", "triton_release", "The oldest container to suit.", "YY.MM")
LOCK_TIMEOUT = Flag("lock-timeout", "lock_timeout", "How long to wait for a writer.", "SECONDS")
OVERWRITE = _switch(
    "overwrite-config", "overwrite_config", "Replace an edited config; keep a copy."
)
PACKAGES = Flag(
    "runtime-package", "server.packages", "A package for Python models.", "NAME", list[str]
)
REFERENCE = Flag(
    "reference",
    "reference",
    "What it must equal: a model, a factory, a file or a URL. Default: its source.",
    "MODEL",
)
SOURCE = Flag("data", "data.source", "A file, folder, `datasets` id or `generated`.", "SOURCE")
NAME = Flag("name", "name", "The name in the repository; derived from the model.", "NAME")
CODEC = Flag(
    "codec", "codec", "For validate and replay: how to encode and decode its tensors.", "FILE.py"
)
RUN_CODE = _switch("run-code", "run_code", "Run generated code, in a sandbox.")
DEVICE = Flag("device", "device", "Where the reference runs: cpu or cuda.", "DEVICE")

Group = tuple[str, Sequence[Flag]]

MODEL: Group = (
    "Model",
    (
        REPOSITORY,
        Flag("task", "task", "A Hugging Face task name; inferred where the model tells.", "NAME"),
        Flag(
            "option",
            "task_options",
            "An option of the task, such as num_beams=4. Repeatable.",
            "KEY=VALUE",
            list[str],
            _pairs("=", "--option num_beams=4", commas=False),
        ),
        Flag("revision", "revision", "A branch, tag or commit on the hub.", "REVISION"),
        Flag("tokenizer", "tokenizer", "Another tokenizer or processor than its own.", "MODEL"),
        PRECISION,
        Flag("example-inputs", "example_inputs", "For a torch module: an .npz file.", "FILE"),
        Flag("poplar-python", "poplar_python", "The Poplar SDK's Python.", "FILE"),
        _switch("trust-remote-code", "trust_remote_code", "Run code that comes with the model."),
    ),
)
ARTIFACT: Group = (
    "Export",
    (
        NAME,
        Flag("format", "format", "The artifact's format: onnx or popef.", "NAME"),
        Flag(
            "interface",
            "interface",
            "What the export takes: tensors, or text and files.",
            "tensors|raw",
        ),
        Flag("stages", "stages", "Layers for each stage, or a count of stages.", "N,N"),
        Flag(
            "fp32-layers", "fp32_layers", "Modules that an fp16 export keeps in fp32.", "NAME,NAME"
        ),
        Flag("export-method", "export_method", "torch.export, sdpa or torchscript.", "NAME"),
        RELEASE,
        OVERWRITE,
        LOCK_TIMEOUT,
    ),
)
DATA: Group = (
    "Data",
    (
        SOURCE,
        Flag("data-config", "data.config", "The data set's config.", "NAME"),
        Flag("data-split", "data.split", "The data set's split (validation).", "NAME"),
        Flag("data-root", "data.root", "Where the data's paths of files start.", "FOLDER"),
        Flag("data-encoding", "data.encoding", "For a file that is not Unicode.", "NAME"),
        Flag(
            "column",
            "data.columns",
            "Such as text=review. Repeatable.",
            "OURS=YOURS",
            list[str],
            _pairs("=", "--column text=review"),
        ),
        Flag(
            "shape",
            "data.shapes",
            "For recorded requests that give none. Repeatable.",
            "NAME:N,N",
            list[str],
            _pairs(":", "--shape IMAGE:3,224,224", commas=False),
        ),
        Flag("limit", "limit", "Use only the first N examples.", "N"),
        Flag("seed", "seed", "For probes and generated data (0).", "N"),
    ),
)
VALIDATION: Group = (
    "Validation",
    (
        REFERENCE,
        Flag(
            "name-map",
            "name_map",
            "Such as input_ids=input_0. Repeatable.",
            "OURS=THEIRS",
            list[str],
            _pairs("=", "--name-map input_ids=input_0"),
        ),
        Flag(
            "reading",
            "readings",
            "What an output holds, such as OUTPUT0=probabilities. Repeatable.",
            "OUTPUT=READING",
            list[str],
            _pairs("=", "--reading OUTPUT0=probabilities"),
        ),
        CODEC,
        Flag(
            "ignore",
            "ignore",
            "An input, output, JSON field or setting that need not be compared. Repeatable.",
            "NAME",
            list[str],
        ),
        Flag(
            "resampling",
            "resampling",
            "How resized pictures and sounds are judged.",
            "exact|quality",
        ),
        Flag("margin", "margin", "The share of quality that must be kept (0.99).", "SHARE"),
        _switch("stop-early", "stop_early", "Stop the data check once its verdict is decided."),
        _switch("exhaustive", "exhaustive", "Send everything, even once the model has failed."),
        Flag("explore", "explore", "Spend that long on further probes.", "SECONDS"),
        Flag("teacher", "teacher", "Another model, whose quality it must keep.", "MODEL"),
        Flag("golden", "golden", "Recorded outputs that it must give.", "FILE"),
        _switch("golden-only", "golden_only", "Load no reference: check the golden file alone."),
        _switch("update-golden", "update_golden", "Record the golden file, if the model passes."),
        RUN_CODE,
        Flag(
            "reference-runtime",
            "reference_runtime",
            "torch, poptorch for PopEF, or the name of an installed plugin.",
            "NAME",
        ),
        Flag("concurrency", "concurrency", "Probes in flight (32; 4 on --url).", "N"),
        DEVICE,
        _switch("reference-first", "reference_first", "Finish the reference before Triton starts."),
        _switch(
            "no-cache", "cache", "Run anew: use no earlier pass or reference output.", value=False
        ),
        Flag("report-dir", "report_dir", "Receives report.json and the other reports.", "DIR"),
    ),
)
PUBLISHING: Group = (
    "Export",
    (
        _switch(
            "accept-inconclusive", "accept_inconclusive", "Publish it even so, and record that."
        ),
    ),
)
SERVING: Group = (
    "Export",
    (_switch("serve", "serve", "Serve it unvalidated, in place of a version that passed."),),
)
CLUSTER: Group = (
    "Cluster",
    (
        Flag("ray", "ray", "Run the data check on Ray: local, auto or HOST:PORT.", "ADDRESS"),
        Flag("ray-workers", "ray_workers", "Default: one for each CPU, or each GPU.", "N"),
    ),
)
BENCHMARK: Group = (
    "Benchmark",
    (
        Flag("clients", "benchmark.clients", "Requests in flight (1,4,8).", "N,N"),
        Flag("request-type", "benchmark.request_types", "sync, async or both (both).", "TYPE,TYPE"),
        Flag("batch-size", "benchmark.batch_sizes", "Rows in each request (1).", "N,N"),
        Flag("rate", "benchmark.rates", "Open-loop Poisson rates, in samples a second.", "R,R"),
        Flag("length", "benchmark.length", "Cut and pad every row to this many tokens.", "N"),
        Flag("window", "benchmark.window", "The least length of a window (1).", "SECONDS"),
        Flag("latency-bound", "benchmark.latency_bound", "Find the top rate with this p99.", "MS"),
        Flag("min-throughput", "benchmark.min_throughput", "Gate: samples a second.", "R"),
        Flag("max-p99", "benchmark.max_p99", "Gate: the greatest p99 at any load.", "MS"),
        Flag("baseline", "benchmark.baseline", "Gate: no slower than this report.json.", "FILE"),
    ),
)
TUNING: Group = (
    "Search",
    (
        Flag("latency-bound", "benchmark.latency_bound", "The p99 that must be kept.", "MS"),
        Flag("precisions", "precisions", "Others that it may export, such as int8.", "NAME,NAME"),
        Flag("budget", "budget", "How long new candidates are tried (600).", "SECONDS"),
        Flag("clients", "benchmark.clients", "The most requests in flight (64).", "N"),
        Flag("batch-size", "benchmark.batch_sizes", "Rows in each request (1).", "N"),
        Flag("window", "benchmark.window", "The least length of a window (0.15).", "SECONDS"),
        _switch("publish", "publish", "Serve the best config."),
        OVERWRITE,
        LOCK_TIMEOUT,
    ),
)
LAUNCH: Group = (
    "Managed server",
    (
        Flag("launcher", "server.launcher", "embedded, binary or docker.", "NAME"),
        PACKAGES,
        Flag(
            "stand-in",
            "stand_in",
            "Serve this file in place of a model that cannot run here. Repeatable.",
            "MODEL=FILE.onnx",
            list[str],
            _pairs("=", "--stand-in encoder=encoder.onnx", commas=False),
        ),
        Flag("triton-binary", "server.binary", "Your own tritonserver.", "FILE"),
        Flag("backend-directory", "server.backend_directory", "That binary's backends.", "DIR"),
        Flag(
            "poplar-sdk",
            "server.poplar_sdk",
            "For the Poplar backend; default: the enabled one.",
            "DIR",
        ),
        Flag("image", "server.image", "A Triton image to run in Docker.", "IMAGE"),
        Flag("gpus", "server.gpus", "For the container: all, or ids such as 0,1.", "IDS"),
        Flag("grpc-port", "server.grpc_port", "Default: a free one.", "PORT"),
        Flag("http-port", "server.http_port", "Default: a free one.", "PORT"),
        Flag(
            "protocol", "server.protocol", "grpc or http, unless the URL says; or openai.", "NAME"
        ),
        Flag("request-timeout", "server.request_timeout", "For one request (120).", "SECONDS"),
    ),
)
REMOTE: Group = (
    "Existing server",
    (
        Flag(
            "url",
            "url",
            "grpc://, grpcs://, http:// or https://. validate takes several.",
            "URL",
            list[str],
        ),
        Flag("model-version", "model_version", "A version other than the current one.", "N"),
        _switch("all-addresses", "all_addresses", "Check each address of the URL's host."),
        *_connection("", "server"),
    ),
)
REFERENCE_SERVER: Group = (
    "A server as the reference",
    (
        *_connection("reference-", "reference_server"),
        _switch("compare-speed", "compare_speed", "Also measure both, in alternating rounds."),
    ),
)

# These say what is checked, or what it is held to. As with any flag the last value counts, and here
# a user might believe that all of them were checked.
_WARNED_IF_REPEATED = frozenset(
    {
        *("spec", "repository", "model-version", "reference", "revision", "tokenizer", "teacher"),
        *("golden", "data", "data-config", "data-split", "example-inputs", "seed", "precision"),
        *("stages", "image", "triton-binary", "launcher", "protocol", "baseline", "length"),
        *("clients", "request-type", "batch-size", "rate"),
    }
)

Command = Callable[..., None]


def with_flags(*groups: Group, common: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Add groups of flags to a command, which receives those that were given as `options`.

    The `common` flags come first in `--help`, beside the command's own.
    """
    grouped = {flag.name: (panel, flag) for panel, members in groups for flag in members}
    first = {name: (None, grouped.pop(name)[1]) for name in common}
    flags = {name.replace("-", "_"): pair for name, pair in {**first, **grouped}.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            options: dict[str, Any] = {}
            for parameter, (_, flag) in flags.items():
                value = arguments.pop(parameter)
                value = _last_value(flag.name, value) if flag.name in _WARNED_IF_REPEATED else value
                if value not in (None, False, []):
                    *sections, key = flag.key.split(".")
                    section = functools.reduce(lambda d, s: d.setdefault(s, {}), sections, options)
                    section[key] = flag.convert(value) if flag.convert else value
            for name in _WARNED_IF_REPEATED & arguments.keys():
                arguments[name] = _last_value(name, arguments[name])
            command(**arguments, options=options)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        own = [_repeatable(p) if p.name in _WARNED_IF_REPEATED else p for p in own]
        added = [_parameter(name, *pair) for name, pair in flags.items()]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
        return wrapper

    return decorate


def _last_value(name: str, values: Sequence[Any] | None) -> Any:
    if values and len(set(values)) > 1:
        log.warning("--%s was given several values, and only the last is used.", name)
    return values[-1] if values else None


def _repeatable(parameter: inspect.Parameter) -> inspect.Parameter:
    """Have a command's own option of the type `X | None` collect every value that it is given."""
    optional, option = get_args(parameter.annotation)
    values = GenericAlias(list, get_args(optional)[0])
    return parameter.replace(annotation=Annotated[values | None, option])


def _parameter(name: str, panel: str | None, flag: Flag) -> inspect.Parameter:
    option = typer.Option(
        f"--{flag.name}", help=flag.help, metavar=flag.metavar, rich_help_panel=panel
    )
    values = list[str] if flag.name in _WARNED_IF_REPEATED else flag.type
    kind = bool if flag.type is bool else values | None
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if flag.type is bool else None,
        annotation=Annotated[kind, option],
    )
