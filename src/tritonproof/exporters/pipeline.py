"""Turn a spec's pipeline into stages of a model's layers, or say what does not add up."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from tritonproof.errors import did_you_mean
from tritonproof.reports.wording import counted
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.model_task import ModelTask

# For int8 this is the size before quantising, which leaves some weights as they are.
_BYTES = {"fp16": 2}


@dataclass(frozen=True)
class StagePlan:
    """How a model's layers and weights are shared out among stages."""

    spec: Spec
    # The path of the module that lists the layers. None for a model in one piece.
    stack: str | None = None
    layers: tuple[int, ...] = ()
    # Parameter counts: what comes before the layers, each layer, and what comes after.
    weights: tuple[int, ...] = ()

    @property
    def is_staged(self) -> bool:
        return len(self.layers) > 1

    @property
    def count(self) -> int:
        return max(len(self.layers), 1)

    @cached_property
    def ends(self) -> list[int]:
        """The number of layers that have run when each stage ends."""
        return list(accumulate(self.layers))

    @property
    def devices(self) -> list[str | None]:
        given: list[str | None] = list(self.spec.pipeline.devices) or [None]
        return given * self.count if len(given) == 1 else given

    @property
    def device_iterations(self) -> int:
        return self.spec.pipeline.device_iterations or self.count

    @property
    def rows_per_call(self) -> int:
        pipeline = self.spec.pipeline
        return pipeline.micro_batch * self.device_iterations * pipeline.replication

    @property
    def ipus(self) -> int:
        return self.count * self.spec.pipeline.replication

    @property
    def reserved_ipus(self) -> int:
        """The size of the device that holds the plan. A device has a power of two of IPUs."""
        return 1 << (self.ipus - 1).bit_length()

    @property
    def cut_settings(self) -> dict[str, Any]:
        return {"stack": self.stack, "layers": self.layers} if self.is_staged else {}

    def stages(self) -> Iterator[dict[str, Any]]:
        """Describe each stage: its layers, what it holds, and the size of its weights."""
        width = _BYTES.get(standard_of(self.spec).precision().name, 4)
        if not self.layers:
            yield {
                "stage": 1,
                "layers": None,
                "holds": "the whole model",
                "bytes": self.weights[0] * width,
            }
            return
        first, *each, last = self.weights
        for number, (size, end) in enumerate(zip(self.layers, self.ends, strict=True), 1):
            parts = {"embeddings": first} if number == 1 else {}
            if size:
                span = f"layer {end - 1}" if size == 1 else f"layers {end - size}-{end - 1}"
                parts[span] = sum(each[end - size : end])
            if number == self.count:
                parts["head"] = last
            yield {
                "stage": number,
                "layers": size,
                "holds": ", ".join(parts),
                "bytes": sum(parts.values()) * width,
            }


def plan_for(spec: Spec, task: ModelTask, always: bool = False) -> StagePlan:
    """Return the stages of the task's model, without reading its weights.

    A model in one piece need not have layers that can be found, unless `always` is set.
    """
    pipeline = spec.pipeline
    skeleton = task.skeleton()
    plan = StagePlan(spec, weights=(sum(each.numel() for each in skeleton.parameters()),))
    if pipeline.is_staged or always:
        stack = _find_stack(skeleton, spec)
        weights = _weights(skeleton, stack)
        plan = StagePlan(spec, stack, _layers(spec, weights), weights)
        _check_embedding(spec, skeleton)
    for key in ("devices", "memory_proportions"):
        if (given := len(getattr(pipeline, key))) not in (0, 1, plan.count):
            raise spec.mistake(
                f"pipeline.{key}",
                f"'{key}' has {given} entries, and the plan {counted(plan.count, 'stage')}. "
                "Give one for each stage, or one for all.",
            )
    if plan.device_iterations < plan.count:
        raise spec.mistake(
            "pipeline.device_iterations",
            f"a pipeline of {plan.count} stages needs at least {plan.count} device iterations "
            f"to fill, and {plan.device_iterations} < {plan.count}. Raise them, or use fewer "
            "stages.",
        )
    return plan


