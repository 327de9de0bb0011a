"""An ensemble's wiring, held against the configs of its steps."""

from collections.abc import Iterator

from tritonproof.errors import did_you_mean
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.tensors import DYNAMIC, TensorInfo
from tritonproof.triton.graph_contract import Conflict
from tritonproof.triton.model import ensemble_steps, signature_of


def wiring_conflicts(config: Config, folder: ModelFolder) -> Iterator[Conflict]:
    steps = ensemble_steps(config)
    if not steps:
        if config.get("platform") == "ensemble":
            yield Conflict("the ensemble has no steps", "Add ensemble_scheduling")
        return
    yield from _flow_conflicts(config, steps)

    signature = signature_of(config)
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
    inputs = [entry.get("name", "") for entry in config.get("input", [])]
    made = [*inputs, *(name for step in steps for name in step.get("output_map", {}).values())]
    read = {name for step in steps for name in step.get("input_map", {}).values()}
    wanted = read | {entry.get("name", "") for entry in config.get("output", [])}
    for name in sorted({name for name in made if made.count(name) > 1}):
        yield Conflict(f"'{name}' is produced twice", "Give each output_map value its own name")
    for name in sorted(wanted - set(made)):
        yield Conflict(f"nothing produces '{name}'", did_you_mean(name, made).rstrip("."))
    for name in sorted(set(inputs) - read):
        yield Conflict(f"no step reads the input '{name}'", "Map it to a step, or remove it")

    ready, waiting = set(inputs) | (wanted - set(made)), list(steps)
    while runnable := [s for s in waiting if set(s.get("input_map", {}).values()) <= ready]:
        ready |= {name for step in runnable for name in step.get("output_map", {}).values()}
        waiting = [step for step in waiting if step not in runnable]
    if waiting:
        name = waiting[0].get("model_name")
        yield Conflict(f"the step '{name}' waits on its own output", "Break the cycle")


def _step_conflicts(
    step: Config,
    max_batch_size: int,
    ensemble: ModelFolder,
    uses: dict[str, list[tuple[str, TensorInfo, bool]]],
) -> Iterator[Conflict]:
    name, names = step.get("model_name", ""), model_names(ensemble.root)
    if name not in names:
        yield Conflict(f"the step '{name}' is not in the repository", "Add it, or mend the name")
        return
    member = ModelFolder(ensemble.root, name)
    version = int(step.get("model_version", -1))
    if version != -1 and version not in member.served_versions():
        yield Conflict(
            f"the step '{name}' asks for version {version}, which that model does not serve",
            "Use model_version -1, or change that model's version_policy",
        )
    signature = signature_of(member.config())
    if 0 < signature.max_batch_size < max_batch_size:
        yield Conflict(
            f"the step '{name}' takes {signature.max_batch_size} rows, "
            f"and the ensemble {max_batch_size}",
            "Lower the ensemble's max_batch_size",
        )
    for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
        declared, mapping = {info.name: info for info in tensors}, step.get(f"{side}_map", {})
        # With none declared, the server completes them from the model's file.
        for key, tensor in mapping.items() if declared else ():
            if key in declared:
                use = (f"step {name}", declared[key], bool(signature.max_batch_size))
                uses.setdefault(tensor, []).append(use)
            else:
                hint = did_you_mean(key, declared).rstrip(".")
                yield Conflict(f"'{key}' is no {side} of the step {name}", hint)
    for info in signature.inputs:
        if not info.optional and info.name not in step.get("input_map", {}):
            yield Conflict(f"the step '{name}' gets no {info.name}", "Add it to the input_map")
