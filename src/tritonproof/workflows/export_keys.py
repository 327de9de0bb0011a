"""Find the keys of a spec that describe another export than the one which is served.

Only `export` and `check` apply such keys. One spec may serve every command, so `validate` and
`bench` accept them, but never pass over one that does not hold.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2

from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, step_key
from tritonproof.model_repository.manifest import Manifest
from tritonproof.serving.server import attach
from tritonproof.spec import Spec
from tritonproof.triton.model import TritonModel, ensemble_steps

# These fields describe an ensemble itself, and the rest describe its steps.
_OF_THE_ENSEMBLE = ("input", "output", "response_cache", "max_batch_size", "ensemble_scheduling")
# Triton fills these in where a config leaves them out.
_COMPLETED = ("instance_group", "optimization", "dynamic_batching")
_EXPORTED_PRECISIONS = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class UnappliedKey:
    """This is a key of the spec that the served model may not follow."""

    key: str
    problem: str
    # False where that cannot be known, or where the key has another use too.
    contradicted: bool = True

    def __str__(self) -> str:
        return (
            f"'{self.key}' {self.problem}. Only `export` and `check` apply it to a model: "
            "run one of them first, or leave the key out."
        )


def unapplied_keys(name: str, given: Spec, folder: ModelFolder | None) -> list[UnappliedKey]:
    """Hold the export keys that the user gave, and not those inherited, to what is served."""
    version = given.model_version or (folder and folder.current_version()) or None
    manifest = folder.manifest(version) if folder else None
    return [*_config_keys(name, given, folder, manifest), *_artifact_keys(given, manifest)]


def _artifact_keys(given: Spec, manifest: Manifest | None) -> Iterator[UnappliedKey]:
    stated = given.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    for key in ("layouts", "precisions"):
        if len(set(getattr(given, key))) > 1:
            yield UnappliedKey(key, "lists several models, and this run has only one", False)
    if manifest is None:
        for key in ("format", "interface", "pipeline", "triton_release", "onnx_file"):
            if getattr(given, key) != getattr(Spec(), key):
                yield UnappliedKey(key, "cannot be confirmed, since no manifest is at hand", False)
        return
    keys = ("format", "interface", "pipeline", "triton_release", "precision")
    exported = Spec.model_validate({k: v for k, v in manifest.spec.items() if k in keys})
    recorded = exported.model_dump(mode="json")
    pairs = {key: (stated[key], recorded[key]) for key in keys if key in stated}
    wanted, made = pairs.pop("pipeline", ({}, {}))
    pairs |= {f"pipeline.{k}": (v, made[k]) for k, v in wanted.items() if k != "executable_cache"}
    for key, (ours, theirs) in pairs.items():
        if ours == theirs or (key == "precision" and ours not in _EXPORTED_PRECISIONS):
            continue
        used = "without it" if theirs in (None, []) else f"with {theirs}"
        problem = f"is {ours}, but version {manifest.version} was exported {used}"
        # A precision also sets the tolerances, and two ways to write the rest may mean the same.
        yield UnappliedKey(key, problem, _changes_the_export(key, given, exported))


def _changes_the_export(key: str, given: Spec, exported: Spec) -> bool:
    if key in ("pipeline.stages", "pipeline.stage_count"):
        both_list_layers = all(len(s.pipeline.stages or ()) > 1 for s in (given, exported))
        return both_list_layers or _stage_count(given) != _stage_count(exported)
    return key not in ("precision", "triton_release", "pipeline.layers")


def _stage_count(spec: Spec) -> int:
    stages = spec.pipeline.stages or (spec.pipeline.stage_count or 1,)
    return len(stages) if len(stages) > 1 else stages[0]


def _config_keys(
    name: str, given: Spec, folder: ModelFolder | None, manifest: Manifest | None
) -> Iterator[UnappliedKey]:
    overrides = configs.checked_overrides(given)
    by_step = configs.step_overrides(given)
    if not (overrides or by_step):
        return
    if given.server.protocol == "openai":
        yield UnappliedKey("triton_config", "means nothing to an OpenAI-compatible server", False)
        return
    own, steps = _served_configs(name, given, folder, manifest)
    named = {step_key(step.get("name", "")): _normalised(step) for step in steps}
    for step, changes in by_step.items():
        for key, written in changes.items():
            wanted = _normalised({key: written}).get(key)
            if not _holds(written, wanted, named.get(step, {}).get(key), bool(given.url)):
                yield UnappliedKey(
                    f"triton_config.steps.{step}.{key}", f"is not what '{name}' is served with"
                )
    for key, written in overrides.items():
        wanted = _normalised({key: written}).get(key)
        networks = [step for step in steps if step.get("backend") != "python"] or steps
        networks = [n for n in networks if key not in by_step.get(step_key(n.get("name", "")), {})]
        served = [own] if key in _OF_THE_ENSEMBLE or not steps else networks
        lenient = bool(given.url) and key in _COMPLETED
        # In a pipeline, `devices` places each stage, whatever this field says.
        if key == "instance_group" and given.pipeline.devices:
            continue
        if not all(_holds(written, wanted, _normalised(each).get(key), lenient) for each in served):
            yield UnappliedKey(f"triton_config.{key}", f"is not what '{name}' is served with")


def _served_configs(
    name: str, given: Spec, folder: ModelFolder | None, manifest: Manifest | None
) -> tuple[configs.Config, list[configs.Config]]:
    """Return the model's own config, and those of its steps if it is an ensemble."""
    if given.url:
        with attach(given.url, given.server) as server:
            model = TritonModel(server.client, name, given.model_version)
            return model.config, model.member_configs() if ensemble_steps(model.config) else []
    assert folder
    own = folder.config()
    if manifest and manifest.version != folder.current_version():
        own = configs.parse(manifest.config)
    return own, [configs.read(folder.root / step["model_name"]) for step in ensemble_steps(own)]


def _normalised(config: configs.Config) -> configs.Config:
    """Spell numbers and defaults one way, since YAML, gRPC and HTTP each have their own."""
    message = json_format.ParseDict(
        config, model_config_pb2.ModelConfig(), ignore_unknown_fields=True
    )
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _holds(written: Any, wanted: Any, served: Any, lenient: bool) -> bool:
    """Say whether `served` has each field that the user wrote, with its `wanted` value."""
    if wanted is None:
        return served is None or lenient
    if isinstance(wanted, Mapping):
        return isinstance(served, Mapping) and all(
            _holds(value, wanted.get(key), served.get(key), lenient)
            for key, value in written.items()
        )
    if not (isinstance(wanted, list) and isinstance(wanted[0], Mapping)):
        return bool(wanted == served)
    served = served or []
    if all("name" in entry for entry in wanted):
        by_name = {entry.get("name"): entry for entry in served}
        served = [by_name.get(entry["name"]) for entry in wanted]
    return len(served) == len(wanted) and all(
        _holds(*entries, lenient) for entries in zip(written, wanted, served, strict=True)
    )
