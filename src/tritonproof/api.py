"""The public functions. Keyword options are the keys of a spec; see docs/spec.md.

A model that fails gives a Report. Bad input raises InputError, and a broken machine or server
raises EnvironmentProblem.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.reports.report import Report
from tritonproof.spec import Spec
from tritonproof.spec.loading import derived_name, is_spec_file, load_spec
from tritonproof.workflows import hosting
from tritonproof.workflows.exporting import Export, exported
from tritonproof.workflows.reporting import reporting_errors

Source = str | os.PathLike[str] | Spec


def export(model: Source, **options: Any) -> Export:
    """Export a hub id, a folder or a spec, and publish it as unvalidated."""
    with exported(load_spec(model, options)) as candidate:
        return candidate.publish()


def check(model: Source, **options: Any) -> Report:
    """Export, serve and validate a model, and publish the version only if it passed."""
    module = take_module(options)
    spec = _load_reporting(model, options)
    with reporting_errors(spec.name or str(spec.model), spec.report_dir):
        from tritonproof.workflows import validating

        return validating.check(spec, module)


def validate(name: Source, *, spec: Source | None = None, **options: Any) -> Report:
    """Validate a model in a repository, or behind `url`. `name` may be a spec that names it."""
    module = take_module(options)
    name, settings = _named(name, spec, options)
    with reporting_errors(name, settings.report_dir):
        from tritonproof.workflows import validating

        return validating.validate(name, settings, module)


def bench(
    name: Source, *, spec: Source | None = None, benchmark_only: bool = False, **options: Any
) -> Report:
    """Measure a model under load. With `benchmark_only`, no reference is loaded or compared."""
    from tritonproof.workflows import benching

    module = take_module(options)
    return benching.bench(*_named(name, spec, options), benchmark_only, module)


def replay(case: str | os.PathLike[str], *, spec: Source | None = None, **options: Any) -> Report:
    """Send the requests of a saved failing case again."""
    from tritonproof.workflows import replaying

    return replaying.replay(Path(case), load_settings(spec, options))


@contextmanager
def serve(*names: str, spec: Source | None = None, **options: Any) -> Iterator[hosting.Server]:
    """Run Triton on the repository, with the named models or all that load."""
    with hosting.host(load_settings(spec, options), names, poll=False) as (server, _):
        yield server


def load_settings(spec: Source | None, options: dict[str, Any]) -> Spec:
    if not (spec is None or isinstance(spec, Spec) or is_spec_file(spec)):
        raise InputError(f"{spec} is not a spec. Give a file that ends in .yaml or .yml.")
    return _load_reporting(spec, options)


def _named(name: Source, spec: Source | None, options: dict[str, Any]) -> tuple[str, Spec]:
    if isinstance(name, Spec) or is_spec_file(name):
        settings = load_settings(name, options)
        return derived_name(settings), settings
    return os.fspath(name), load_settings(spec, options)


def _load_reporting(source: Source | None, options: dict[str, Any]) -> Spec:
    """A broken spec must not leave an earlier run's pass in the report folder."""
    try:
        return load_spec(source, options)
    except InputError:
        folder = options.get("report_dir")
        with reporting_errors(str(source or "spec"), Path(folder) if folder else None):
            raise


def take_module(options: dict[str, Any]) -> Any:
    """`reference` may be a loaded transformers model, which no spec can hold."""
    return options.pop("reference") if hasattr(options.get("reference"), "forward") else None
