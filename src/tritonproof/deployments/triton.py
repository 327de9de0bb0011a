"""A model on Triton, with all that Triton adds to KServe's protocol."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tritonproof.core.deployment import Purpose, ServingConfig, TensorConnection, TextConnection
from tritonproof.core.ensemble import Ensemble, Step
from tritonproof.core.generation import GenerationDefaults
from tritonproof.core.results import Json
from tritonproof.core.rounds import patiently
from tritonproof.core.standard import GENTLE_LOAD
from tritonproof.deployments.served import ModelConnection, ServerDeployment
from tritonproof.errors import InputError, RequestFailed
from tritonproof.model_repository.layout import stage_owner
from tritonproof.runners.triton_generator import open_generator
from tritonproof.serving.server import InferenceServer, Server
from tritonproof.tensors import Arrays
from tritonproof.triton.client import Client
from tritonproof.triton.config_fields import crossed_states, state_pairs
from tritonproof.triton.identity import is_same_server
from tritonproof.triton.model import TritonModel, ensemble_steps, stage_boundaries, step_model
from tritonproof.triton.rollout import RolloutWatch
from tritonproof.triton.sequences import SequenceModel
from tritonproof.triton.streams import StreamedModel

_BACKEND_OF_PLATFORM = {"onnxruntime_onnx": "onnxruntime", "pytorch_libtorch": "pytorch"}


class TritonDeployment(ServerDeployment):
    """A model on a Triton server."""

    server: InferenceServer

    @classmethod
    def suits(cls, server: Server) -> bool:
        return isinstance(server, InferenceServer)

    def connect_tensors(
        self, most_sequences: int | None = None, purpose: Purpose | None = None
    ) -> "TritonConnection":
        return TritonConnection(self.server, self.name, self.version, most_sequences)

    def connect_text(self, defaults: GenerationDefaults) -> TextConnection:
        model = TritonModel(self.server.client, self.name, self.version)
        generator = open_generator(model, defaults)
        return TextConnection(
            generator, _describe(self.server, model.member_configs()), model.version
        )


class TritonConnection(ModelConnection):
    """Runs a model from arrays to arrays, even if it streams or takes sequences."""

    def __init__(
        self, server: InferenceServer, name: str, version: int | None, most_sequences: int | None
    ) -> None:
        client = server.client
        self._watch = None if server.managed else RolloutWatch(client, name, version)
        if most_sequences is None and not server.managed:
            most_sequences = GENTLE_LOAD.in_flight
        self._server = server
        super().__init__(_open_model(client, name, version, most_sequences))
        self._folder = server.repository and (server.repository / name).resolve()
        members = self.model.member_configs()
        self.description = _describe(server, members)
        self.config = _serving_config(self.model, members, server.launcher_name == "embedded")

    def run(self, inputs: Arrays) -> Arrays:
        return self._answer(partial(self.model.run, inputs))

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        return partial(self._answer, self.model.submit(inputs))

    def _answer(self, wait: Callable[[], Arrays]) -> Arrays:
        try:
            return wait()
        except RequestFailed as error:
            self._server.require_no_limit(error)
            raise

    def abandon(self, inputs: Arrays) -> Arrays:
        model = self.model
        return model.abandon(inputs) if isinstance(model, SequenceModel) else model.run(inputs)

    def ensemble(self) -> Ensemble | None:
        if type(self.model) is not TritonModel or not self.config.is_ensemble:
            return None
        try:
            return Ensemble(list(_steps(self.model, {}, "")), self.config.batches)
        except InputError:
            # A gateway may show the ensemble and hide its steps.
            return None

    def merged_requests(self) -> int | None:
        return self.model.merged_requests()

    def class_names(self, inputs: Arrays, output: str) -> dict[int, str]:
        return patiently(partial(self.model.class_names, inputs, output))

    def is_same_model(self, other: TensorConnection) -> bool:
        if not isinstance(other, TritonConnection):
            return False
        if (self.name, self.version) != (other.name, other.version):
            return False
        if self._folder and self._folder == other._folder:
            return True
        return is_same_server(self.model.client, other.model.client, self.name, self.model.version)

    def require_unchanged(self) -> None:
        if self._watch:
            self._watch.require_unchanged()


def _open_model(
    client: Client, name: str, version: int | None, most_sequences: int | None
) -> TritonModel:
    model = TritonModel(client, name, version)
    configs = [model.config, *model.member_configs()]
    if any(each.get("model_transaction_policy", {}).get("decoupled") for each in configs):
        return StreamedModel(client, name, version)
    if any("sequence_batching" in each for each in configs):
        return SequenceModel(client, name, version, most_sequences)
    return model


def _steps(model: TritonModel, outer: Mapping[str, str], prefix: str) -> Iterator[Step]:
    """`outer` renames this ensemble's own inputs and outputs, and `prefix` its other tensors."""
    for number, entry in enumerate(ensemble_steps(model.config), 1):
        name, version = step_model(entry)
        member = TritonModel(model.client, name, int(version) if version else None)
        inputs, outputs = (
            {own: outer.get(tensor, prefix + tensor) for own, tensor in entry.get(side, {}).items()}
            for side in ("input_map", "output_map")
        )
        if ensemble_steps(member.config):
            yield from _steps(member, inputs | outputs, f"{prefix}{name}.{number}/")
        else:
            yield Step(name, member, member.config.get("backend") == "python", inputs, outputs)


