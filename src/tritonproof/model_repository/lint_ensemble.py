"""Check an ensemble's wiring, and hold it against the configs of its steps."""

from collections.abc import Iterator

from tritonproof.errors import did_you_mean
from tritonproof.model_repository.backends import ENSEMBLE, chosen_backend
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.lint_onnx import review_graph
from tritonproof.model_repository.onnx_graph import graph_file
from tritonproof.tensors import DYNAMIC, TensorInfo
from tritonproof.triton.config_fields import Conflict, backend_dims, names_of
from tritonproof.triton.model import ensemble_steps, signature_of
from tritonproof.triton.onnx_completion import sides_to_complete


def ensemble_conflicts(config: Config, folder: ModelFolder) -> Iterator[Conflict]:
    """Find what Triton refuses in an ensemble. Any other model has nothing to find."""
    if config.get("platform") != ENSEMBLE:
        if "ensemble_scheduling" in config:
            yield Conflict("ensemble_scheduling needs its platform", 'Set platform: "ensemble"')
        return
    for field in ("instance_group", "optimization", "model_warmup"):
        if field in config:
            yield Conflict(f"an ensemble cannot have {field}", "Move it to the steps' own configs")
    if steps := ensemble_steps(config):
        yield from _flow_conflicts(config, steps)
        yield from _wiring_conflicts(config, steps, folder)
    else:
        yield Conflict("the ensemble has no steps", "Add ensemble_scheduling")


def _wiring_conflicts(
    config: Config, steps: list[Config], folder: ModelFolder
) -> Iterator[Conflict]:
    # The steps see the ensemble's own tensors after any reshape.
    reshaped = {
        side: [entry | {"dims": backend_dims(entry)} for entry in config.get(side, [])]
        for side in ("input", "output")
    }
    signature = signature_of(config | reshaped)
    uses: dict[str, list[tuple[str, TensorInfo, bool]]] = {}
    for info in (*signature.inputs, *signature.outputs):
        uses[info.name] = [("the ensemble", info, bool(signature.max_batch_size))]
    for step in steps:
        yield from _step_conflicts(step, signature.max_batch_size, folder, uses)
    for tensor, [(first_owner, first, first_batched), *others] in uses.items():
        for owner, info, batched in others:
            if not _agree(first, info, first_batched != batched):
                yield Conflict(
                    f"'{tensor}' is {first.datatype} {list(first.shape)} in {first_owner} and "
                    f"{info.datatype} {list(info.shape)} in {owner}",
                    "Give both the same type and dims",
                )


def _agree(one: TensorInfo, other: TensorInfo, only_one_batched: bool) -> bool:
    def same(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
        return len(left) == len(right) and all(
            DYNAMIC in pair or pair[0] == pair[1] for pair in zip(left, right, strict=True)
        )

    # Between a model that batches and one that does not, Triton accepts either reading of dims.
    shifted = only_one_batched and (
        same(one.shape[1:], other.shape) or same(one.shape, other.shape[1:])
    )
    return one.datatype == other.datatype and (same(one.shape, other.shape) or shifted)


def _flow_conflicts(config: Config, steps: list[Config]) -> Iterator[Conflict]:
    for step in steps:
        for field in (field for field in ("input_map", "output_map") if not step.get(field)):
            yield Conflict(f"the step '{step.get('model_name')}' has no {field}", "Add one")
    inputs = names_of(config, "input")
    made = [*inputs, *(name for step in steps for name in step.get("output_map", {}).values())]
    read = {name for step in steps for name in step.get("input_map", {}).values()}
    wanted = read | set(names_of(config, "output"))
    for name in sorted({name for name in made if made.count(name) > 1}):
        yield Conflict(f"'{name}' is produced twice", "Give each output_map value its own name")
    for name in sorted(wanted - set(made)):
        yield Conflict(f"nothing produces '{name}'", did_you_mean(name, made).rstrip("."))
    for name in sorted(set(inputs) - read):
        yield Conflict(f"no step reads the input '{name}'", "Map it to a step, or remove it")
    for name in sorted(set(made) - wanted - set(inputs)):
        problem = f"'{name}' is produced, but is no output and no step reads it"
        yield Conflict(problem, "Remove it from the output_map")

    ready = set(inputs) | (wanted - set(made))
    waiting = list(steps)
    while runnable := [s for s in waiting if set(s.get("input_map", {}).values()) <= ready]:
        ready |= {name for step in runnable for name in step.get("output_map", {}).values()}
        waiting = [step for step in waiting if step not in runnable]
    if waiting:
        name = waiting[0].get("model_name")
        yield Conflict(f"the step '{name}' waits on its own output", "Break the cycle")


def _completed_config(member: ModelFolder) -> Config:
    config = member.config()
    if chosen_backend(config, member) != "onnxruntime" or not sides_to_complete(config):
        return config
    version = member.version_path(member.current_version() or 1)
    return review_graph(graph_file(version, config), config).config


def _step_conflicts(
    step: Config,
    max_batch_size: int,
    ensemble: ModelFolder,
    uses: dict[str, list[tuple[str, TensorInfo, bool]]],
) -> Iterator[Conflict]:
    name = step.get("model_name", "")
    if name not in model_names(ensemble.root):
        yield Conflict(f"the step '{name}' is not in the repository", "Add it, or mend the name")
        return
    member = ModelFolder(ensemble.root, name)
    version = int(step.get("model_version", -1))
    if version != -1 and version not in member.served_versions():
        yield Conflict(
            f"the step '{name}' asks for version {version}, which that model does not serve",
            "Use model_version -1, or change that model's version_policy",
        )
    signature = signature_of(_completed_config(member))
    if 0 < signature.max_batch_size < max_batch_size:
        yield Conflict(
            f"the step '{name}' takes {signature.max_batch_size} rows, "
            f"and the ensemble {max_batch_size}",
            "Lower the ensemble's max_batch_size",
        )
    for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
        declared = {info.name: info for info in tensors}
        mapping = step.get(f"{side}_map", {})
        # With none declared, the backend completes them from a file that lint cannot read.
        if not declared:
            continue
        for key, tensor in mapping.items():
            if key in declared:
                use = (f"step {name}", declared[key], bool(signature.max_batch_size))
                uses.setdefault(tensor, []).append(use)
            else:
                hint = did_you_mean(key, declared).rstrip(".")
                yield Conflict(f"'{key}' is no {side} of the step {name}", hint)
    for info in signature.inputs:
        if not info.optional and info.name not in step.get("input_map", {}):
            yield Conflict(f"the step '{name}' gets no {info.name}", "Add it to the input_map")
