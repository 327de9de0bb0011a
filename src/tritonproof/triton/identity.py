"""Tell whether two connections lead to one Triton, however their URLs are spelt."""

from collections.abc import Iterator, Mapping
from typing import Any

from tritonproof.errors import RequestFailed, ServerError
from tritonproof.triton.client import Client
from tritonproof.triton.endpoint import Endpoint


def is_same_server(one: Client, other: Client, model: str, version: int | None) -> bool:
    """Say whether one server is behind both clients. Each must have sent the model a request.

    Triton counts the nanoseconds that it has spent on a model, and no two servers agree on those.
    Other clients may add to them at any time, so one reading must lie between two of the other's.
    """
    if one.endpoint.url == other.endpoint.url and _route(one.endpoint) == _route(other.endpoint):
        # Behind a load balancer, each reading might come from another replica.
        return True
    before, between, after = (_counters(client, model, version) for client in (one, other, one))
    if not (before and between and after):
        # A gateway may hide the statistics.
        return _place(one.endpoint) == _place(other.endpoint)
    return all(
        before.get(name, 0) <= between.get(name, 0) <= after.get(name, 0)
        for name in {*before, *between}
    )


def _route(endpoint: Endpoint) -> tuple[str | None, dict[str, str]]:
    """Return what a gateway may choose a server by, besides the URL."""
    headers = {name: value for name, value in endpoint.headers.items() if name != "authorization"}
    return endpoint.server_name, headers


def is_same_host(one: Endpoint, other: Endpoint) -> bool:
    """Say whether both name one machine, whatever their ports."""
    return _host(one) == _host(other)


def _host(endpoint: Endpoint) -> str:
    return "localhost" if endpoint.is_local else endpoint.host.rstrip(".")


def _place(endpoint: Endpoint) -> tuple[object, ...]:
    return _host(endpoint), endpoint.port, endpoint.path, _route(endpoint)


def _counters(client: Client, model: str, version: int | None) -> dict[str, int]:
    """Return the version's counts and times, or nothing if the server has timed no request."""
    try:
        entries = client.model_statistics(model)
    except (RequestFailed, ServerError):
        return {}
    for entry in entries:
        counters = dict(_flattened(entry.get("inference_stats", {})))
        if entry.get("version") == str(version) and counters.get("success.ns"):
            return counters
    return {}


def _flattened(stages: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for stage, totals in stages.items():
        for unit, total in totals.items():
            yield f"{stage}.{unit}", int(total)
