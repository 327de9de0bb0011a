"""Find the TorchScript files behind a served model, and run them in process."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.core.artifact import Artifact
from tritonproof.errors import LoadRefused, RequestFailed, SignatureMismatch, first_line
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.torch_files import is_torchscript
from tritonproof.tensors import DYNAMIC, Arrays, Signature, TensorInfo, numpy_type

# Triton's PyTorch backend reads a tensor's place from a name such as INPUT__1.
_PLACE = re.compile(r"__(\d+)$")
_TRIAL_SIZE = 8


@dataclass(frozen=True)
class TorchScriptArtifact(Artifact):
    """A file that `torch.jit.save` wrote. It declares no types or shapes."""

    runtime = "TorchScript"
    library = "torch"
    is_program = True

    path: Path

    def load(self, like: Signature) -> "_ScriptRunner":
        import torch

        try:
            with warnings.catch_warnings(action="ignore"):
                module = torch.jit.load(self.path, map_location="cpu").eval()
        except (RuntimeError, ValueError) as error:
            raise LoadRefused(first_line(error)) from error
        if not hasattr(module, "forward"):
            raise LoadRefused("it has no method 'forward'")
        runner = _ScriptRunner(module, like)
        return runner if self.whole or not like.inputs else runner.as_it_answers()


@dataclass(frozen=True)
class _ScriptRunner:
    """Passes tensors to `forward` and names its results, by the rules of Triton's backend."""

    module: Any
    signature: Signature

    def run(self, inputs: Arrays) -> Arrays:
        import torch

        names = [info.name for info in self.signature.inputs if info.name in inputs]
        try:
            tensors = {name: torch.tensor(inputs[name]) for name in names}
            with torch.no_grad():
                if self._takes_by_name:
                    result = self.module(**tensors)
                else:
                    result = self.module(*(tensors[name] for name in _in_place_order(names)))
            return {name: tensor.numpy() for name, tensor in self._named(result).items()}
        except (RuntimeError, TypeError, IndexError, AttributeError, torch.jit.Error) as error:
            # The cause comes after the script's own traceback.
            raise RequestFailed(str(error).strip().rpartition("\n")[2]) from error

    def as_it_answers(self) -> "_ScriptRunner":
        """Try a file that a script wraps, which need not take or give what the script does."""
        if len(self.signature.inputs) > 1 and not self._takes_by_name:
            raise SignatureMismatch("its arguments have other names than the inputs", "export")
        trial = {info.name: _ones(info) for info in self.signature.inputs}
        try:
            given = self.run(trial)
        except RequestFailed as error:
            raise SignatureMismatch(f"it does not take the inputs: {error}", "export") from error
        outputs = tuple(
            replace(info, shape=(DYNAMIC,) * given[info.name].ndim)
            for info in self.signature.outputs
            if info.name in given
        )
        return replace(self, signature=replace(self.signature, outputs=outputs))

    @property
    def _takes_by_name(self) -> bool:
        arguments = {argument.name for argument in self.module.forward.schema.arguments}
        return all(info.name in arguments for info in self.signature.inputs)

    def _named(self, result: Any) -> dict[str, Any]:
        if isinstance(result, dict):
            return result
        values = result if isinstance(result, tuple | list) else [result]
        names = [info.name for info in self.signature.outputs]
        return {name: values[_place_of(name, names)] for name in names}


def torchscript_artifacts(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every TorchScript file that the model, or one of its steps, may be running."""
    for member, number in members(folder, version):
        config = member.config()
        place = member.version_path(number or 0)
        is_native = (
            config.get("backend") == "pytorch" or config.get("platform") == "pytorch_libtorch"
        )
        if is_native:
            files = [place / (config.get("default_model_filename") or "model.pt")]
        else:
            # A Python model often wraps a file that lies beside its script.
            files = sorted(place.glob("*.pt"))
        for file in filter(is_torchscript, files):
            label = file.relative_to(folder.root).as_posix()
            yield TorchScriptArtifact(label, member.name, is_native and member == folder, file)


def _place_of(name: str, names: Sequence[str]) -> int:
    match = _PLACE.search(name)
    return int(match[1]) if match else names.index(name)


def _in_place_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: _place_of(name, names))


def _ones(info: TensorInfo) -> Any:
    shape = [_TRIAL_SIZE if size == DYNAMIC else size for size in info.shape]
    return np.ones(shape, numpy_type(info.datatype))