def _serving_config(model: TritonModel, members: list[Json], is_embedded: bool) -> ServingConfig:
    config = model.config
    steps = ensemble_steps(config)
    finished: set[str] = set()
    if all(stage_owner(step["model_name"]) for step in steps):
        finished = {name for step in steps[:-1] for name in step["output_map"].values()}
    crossed = tuple((each[0], each[1]) for member in members for each in crossed_states(member))
    outputs = [output for each in (config, *members) for output in each.get("output", [])]
    return ServingConfig(
        batches=bool(int(config.get("max_batch_size", 0))),
        may_merge=any("dynamic_batching" in m and m.get("max_batch_size", 0) > 1 for m in members),
        instances=max(map(_instance_count, members), default=1),
        streams=isinstance(model, StreamedModel),
        has_label_file=any(output.get("label_filename") for output in outputs),
        is_ensemble=bool(steps),
        stage_boundaries=stage_boundaries(config),
        finished_tensors=frozenset(finished),
        states=sum(len(state_pairs(member)) for member in members),
        # On a native backend, the comparison itself shows how the states are paired.
        crossed_states=crossed if is_embedded else None,
    )


def _instance_count(config: Json) -> int:
    return sum(int(group.get("count", 1)) for group in config.get("instance_group", [{}]))


def _describe(server: InferenceServer, members: list[Json]) -> dict[str, Any]:
    """Return what a report says of the server, and of how it runs the models that do the work."""
    names = (
        m.get("backend") or _BACKEND_OF_PLATFORM.get(m.get("platform", ""), "") for m in members
    )
    groups = [group for member in members for group in member.get("instance_group", [])]
    on_gpu = any(group.get("kind") == "KIND_GPU" for group in groups)
    return {
        "launcher": server.launcher_name,
        "url": server.url,
        "triton": server.metadata().get("version"),
        "backends": [server.backends.get(n, f"{n} backend") for n in dict.fromkeys(names)],
        "device": "cuda" if on_gpu else "cpu",
        "tf32": _tf32_setting(members) if on_gpu else "off",
    }


def _tf32_setting(members: list[Json]) -> str:
    accelerators = [
        accelerator
        for member in members
        for accelerator in member.get("optimization", {})
        .get("execution_accelerators", {})
        .get("gpu_execution_accelerator", [])
    ]
    settings = {accelerator.get("parameters", {}).get("use_tf32") for accelerator in accelerators}
    return {frozenset("0"): "off", frozenset("1"): "on"}.get(frozenset(settings), "backend default")
