"""The task's torch model, run in this process, as the reference."""

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import torch

from tritonproof.constants.callables import constants_in_code
from tritonproof.core.constants import Constant, Rank
from tritonproof.core.generation import DecodingRules
from tritonproof.core.precisions import split_fp32_layers
from tritonproof.core.reference import Aim, Bounds, Weight
from tritonproof.models.adapter import as_merged
from tritonproof.models.module_source import ModuleSource
from tritonproof.references.base import Reference
from tritonproof.references.steering import steered_rows
from tritonproof.runners.torch_runner import TorchRunner, require_device
from tritonproof.spec import Spec
from tritonproof.tasks.codec import Random
from tritonproof.tasks.model_task import ModelTask
from tritonproof.tensors import Array, Arrays

# Raise this when a change should make cached outputs out of date.
_REVISION = 5
_LIBRARIES = ("torch", "transformers", "sentence-transformers", "tritonproof")


class TorchReference(Reference):
    """Keeps one copy of the model for each precision, loaded when it is first used."""

    def __init__(self, task: ModelTask, spec: Spec, files: Path | None) -> None:
        super().__init__(task, spec, files)
        require_device(spec.device)
        self._runners: dict[str, TorchRunner] = {}

    def run(self, inputs: Arrays) -> Arrays:
        return self.run_at(inputs, "fp32", 0)

    def run_at(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        return self.torch_runner(precision).run(inputs, draw)

    def torch_runner(self, precision: str) -> TorchRunner:
        """Return the copy of the model at that precision."""
        precision, layers = split_fp32_layers(precision)
        if precision not in self._runners:
            self._runners[precision] = TorchRunner(
                self.task.load_reference, None, precision, self.spec.device
            )
        self._runners[precision].fp32_layers = layers
        return self._runners[precision]

    def inspect_modules(self) -> "TorchModules":
        return TorchModules(self.torch_runner)

    def constants(self) -> list[Constant]:
        """A trace keeps one side of each branch. The module's other numbers are layers' sizes."""
        source = self.task.checkpoint
        if not isinstance(source, ModuleSource):
            return []
        found = constants_in_code(
            source.module, source.code.imported_files() if source.code else ()
        )
        return [each for each in found if each.rank == Rank.DECIDING]

    def text_scorer(self) -> "TorchScorer":
        return TorchScorer(self.torch_runner)

    def second_opinion(self) -> TorchRunner | None:
        """The library's default attention kernel and its eager one differ on fully masked rows."""
        if not self.task.has_attention_kernels or self.spec.attention:
            return None
        eager = TorchRunner(
            partial(self.task.load_reference, "eager"), None, "fp32", self.spec.device
        )
        return self._runners.setdefault("eager", eager)

    @property
    def notes(self) -> list[str]:
        changed = sorted({name for runner in self._runners.values() for name in runner.changed})
        shown = min(changed, key=len, default="")
        note = (
            f"The reference changes itself when it runs ({shown}), so it was reset for each input."
        )
        return [note] if changed else []

    @cached_property
    def cache_key(self) -> object:
        libraries = [version(name) for name in _LIBRARIES]
        identity = self.task.identity
        return identity and [identity, self.task.name, self._hardware(), libraries, _REVISION]

    def release(self, keep: str | None = None) -> None:
        for precision, runner in self._runners.items():
            if precision != keep:
                runner.release()

    def _hardware(self) -> str:
        if self.spec.device == "cpu":
            return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return str(torch.cuda.get_device_name(self.spec.device))


@dataclass(frozen=True)
class TorchModules:
    """Implements `Modules` with hooks on the torch model."""

    runner_at: Callable[[str], TorchRunner]

    def types(self) -> dict[str, str]:
        modules = self.runner_at("fp32").module.named_modules()
        return {name: type(module).__name__ for name, module in modules}

    def weights(self) -> Iterator[Weight]:
        for name, module in as_merged(self.runner_at("fp32").module).named_modules():
            is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1:
                    yield Weight(name, weight.detach().float().cpu().numpy(), is_table)

    def outputs(self, inputs: Arrays, precision: str) -> Arrays:
        return self.runner_at(precision).trace(inputs)

    def inputs(self, inputs: Arrays) -> list[Array]:
        return self.runner_at("fp32").module_inputs(inputs)

    def at_boundaries(self, inputs: Arrays, boundaries: Sequence[str], precision: str) -> Arrays:
        return self.runner_at(precision).tap(inputs, boundaries)

    def steered_rows(
        self, draw: Callable[[int], Arrays], bounds: Bounds, aims: Sequence[Aim], random: Random
    ) -> Arrays:
        return steered_rows(self.runner_at("fp32"), draw, bounds, aims, random)


@dataclass(frozen=True)
class TorchScorer:
    """Implements `TextScorer` with a transformers model."""

    runner_at: Callable[[str], TorchRunner]

    def generate(
        self, rules: DecodingRules, source: Arrays, stops: Callable[[list[int]], bool], count: int
    ) -> Arrays:
        # This imports transformers, which a plain torch module does not need.
        from tritonproof.runners import torch_generator

        return torch_generator.generate(self.runner_at("fp32"), rules, source, stops, count)

    def score(self, rules: DecodingRules, precision: str, draw: int, inputs: Arrays) -> Arrays:
        from tritonproof.runners import torch_generator

        return torch_generator.score(self.runner_at(precision), rules, draw, inputs)
