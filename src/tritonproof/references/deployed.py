"""A model on another server as the reference."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tritonproof.core.deployment import TensorConnection
from tritonproof.core.reference import OpaqueReference
from tritonproof.core.rounds import patiently
from tritonproof.core.runner import FunctionRunner, InSlices
from tritonproof.tensors import Arrays, row_count
from tritonproof.triton.parameters import without_private_values

_SIGNATURE_KEYS = ("input", "output", "max_batch_size")
_SERVER_KEYS = ("triton", "backends", "device", "tf32")


class DeployedReference(OpaqueReference):
    """Sends one request at a time to a deployment, which may be production."""

    runtime = "deployment"
    in_process = False

    def __init__(self, connection: TensorConnection, place: str) -> None:
        """`place` is the URL of its server, or its repository."""
        self._connection = connection
        self.label = "/".join(
            str(each) for each in (place, connection.name, connection.version) if each
        )
        self.signature = connection.signature
        self.takes_sequences = connection.signature.has_steps
        # An index that is out of range can leave a GPU's context broken for other clients.
        self.is_fragile = connection.description.get("device") != "cpu"

    def run(self, inputs: Arrays) -> Arrays:
        most = self._connection.signature.max_batch_size
        if most and row_count(inputs) > most:
            return InSlices(FunctionRunner(self._run_whole), most).run(inputs)
        return self._run_whole(inputs)

    def _run_whole(self, inputs: Arrays) -> Arrays:
        return patiently(partial(self._connection.run, inputs), f"The reference, {self.label},")

    def takes_parameter(self, name: str) -> bool:
        return True

    def served_model(self) -> TensorConnection:
        return self._connection

    def describe(self) -> dict[str, Any]:
        own = {"name": self._connection.name, "version": self._connection.version}
        return super().describe() | own | _server_facts(self._connection)

    def changes_in(self, served: TensorConnection) -> dict[str, Any]:
        rows = partial(differences, names=("reference", "served"))
        changed = rows(self._connection.settings, served.settings)
        in_signature = [row for row in changed if row["key"].split(".")[0] in _SIGNATURE_KEYS]
        return {
            "signature": in_signature,
            "config": [row for row in changed if row not in in_signature],
            "server": rows(_server_facts(self._connection), _server_facts(served)),
        }


def _server_facts(connection: TensorConnection) -> dict[str, Any]:
    return {key: connection.description.get(key) for key in _SERVER_KEYS}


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
