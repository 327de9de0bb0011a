"""Tell a run's servers apart, open each of them, and combine their reports into one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tritonproof.errors import InputError
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer, open_server
from tritonproof.serving.server import Server
from tritonproof.spec import Spec
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.rollout import RolloutWatch

# A wrong replica is certain news, so it outranks one that could not be checked.
_WORST_FIRST = ("fail", "error", "inconclusive", "unchecked", "pass")


def shown_url(spec: Spec) -> str:
    """Return the spec's one URL without its credentials. Raises InputError if it is malformed."""
    server = spec.server
    if server.protocol == "openai":
        server = server.model_copy(update={"protocol": "http"})
    return parse_url(spec.url or "", server).url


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
            watched = spec.url and spec.server.protocol != "openai"
            watch = RolloutWatch(server.client, name, spec.model_version) if watched else None
            with watch.guarding() if watch else nullcontext():
                yield server

    return opened


def combine(urls: Sequence[str], reports: Sequence[Report]) -> tuple[int, Report]:
    """Return the place and report of the first replica with the worst verdict.

    That report stands for the run, so it gains a row for every replica.
    """
    place = min(range(len(reports)), key=lambda n: _WORST_FIRST.index(reports[n].verdict))
    worst = reports[place]
    rows = [
        {"url": url, "verdict": each.verdict, "version": each.version, "summary": each.summary}
        for url, each in zip(urls, reports, strict=True)
    ]
    summary = worst.summary
    if len(reports) > 1:
        passed = sum(report.verdict == "pass" for report in reports)
        where = "On each" if passed == len(reports) else f"On {urls[place]}"
        summary = f"{passed} of {len(reports)} replicas passed. {where}: {summary}"
    return place, replace(worst, summary=summary, replicas=rows)
