"""A model on another Triton server as a black box."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

from tritonproof.errors import QueueFull, ServerError
from tritonproof.models.black_boxes.base import BlackBox
from tritonproof.runners import FunctionRunner
from tritonproof.runners.slices import InSlices
from tritonproof.tensors import Arrays, row_count
from tritonproof.triton.client import Client
from tritonproof.triton.http import RETRY_PAUSES
from tritonproof.triton.identity import is_same_server
from tritonproof.triton.model import TritonModel
from tritonproof.triton.parameters import without_private_values

_SIGNATURE_KEYS = ("input", "output", "max_batch_size")
_SERVER_KEYS = ("triton", "backends", "device", "tf32")


class DeployedBox(BlackBox):
    """Sends one request at a time to a deployment, which may be production."""

    runtime = "deployment"
    in_process = False

    def __init__(self, model: TritonModel, description: Mapping[str, Any], place: str) -> None:
        """`description` is what a report says of its server. `place` is its URL or repository."""
        self.model = model
        self.description = description
        self._place = place
        self.label = f"{place}/{model.name}/{model.version}"
        self.signature = model.signature
        self.takes_sequences = model.signature.has_steps
        # An index that is out of range can leave a GPU's context broken for other clients.
        self.may_be_upset = description["device"] != "cpu"

    def run(self, inputs: Arrays) -> Arrays:
        most = self.model.signature.max_batch_size
        if most and row_count(inputs) > most:
            return InSlices(FunctionRunner(self._patiently), most).run(inputs)
        return self._patiently(inputs)

    def _patiently(self, inputs: Arrays) -> Arrays:
        for pause in RETRY_PAUSES:
            try:
                return self.model.run(inputs)
            except QueueFull:
                sleep(pause)
        raise ServerError(f"The reference, {self.label}, is too busy to answer. Try later.")

    def is_deployment(self, client: Client, root: Path | None, name: str, version: int) -> bool:
        """Say whether this is that very model: on the client's server, or served from `root`."""
        if (name, version) != (self.model.name, self.model.version):
            return False
        if root and (root / name).resolve() == Path(self._place, name).resolve():
            return True
        return is_same_server(self.model.client, client, name, version)

    def describe(self) -> dict[str, Any]:
        own = {"name": self.model.name, "version": self.model.version}
        return super().describe() | own | {key: self.description[key] for key in _SERVER_KEYS}

    def changes_in(self, config: Mapping[str, Any], server: Mapping[str, Any]) -> dict[str, Any]:
        rows = partial(differences, names=("reference", "served"))
        changed = rows(self.model.config, config)
        in_signature = [row for row in changed if row["key"].split(".")[0] in _SIGNATURE_KEYS]
        sides = (
            {key: side.get(key) for key in _SERVER_KEYS} for side in (self.description, server)
        )
        return {
            "signature": in_signature,
            "config": [row for row in changed if row not in in_signature],
            "server": rows(*sides),
        }


def differences(
    one: Mapping[str, Any], other: Mapping[str, Any], names: tuple[str, str]
) -> list[dict[str, Any]]:
    """List the settings in which two configs differ, with each side's value under its name.

    A parameter that may be a secret is listed too, with stars for its values.
    """
    first, second = (dict(_settings(config, "")) for config in (one, other))
    old, new = (dict(_settings(without_private_values(config), "")) for config in (one, other))
    return [
        {"key": key, names[0]: old.get(key), names[1]: new.get(key)}
        for key in dict.fromkeys([*first, *second])
        if first.get(key) != second.get(key) and key != "name"
    ]


def _settings(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Flatten a config. HTTP spells out defaults and gRPC quotes large numbers, so undo both."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        by_name = key in ("input", "output")
        for number, entry in enumerate(value):
            unnamed = {k: v for k, v in entry.items() if k != "name" or "accelerator" in key}
            yield from _settings(unnamed, f"{key}.{entry['name'] if by_name else number}")
    elif isinstance(value, Mapping):
        if key.endswith("_batching"):
            yield key, "on"
        for name, inner in value.items():
            yield from _settings(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, "", 0, "0", []) and not str(value).endswith(("_NONE", "_DEFAULT")):
        yield key, f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
