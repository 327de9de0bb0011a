"""Run one model on a Triton server, from named arrays to named arrays."""

import itertools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tritonproof.errors import NotServed, RequestFailed
from tritonproof.tensors import (
    AFTER,
    BEFORE,
    DYNAMIC,
    Arrays,
    Capacity,
    Signature,
    TensorInfo,
    row_count,
    split_parameters,
)
from tritonproof.triton.client import Client, Json, Request
from tritonproof.triton.wire import pack, unpack

# The classification extension gives each class as "score:number" or "score:number:name".
_RANKED_CLASS = re.compile(r"[^:]+:(\d+)(?::(.*))?", re.DOTALL)


def signature_of(config: Mapping[str, Any]) -> Signature:
    """Return the signature that a model's config declares, with the batch axis added."""
    max_batch_size = int(config.get("max_batch_size", 0))
    batch = [DYNAMIC] if max_batch_size > 0 else []

    def tensors(side: str) -> tuple[TensorInfo, ...]:
        return tuple(
            TensorInfo(
                entry.get("name", ""),
                entry.get("data_type", "").removeprefix("TYPE_").replace("STRING", "BYTES"),
                (*batch, *map(int, entry.get("dims", []))),
                bool(entry.get("optional")),
            )
            for entry in config.get(side, [])
        )

    outputs = tensors("output")
    if config.get("backend") == "fil":
        # That backend leaves every axis of size 1 out of its answers, whatever the config says.
        outputs = tuple(replace(o, shape=tuple(n for n in o.shape if n != 1)) for o in outputs)
    return Signature(tensors("input"), outputs, max_batch_size)


def ensemble_steps(config: Mapping[str, Any]) -> list[Json]:
    """Return the steps in an ensemble's config. Any other model has none."""
    return list(config.get("ensemble_scheduling", {}).get("step", []))


def stage_boundaries(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the tensors between the stages. It is empty unless we cut this pipeline."""
    steps = ensemble_steps(config)[:-1]
    names = tuple(name for step in steps for name in step.get("output_map", {}))
    ours = len(names) == len(steps) and all(name.startswith((AFTER, BEFORE)) for name in names)
    return names if ours else ()


def step_model(step: Json) -> tuple[str, str]:
    """Return the model and version that an ensemble's step calls. The latest version is ''."""
    version = int(step.get("model_version", -1))
    return step["model_name"], str(version) if version > 0 else ""


class TritonModel:
    """One version of a model on a server, with its config and signature."""

    def __init__(self, client: Client, name: str, version: int | None = None) -> None:
        """With no `version`, requests leave the choice to the server, as most callers' do."""
        self.client = client
        self.name = name
        self._requested_version = str(version or "")
        try:
            self.config, self.version = self._look_up()
        except RequestFailed as error:
            raise NotServed(f"{client.endpoint.url} does not serve '{name}': {error}") from error
        self.signature = signature_of(self.config)
        self._ids = itertools.count(1)

    def _look_up(self) -> tuple[Json, int | None]:
        """Return the model's config, and the version that must answer if that is known."""
        asked = self._requested_version
        config = self.client.model_config(self.name, asked)
        versions = self.client.model_metadata(self.name, asked).get("versions", [])
        return config, int(asked or max(map(int, versions), default=1))

    def request(self, inputs: Arrays) -> Request:
        """Encode the inputs as a request, each in the type that the model declares for it."""
        inputs, parameters = split_parameters(inputs)
        rows = None
        full = self.signature.max_batch_size
        # An IPU executable takes whole micro-batches, and the config does not give their size.
        if self.config.get("backend") == "poplar" and row_count(inputs) < full:
            rows = row_count(inputs)
            inputs = Capacity(full, fixed_rows=True).fill(inputs)
        declared = {info.name: info.datatype for info in self.signature.inputs}
        tensors = tuple(pack(name, array, declared.get(name)) for name, array in inputs.items())
        number = f"tritonproof-{next(self._ids)}"
        return Request(
            self.name, self._requested_version, number, tensors, rows, own_parameters=parameters
        )

    def run(self, inputs: Arrays) -> Arrays:
        """Send the inputs, and return the outputs."""
        request = self.request(inputs)
        return self.outputs(request, request.send(self.client))

    def submit(self, inputs: Arrays) -> Callable[[], Arrays]:
        """Send the inputs without waiting, and return a function that waits for the outputs."""
        request = self.request(inputs)
        result = self.client.submit(request)
        return lambda: self.outputs(request, result())

    def outputs(self, request: Request, response: Any) -> Arrays:
        """Decode a response, after checking its id and its version."""
        if response.id != request.id:
            raise RequestFailed(f"request '{request.id}' got the response to '{response.id}'")
        if self.version and response.version != str(self.version):
            raise RequestFailed(f"version {response.version} answered, not {self.version}")
        outputs = {tensor.name: unpack(tensor) for tensor in response.outputs}
        return {name: a[: request.rows] for name, a in outputs.items()} if request.rows else outputs

    def class_names(self, inputs: Arrays, output: str) -> dict[int, str]:
        """Return the names in an output's label file, by class, as a client would get them.

        Raises RequestFailed if the server cannot classify that output.
        """
        scores = self.run(inputs).get(output)
        if scores is None or not scores.size:
            raise RequestFailed("the output is missing")
        # Triton ranks all the values of a row together, so only asking for all reaches each class.
        count = scores[0].size if self.signature.max_batch_size else scores.size
        request = replace(self.request(inputs), classify=(output, count))
        tensors = [t for t in self.client.infer(request).outputs if t.name == output]
        entries = [_RANKED_CLASS.fullmatch(str(e)) for t in tensors for e in unpack(t).ravel()]
        if not entries or not all(entries):
            raise RequestFailed("it does not answer as the classification extension does")
        return {int(entry[1]): entry[2] or "" for entry in entries if entry}

    def member_configs(self) -> list[Json]:
        """Return the configs of the models that do the work: this one, or an ensemble's steps."""
        members = []
        pending = [self.config]
        while pending:
            config = pending.pop()
            steps = ensemble_steps(config)
            if not steps:
                members.append(config)
            for step in steps:
                # A gateway may show the ensemble and hide its steps.
                with suppress(RequestFailed):
                    pending.append(self.client.model_config(*step_model(step)))
        return members

    def merged_requests(self) -> int | None:
        """Return how many executions batching has saved so far, or None if that is unknown."""
        try:
            return sum(
                int(entry.get("inference_stats", {}).get("success", {}).get("count", 0))
                - int(entry.get("inference_stats", {}).get("cache_hit", {}).get("count", 0))
                - int(entry.get("execution_count", 0))
                for config in self.member_configs()
                for entry in self.client.model_statistics(config["name"])
            )
        except RequestFailed:
            return None
