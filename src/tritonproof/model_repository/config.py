"""Read, write and derive config.pbtxt, through Triton's own protobuf schema."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from tritonproof.errors import InputError, did_you_mean, first_line
from tritonproof.model_repository.stamps import unstamped
from tritonproof.spec import Spec
from tritonproof.spec.loading import merged
from tritonproof.tensors import Signature, TensorInfo

CONFIG_NAME = "config.pbtxt"
DEFAULT_MAX_BATCH_SIZE = 16
# Under this key, `triton_config` holds settings for single steps of an ensemble.
STEPS = "steps"

Config = dict[str, Any]

_MANAGED_FIELDS = {
    "name": "Use the spec's own 'name'",
    "version_policy": "It pins the published version; use `repo rollback` to serve another",
}
_SCHEDULERS = ("sequence_batching", "ensemble_scheduling")


class ConfigSyntaxError(InputError):
    """A config.pbtxt does not parse."""

    def __init__(self, line: int | None, problem: str) -> None:
        super().__init__(f"{CONFIG_NAME}:{line or 1}: {problem}")
        self.line = line
        self.problem = problem


def parse(text: str) -> Config:
    """Return a config's text in its JSON form, which is also how a server reports a config."""
    try:
        message = text_format.Parse(text, model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        problem = str(error).partition(" : ")[2] or str(error)
        raise ConfigSyntaxError(error.GetLine(), problem.rstrip(".")) from error
    except RecursionError as error:
        raise ConfigSyntaxError(None, "nested too deeply") from error
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def render(config: Config) -> str:
    """Return the text of config.pbtxt for a config in its JSON form."""
    message = json_format.ParseDict(config, model_config_pb2.ModelConfig())
    return text_format.MessageToString(message, use_short_repeated_primitives=True)


def read_text(folder: Path) -> str | None:
    """Return the text of a model's config without any stamp, or None if it has none."""
    try:
        return unstamped((folder / CONFIG_NAME).read_text(encoding="utf-8", errors="replace"))
    except (FileNotFoundError, NotADirectoryError):
        return None


def read(folder: Path) -> Config:
    """Return a model's config. It is empty if the file is missing or broken; lint says which."""
    try:
        return parse(read_text(folder) or "")
    except ConfigSyntaxError:
        return {}


def pinned_to(config: Config, *versions: int) -> Config:
    """Return the config with a version policy that serves exactly these versions."""
    return config | {"version_policy": {"specific": {"versions": list(versions)}}}


def changed(config: Config, changes: Config) -> Config:
    """Return the config with the changes laid over it. A null removes a field."""
    return parse(render({k: v for k, v in merged(config, changes).items() if v is not None}))


def served_versions(config: Config, present: list[int]) -> list[int]:
    """Return the versions that Triton would load, in rising order. A pinned one may be absent."""
    policy = config.get("version_policy", {})
    if "specific" in policy:
        return sorted(map(int, policy["specific"].get("versions", [])))
    if "all" in policy:
        return present
    count = policy["latest"].get("num_versions", 0) if "latest" in policy else 1
    return present[-count:] if count else []


def derive(name: str, base: Config, signature: Signature, overrides: Config) -> Config:
    """Return the config of a model with that signature.

    `base` names the backend, and `overrides` come from `checked_overrides`.
    """
    max_batch_size = overrides.get("max_batch_size", DEFAULT_MAX_BATCH_SIZE)

    def entries(side: str, tensors: tuple[TensorInfo, ...]) -> list[Config]:
        changes = {entry.get("name"): entry for entry in overrides.get(side, [])}
        derived = [
            {
                "name": info.name,
                "data_type": f"TYPE_{info.datatype.replace('BYTES', 'STRING')}",
                "dims": list(info.shape[bool(max_batch_size) :]) or [1],
            }
            # Triton wants at least one size, so a lone number for each row goes as [1].
            | ({"reshape": {}} if len(info.shape) == bool(max_batch_size) else {})
            | ({"optional": True} if info.optional else {})
            | changes.pop(info.name, {})
            for info in tensors
        ]
        return [*derived, *changes.values()]

    # Unsaid, ONNX Runtime gets two CPU instances, each with its own weights and threads.
    config = {
        "instance_group": [{"count": 1}],
        **base,
        "name": name,
        "max_batch_size": max_batch_size,
    }
    if max_batch_size and not any(scheduler in overrides for scheduler in _SCHEDULERS):
        config["dynamic_batching"] = {}
    config = merged(config, overrides) | {
        "input": entries("input", signature.inputs),
        "output": entries("output", signature.outputs),
    }
    return parse(render({key: value for key, value in config.items() if value is not None}))


def checked_overrides(spec: Spec) -> Config:
    """Check the spec's `triton_config`, and return it in the JSON form, without its `steps`.

    A null in it removes a derived field.
    """
    own = {key: value for key, value in spec.triton_config.items() if key != STEPS}
    return _checked(own, "triton_config", spec)


def step_overrides(spec: Spec) -> dict[str, Config]:
    """Check what `triton_config` holds for single steps, and return it by each step's key."""
    steps = spec.triton_config.get(STEPS) or {}
    place = f"triton_config.{STEPS}"
    if not (isinstance(steps, Mapping) and all(isinstance(v, Mapping) for v in steps.values())):
        raise spec.mistake(
            place, f"'{place}' must give each step's settings, as 'stage1: {{...}}'."
        )
    return {str(key): _checked(own, f"{place}.{key}", spec) for key, own in steps.items()}


def _checked(given: Mapping[str, Any], place: str, spec: Spec) -> Config:
    fields = model_config_pb2.ModelConfig.DESCRIPTOR
    overrides: Config = {}
    for key, value in given.items():
        dotted = f"{place}.{key}"
        if key in _MANAGED_FIELDS:
            raise spec.mistake(dotted, f"'{dotted}' cannot be set. {_MANAGED_FIELDS[key]}.")
        _require_known({key: value}, fields, place, spec)
        if key == "parameters" and isinstance(value, Mapping):
            value = {
                name: item if isinstance(item, Mapping) else {"string_value": str(item)}
                for name, item in value.items()
            }
        try:
            message = json_format.ParseDict({key: value}, model_config_pb2.ModelConfig())
        except (json_format.ParseError, TypeError) as error:
            raise spec.mistake(dotted, f"'{dotted}' is not valid: {first_line(error)}.") from error
        overrides[key] = message.max_batch_size if key == "max_batch_size" else value
    return overrides


def _require_known(value: object, descriptor: Any, dotted: str, spec: Spec) -> None:
    if descriptor is None or descriptor.GetOptions().map_entry:
        return
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, Mapping):
            continue
        for key, inner in item.items():
            if key not in descriptor.fields_by_name:
                hint = did_you_mean(str(key), descriptor.fields_by_name)
                raise spec.mistake(f"{dotted}.{key}", f"unknown key '{dotted}.{key}'. {hint}")
            inner_type = descriptor.fields_by_name[key].message_type
            _require_known(inner, inner_type, f"{dotted}.{key}", spec)
