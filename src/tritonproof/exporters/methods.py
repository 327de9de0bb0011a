"""Try the known ways to trace a model in turn. Validation still decides whether one was right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tritonproof.errors import ExportFailed
from tritonproof.exporters.onnx_tracing import Tracer
from tritonproof.models.adapter import merge_adapters
from tritonproof.models.longformer import use_dense_windows
from tritonproof.progress import log
from tritonproof.spec import Spec
from tritonproof.tasks.model_task import ModelTask

Graphs = TypeVar("Graphs")
USUAL_METHOD = "torch.export"


@dataclass(frozen=True)
class _Method:
    # Its value of `export_method`, and its name in a report.
    key: str
    name: str
    # The eager graph is plain matrix products, which ONNX Runtime runs fastest.
    attention: str = "eager"
    by_torchscript: bool = False


def traced(
    spec: Spec, task: ModelTask, tracer: Tracer, trace: Callable[[Tracer, Any], Graphs]
) -> tuple[Graphs, str]:
    """Return what `trace` makes of the task's model by the first way that works, and its name."""
    failures: list[tuple[str, ExportFailed]] = []
    methods = list(_methods(spec, task))
    if spec.export_method:
        keys = ", ".join(method.key for method in methods)
        methods = [method for method in methods if method.key == spec.export_method]
        if not methods:
            raise spec.mistake("export_method", f"this model can be exported only by {keys}.")
    for method in methods:
        if failures:
            log.info("That did not export. Trying %s", method.name)
        module = merge_adapters(task.take(method.attention, tracer.precision))
        changes = [name for name, change in _CHANGES.items() if change(module)]
        try:
            graphs = trace(tracer.with_torchscript() if method.by_torchscript else tracer, module)
        except ExportFailed as error:
            failures.append((method.name, error))
        else:
            return graphs, " and ".join([method.name, *changes])
    (_, first), *others = failures
    if others:
        advice = f"It fails with {' and with '.join(name for name, _ in others)} too."
    else:
        advice = "Look for a branch on a tensor's values, and write it with torch.where."
    raise ExportFailed(f"{first} {advice}") from first


def load_for_tracing(spec: Spec, task: ModelTask, precision: str) -> None:
    """Load the model as `traced` will first want it, which shows early if its weights are bad."""
    task.load_ahead("sdpa" if spec.export_method == "sdpa" else _Method.attention, precision)


def methods_after(used: str, spec: Spec, task: ModelTask) -> list[str]:
    """List the ways that come after the one which `traced` has named, as `export_method` does."""
    methods = list(_methods(spec, task))
    names = [method.name for method in methods]
    name = used.partition(" and ")[0]
    return [method.key for method in methods[names.index(name) + 1 :]] if name in names else []


def _methods(spec: Spec, task: ModelTask) -> Iterator[_Method]:
    import torch

    script = _Method("torchscript", "the TorchScript tracer", by_torchscript=True)
    skeleton = task.skeleton()
    if any(isinstance(module, torch.jit.ScriptModule) for module in skeleton.modules()):
        yield script
        return
    yield _Method(USUAL_METHOD, USUAL_METHOD)
    if not task.has_attention_kernels:
        # That tracer freezes a branch on values without a word, and a user's module may have one.
        return
    has_sdpa = any(getattr(module, "_supports_sdpa", False) for module in skeleton.modules())
    if has_sdpa and not spec.attention:
        yield _Method("sdpa", f"{USUAL_METHOD} with sdpa attention", "sdpa")
    # It keeps no module names, by which stages are cut.
    if not spec.pipeline.is_staged:
        yield script


def _use_batched_experts(module: Any) -> bool:
    """The other ways to run a mixture of experts loop over those that the tokens happen to pick."""
    models = [each for each in module.modules() if hasattr(each, "set_experts_implementation")]
    mixtures = [model for model in models if model._can_set_experts_implementation()]
    for model in mixtures:
        model.set_experts_implementation("batched_mm")
    return bool(mixtures)


# Each changes how a model computes and not what, and says whether it applied.
_CHANGES: dict[str, Callable[[Any], bool]] = {
    "batched experts": _use_batched_experts,
    "dense windows": use_dense_windows,
}