def _find_stack(skeleton: Any, spec: Spec) -> str:
    import torch

    lists = {
        name: module
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) and len(module)
    }
    if wanted := spec.pipeline.layers:
        # A task may hold the user's model inside a wrapper of its own.
        matches = [name for name in lists if wanted in (name, name.partition(".")[2])]
        if not matches:
            hint = did_you_mean(wanted, [name for name in lists if name.count(".") < 4][:20])
            raise spec.mistake("pipeline.layers", f"'{wanted}' is no list of layers. {hint}")
        return matches[0]
    depth = next((m.config for m in skeleton.modules() if hasattr(m, "config")), None)
    depth = getattr(depth, "num_hidden_layers", None)
    found = [name for name, module in lists.items() if len(module) == depth]
    found = [name for name in found if isinstance(lists[name], torch.nn.ModuleList)]
    found = [name for name in found if not any(name.startswith(f"{other}.") for other in found)]
    if len(found) != 1:
        raise spec.mistake(
            "pipeline",
            "Cannot tell which layers to cut between. Name their list under 'pipeline.layers', "
            f"such as: {', '.join(list(found or lists)[:5]) or 'a torch.nn.ModuleList'}.",
        )
    return found[0]


def _weights(skeleton: Any, stack: str) -> tuple[int, ...]:
    counts = [0] * (len(skeleton.get_submodule(stack)) + 2)
    names = [name for name, _ in skeleton.get_submodule(stack).named_children()]
    place = 0
    # A tied weight counts twice, since two stages each need a copy.
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        if name.startswith(f"{stack}."):
            place = 1 + names.index(name.removeprefix(f"{stack}.").partition(".")[0])
        elif place:
            place = len(counts) - 1
        counts[place] += parameter.numel()
    return tuple(counts)


def _layers(spec: Spec, weights: tuple[int, ...]) -> tuple[int, ...]:
    pipeline = spec.pipeline
    depth = len(weights) - 2
    layers = pipeline.stages or (pipeline.stage_count or 1,)

    def refuse(problem: str) -> Exception:
        return spec.mistake("pipeline.stages", f"{problem}. Change the stages.")

    if len(layers) == 1:
        if not 1 <= layers[0] <= depth:
            raise refuse(f"{depth} layers make 1 to {depth} stages, not {layers[0]}")
        layers = _balanced(weights, layers[0])
    if sum(layers) != depth:
        total = " + ".join(map(str, layers))
        raise refuse(f"The stages hold {total} = {sum(layers)} layers, and the model has {depth}")
    if 0 in layers[1:-1]:
        raise refuse(f"Stage {layers.index(0, 1) + 1} is empty; only the first and last may be")
    if pipeline.stage_count not in (None, len(layers)):
        raise refuse(f"There are {len(layers)} stages for {pipeline.stage_count} IPUs in a replica")
    return layers


def _balanced(weights: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Share the layers evenly, since time follows them. Any extra go to the lightest stages."""
    each, extra = divmod(len(weights) - 2, count)
    besides = [0] * count
    besides[0] += weights[0]
    besides[-1] += weights[-1]
    lightest = sorted(range(count), key=lambda stage: (besides[stage], -stage))[:extra]
    return tuple(each + 1 if stage in lightest else each for stage in range(count))


def _check_embedding(spec: Spec, skeleton: Any) -> None:
    factor = spec.pipeline.embedding_serialization
    size = getattr(getattr(skeleton, "config", None), "vocab_size", None)
    if factor > 1 and (not size or size % factor):
        sums = size and f"{size:,} = {factor} × {size // factor:,} + {size % factor}"
        fitting = ", ".join(str(n) for n in range(1, 65) if not (size or 1) % n)
        raise spec.mistake(
            "pipeline.embedding_serialization",
            f"the factor must divide the vocabulary, and {sums or 'this model has none'}. "
            f"Choose from: {fitting}.",
        )
