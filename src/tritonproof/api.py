"""Offer each command as a Python function. Keyword options are the keys of a spec.

A model that fails gives a Report. Bad input raises InputError, and a broken machine or server
raises EnvironmentProblem.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonproof.cluster.connection import connected
from tritonproof.errors import InputError
from tritonproof.models.module_source import ModuleSource
from tritonproof.progress import log
from tritonproof.reports.report import Report
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import derived_name, is_spec_file, load_spec
from tritonproof.workflows.reporting import reporting_errors
from tritonproof.workflows.serve import RunningServer, host

if TYPE_CHECKING:
    from tritonproof.workflows.export import Export

Source = str | os.PathLike[str] | Spec


def export(model: Any, **options: Any) -> "Export":
    """Export a hub id, a folder, a spec or a torch module, as an unvalidated version.

    A version that passed stays served, unless `serve` is true.
    With `layouts`, every layout is written. The result is the first, and holds the others.
    """
    from tritonproof.workflows.export import exported

    source, given = _take_model(model, options)
    with ExitStack() as stack:
        # Every layout is built before any is published, so that a bad one changes nothing.
        layouts = each_layout(load_spec(source, options))
        candidates = [stack.enter_context(exported(layout, given)) for layout in layouts]
        first, *others = [candidate.offer(layouts[0].serve) for candidate in candidates]
    return replace(first, layouts=tuple(others))


def check(model: Any, **options: Any) -> Report:
    """Export, serve and validate a model, and publish the version only if it passed."""
    source, given = _take_model(model, options)
    module = take_module(options)
    spec = _load_or_report(source, options)
    with reporting_errors(spec.name or str(spec.model), spec.report_dir), connected(spec):
        from tritonproof.workflows.head_start import reference_ahead
        from tritonproof.workflows.passes.record import PassRecord

        record = PassRecord.open(spec) if given is None and module is None else None
        if record and (report := record.recall()):
            return report
        spec = record.pinned_spec if record else spec
        with reference_ahead(spec, record.sources if record else None) as stop_reference:
            from tritonproof.workflows.check import run_check

            return run_check(spec, given, module, record, stop_reference)


def validate(
    name: Source | None = None, *, spec: Source | None = None, all: bool = False, **options: Any
) -> Report:
    """Validate a model in a repository, or behind `url`. `name` may be a spec that names it.

    With `all`, validate every model: `spec` is then a suite, and `reference` another repository.
    """
    if all == (name is not None) or (all and isinstance(spec, Spec)):
        raise InputError("Name one model, or give --all for every model of the repository.")
    if name is None:
        from tritonproof.workflows.gate.run import run_gate

        return run_gate(None if spec is None else Path(str(spec)), options)
    module = take_module(options)
    name, settings = _name_and_settings(name, spec, options)
    with reporting_errors(name, settings.report_dir), connected(settings):
        from tritonproof.workflows.validate import run_validate

        return run_validate(name, settings, module)


def bench(
    name: Source, *, spec: Source | None = None, benchmark_only: bool = False, **options: Any
) -> Report:
    """Measure a model under load. With `benchmark_only`, no reference is loaded or compared."""
    from tritonproof.workflows.bench import run_bench

    module = take_module(options)
    return run_bench(*_name_and_settings(name, spec, options), benchmark_only, module)


def tune(
    name: Source, *, spec: Source | None = None, latency_bound: float | None = None, **options: Any
) -> Report:
    """Find the config with the highest throughput whose p99 is under `latency_bound` ms."""
    from tritonproof.workflows.tune import run_tune

    module = take_module(options)
    if latency_bound is not None:
        options["benchmark"] = {**options.get("benchmark", {}), "latency_bound": latency_bound}
    return run_tune(*_name_and_settings(name, spec, options), module)


def replay(case: str | os.PathLike[str], *, spec: Source | None = None, **options: Any) -> Report:
    """Send the requests of a saved failing case again."""
    from tritonproof.workflows.replay import run_replay

    return run_replay(Path(case), load_settings(spec, options))


@contextmanager
def serve(*names: str, spec: Source | None = None, **options: Any) -> Iterator[RunningServer]:
    """Run Triton on the repository, with the named models or all that load."""
    with host(load_settings(spec, options), names, poll=False) as (server, _):
        yield server


def load_settings(spec: Source | None, options: dict[str, Any]) -> Spec:
    """Return the settings from an optional spec file, with `options` laid over them."""
    if not (spec is None or isinstance(spec, Spec) or is_spec_file(spec)):
        raise InputError(f"{spec} is not a spec. Give a file that ends in .yaml or .yml.")
    return _load_or_report(spec, options)


def _name_and_settings(
    name: Source, spec: Source | None, options: dict[str, Any]
) -> tuple[str, Spec]:
    if isinstance(name, Spec) or is_spec_file(name):
        if spec is not None:
            log.warning("The second spec is ignored. Give the model's name in place of the first.")
        settings = load_settings(name, options)
        return derived_name(settings), settings
    return os.fspath(name), load_settings(spec, options)


def _load_or_report(source: Source | None, options: dict[str, Any]) -> Spec:
    """Load a spec. If it is broken, say so in the report folder, in place of an earlier pass."""
    try:
        return load_spec(source, options)
    except InputError:
        folder = options.get("report_dir")
        with reporting_errors(str(source or "spec"), Path(folder) if folder else None):
            raise


def take_module(options: dict[str, Any]) -> Any:
    """Take a loaded reference out of `options`, since no spec can hold one, and return it."""
    reference = options.get("reference")
    if not (
        callable(reference) or hasattr(reference, "predict") or hasattr(reference, "transform")
    ):
        return None
    return _with_inputs(options.pop("reference"), options)


def _take_model(model: Any, options: dict[str, Any]) -> tuple[Source | None, Any]:
    if not hasattr(model, "forward"):
        return model, None
    options.setdefault("name", type(model).__name__.strip("_").lower())
    # What is served runs in eval mode, and the caller's own object stays as it is.
    return None, _with_inputs(copy.deepcopy(model).eval(), options)


def _with_inputs(module: Any, options: dict[str, Any]) -> Any:
    inputs = options.get("example_inputs")
    if inputs is None and hasattr(module, "save_pretrained"):
        return module
    in_file = inputs is None or isinstance(inputs, str | os.PathLike)
    label = f"the given {type(module).__name__}"
    return ModuleSource(module, None if in_file else options.pop("example_inputs"), label)
