"""Tell a run's servers apart, open each of them, and combine their reports into one."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from ipaddress import ip_address

from pydantic import SecretStr

from tritonproof.core.results import WORST_FIRST, Json
from tritonproof.errors import InputError, ServerError, TritonproofError
from tritonproof.references.deployed import differences
from tritonproof.reports.building import Draft
from tritonproof.serving.launchers import OpenServer, open_server
from tritonproof.serving.server import InferenceServer, Server, attach
from tritonproof.spec import Spec
from tritonproof.triton.endpoint import Endpoint, parse_url
from tritonproof.triton.parameters import without_private_values
from tritonproof.triton.rollout import RolloutWatch

_SOUND = {"pass", "unchecked"}
_SHOWN_KEYS = 4


def each_replica(spec: Spec) -> list[Spec]:
    """Return a spec for each of the spec's servers. With `all_addresses`, a name gives several."""
    if spec.all_addresses and not spec.urls:
        raise spec.mistake("all_addresses", "there is no name to look up. Add --url.")
    each = [spec.model_copy(update={"url": url}) for url in spec.urls] or [spec]
    return (
        [one for given in each for one in _at_each_address(given)] if spec.all_addresses else each
    )


def _at_each_address(spec: Spec) -> Iterator[Spec]:
    endpoint = _endpoint(spec)
    try:
        found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ServerError(f"Cannot look up {endpoint.host}: {error}. Check the name.") from error
    addresses = {ip_address(entry[4][0]) for entry in found}
    # A pod with two stacks is one replica.
    version = min(address.version for address in addresses)
    tls = spec.server.tls.model_copy(update={"server_name": endpoint.server_name or endpoint.host})
    # A login in the URL has become one of the headers.
    headers = {name: SecretStr(value) for name, value in endpoint.headers.items()}
    server = spec.server.model_copy(
        update={"headers": headers, **({"tls": tls} if endpoint.secure else {})}
    )
    for address in sorted(each for each in addresses if each.version == version):
        url = replace(endpoint, host=str(address)).url
        yield spec.model_copy(update={"url": url, "server": server})


def config_of(name: str, spec: Spec) -> Json | None:
    """Return the model's config on the spec's server, if that is a Triton which answers."""
    with suppress(TritonproofError):
        if spec.server.protocol != "openai":
            with attach(spec.url or "", spec.server) as server:
                return server.client.model_config(name, str(spec.model_version or ""))
    return None


def shown_url(spec: Spec) -> str:
    """Return the spec's one URL without its credentials. Raises InputError if it is malformed."""
    return _endpoint(spec).url


def _endpoint(spec: Spec) -> Endpoint:
    server = spec.server
    if server.protocol == "openai":
        server = server.model_copy(update={"protocol": "http"})
    return parse_url(spec.url or "", server)


def server_opener(name: str, spec: Spec, given: OpenServer | None) -> OpenServer:
    """Return a function that opens the spec's server, or the `given` one in its place.

    A Triton behind a URL is watched, and a rollout of the model raises ServerError.
    """

    @contextmanager
    def opened() -> Iterator[Server]:
        with given() if given else open_server(spec, spec.repository.absolute()) as server:
            if spec.url and server.url != shown_url(spec):
                raise InputError(
                    f"This session uses {server.url}, so it cannot check {shown_url(spec)}. "
                    "Give that URL as --triton-url."
                )
            if not (spec.url and isinstance(server, InferenceServer)):
                yield server
                return
            with RolloutWatch(server.client, name, spec.model_version).guarding():
                yield server

    return opened


def combine(urls: Sequence[str], drafts: Sequence[Draft], configs: Sequence[Json | None]) -> Draft:
    """Return the draft of the first replica with the worst verdict.

    That one stands for the run, so it gains a row for every replica.
    """
    reports = [each.build() for each in drafts]
    place = min(range(len(reports)), key=lambda n: WORST_FIRST.index(reports[n].verdict))
    rows = [
        {
            "url": url,
            "verdict": each.verdict,
            "version": each.version,
            "summary": each.summary,
            "config": config,
        }
        for url, each, config in zip(urls, reports, configs, strict=True)
    ]
    rows = [
        row | {"config": without_private_values(row["config"]), "odd_one_out": _oddity(row, rows)}
        for row in rows
    ]
    summary = reports[place].summary
    if len(reports) > 1:
        passed = sum(report.verdict == "pass" for report in reports)
        where = "On each" if passed == len(reports) else f"On {urls[place]}"
        summary = f"{passed} of {len(reports)} replicas passed. {where}: {summary}"
    worst = drafts[place]
    return replace(worst, summary=summary).adding(replicas=rows)


def _oddity(row: Json, rows: Sequence[Json]) -> str | None:
    """Say how a replica differs from most of the others, or else from those that pass."""

    def unlike(one: Json, other: Json) -> list[str]:
        changed = differences(one["config"] or {}, other["config"] or {}, ("own", "usual"))
        keys = ", ".join(each["key"] for each in changed[:_SHOWN_KEYS])
        found = []
        if one["version"] and other["version"] and one["version"] != other["version"]:
            found.append(f"It serves version {one['version']}, and the rest {other['version']}.")
        if changed and one["config"] and other["config"]:
            found.append(f"Its config differs in {keys}.")
        # A replica that is the reference is only compared with itself.
        if one["verdict"] != other["verdict"] and {one["verdict"], other["verdict"]} - _SOUND:
            found.append(f"Its verdict is {one['verdict']}, and the rest's {other['verdict']}.")
        return found

    most = (each for each in rows if 2 * sum(not unlike(each, o) for o in rows) > len(rows))
    passing = (each for each in rows if each["verdict"] in _SOUND and row["verdict"] not in _SOUND)
    usual = next(most, None) or next(passing, None)
    return (usual and " ".join(unlike(row, usual))) or None
