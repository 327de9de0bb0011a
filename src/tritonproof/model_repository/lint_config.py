"""What Triton's core demands of the tensors, instances and data files in any backend's config.

The embedded server has the real core, so only lint needs these rules.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tritonproof.errors import did_you_mean
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    backend_dims,
    dims_of,
    is_batched,
    names_of,
    type_of,
)
from tritonproof.triton.warmup_rules import warmup_samples


def config_conflicts(
    config: Config, folder: ModelFolder, backend: str | None, final: bool
) -> Iterator[Conflict]:
    """Check a config on its own. It is `final` if no backend will fill in what it leaves out."""
    if (config.get("name") or folder.name) != folder.name:
        yield Conflict(
            f"the config is named '{config['name']}' and its folder '{folder.name}'",
            "Make the two equal, or leave the name out",
        )
    if config.get("max_batch_size", 0) < 0:
        yield Conflict("max_batch_size is negative", "Set it to 0 or more")
    for side in ("input", "output"):
        for entry in config.get(side, []):
            what = f"{side} '{entry.get('name', '')}'"
            yield from _missing_fields(what, entry, is_batched(config)) if final else ()
            yield from _dims_conflicts(what, entry)
            yield from _layout_conflicts(what, entry, backend)
            yield from _label_conflicts(entry, folder.path)
        names = names_of(config, side)
        for twice in sorted({name for name in names if names.count(name) > 1}):
            yield Conflict(f"{side} '{twice}' is listed twice", "Keep one", "warning")
    yield from _batch_tensor_conflicts(config) if final else ()
    for group in config.get("instance_group", []):
        yield from _instance_conflicts(group, backend)
    for sample in warmup_samples(config):
        for name, entry in sample.get("inputs", {}).items():
            what = f"the model_warmup sample '{sample.get('name', '')}' gives '{name}'"
            yield from _sample_data_conflicts(what, entry, folder.path)


def data_file_conflicts(model: Path, file: str, entry: Fields) -> Iterator[Conflict]:
    """Check a file of raw values, in the model's folder, against an entry's type and dims."""
    path = model / file
    bits = re.search(r"\d+", type_of(entry))
    needed = math.prod(dims_of(entry)) * (int(bits[0]) // 8 if bits else 1)
    if not path.is_file():
        yield Conflict(f"the data file {file} is missing", "Put it in the model's folder")
    elif type_of(entry) != "STRING" and path.stat().st_size < needed:
        yield Conflict(
            f"the data file {file} has {path.stat().st_size:,} bytes, and {needed:,} are needed",
            "Write the raw values of one row to it",
        )


def _missing_fields(what: str, entry: Fields, batched: bool) -> Iterator[Conflict]:
    for field in ("name", "data_type", "dims"):
        if not entry.get(field):
            yield Conflict(f"{what} has no {field}", "Add it, or list no tensors on that side")
    if "reshape" in entry and not backend_dims(entry) and not batched:
        yield Conflict(
            f"{what} has an empty reshape, which needs a batch axis",
            "Remove the reshape; dims [1] alone serve a scalar",
        )


def _dims_conflicts(what: str, entry: Fields) -> Iterator[Conflict]:
    dims = dims_of(entry)
    reshaped = backend_dims(entry)
    if any(size == 0 or size < -1 for size in (*dims, *reshaped)):
        problem = f"{what} has a size that is neither positive nor -1"
        yield Conflict(problem, "Use -1 for a dynamic axis")
    elif dims and _fixed_runs(dims) != _fixed_runs(reshaped):
        yield Conflict(
            f"{what} cannot be reshaped from {dims} to {reshaped}",
            "Give both the same dynamic axes, and as many values before, between and after them",
        )


def _fixed_runs(dims: list[int]) -> list[int]:
    """Count the values in each run of fixed axes, which the dynamic axes separate."""
    runs = [1]
    for size in dims:
        runs = [*runs, 1] if size == -1 else [*runs[:-1], runs[-1] * size]
    return runs


def _layout_conflicts(what: str, entry: Fields, backend: str | None) -> Iterator[Conflict]:
    for field in ("is_shape_tensor", "is_non_linear_format_io"):
        if entry.get(field) and backend != "tensorrt":
            yield Conflict(f"{what} sets {field}, which only TensorRT models may", "Remove it")
    for field in ("format", "is_non_linear_format_io"):
        if entry.get(field) and len(dims_of(entry)) != 3:
            problem = f"{what} sets {field}, which needs three dims, and has {dims_of(entry)}"
            yield Conflict(problem, f"Remove `{field}`")


def _label_conflicts(entry: Fields, model: Path) -> Iterator[Conflict]:
    file = entry.get("label_filename")
    if file and not (model / file.lstrip("/")).is_file():
        yield Conflict(f"the label file '{file}' is missing", "Put it beside config.pbtxt")


def _batch_tensor_conflicts(config: Config) -> Iterator[Conflict]:
    inputs = names_of(config, "input")
    for field in ("batch_input", "batch_output"):
        for item in config.get(field, []):
            sources = item.get("source_input", [])
            if len(sources) != 1:
                yield Conflict(f"a {field} has {len(sources)} source inputs", "Give it one")
            elif sources[0] not in inputs:
                problem = f"the source '{sources[0]}' of a {field} is no input of the config"
                yield Conflict(problem, did_you_mean(sources[0], inputs).rstrip("."))
    for item in config.get("batch_input", []):
        if type_of(item) not in ("INT32", "FP32"):
            yield Conflict(f"a batch_input is TYPE_{type_of(item)}", "Use TYPE_INT32 or TYPE_FP32")
    for targets in (item.get("target_name", []) for item in config.get("batch_output", [])):
        for name in targets:
            if targets.count(name) > 1 or name not in names_of(config, "output"):
                problem = f"the target '{name}' of a batch_output is repeated, or is no output"
                yield Conflict(problem, "Name an output of the config, once")


def _sample_data_conflicts(what: str, entry: Fields, model: Path) -> Iterator[Conflict]:
    if -1 in dims_of(entry):
        yield Conflict(f"{what} a dynamic axis", "Write a size in place of each -1")
    elif "input_data_file" in entry:
        yield from data_file_conflicts(model, f"warmup/{entry['input_data_file']}", entry)
    elif "zero_data" not in entry and "random_data" not in entry:
        yield Conflict(
            f"{what} no data", "Set zero_data or random_data, or name an input_data_file"
        )


def _instance_conflicts(group: Fields, backend: str | None) -> Iterator[Conflict]:
    if group.get("gpus") and group.get("kind") in ("KIND_CPU", "KIND_MODEL"):
        problem = f"an instance_group of {group['kind']} lists gpus"
        yield Conflict(problem, "Remove `gpus`, or use KIND_GPU")
    if group.get("profile") and backend != "tensorrt":
        problem = "an instance_group has a profile, which only TensorRT models may"
        yield Conflict(problem, "Remove `profile`")
    elif not all(re.match(r"\s*\+?\d", profile) for profile in group.get("profile", [])):
        yield Conflict("an instance_group has a profile that is no index", 'Write it as "0"')
