"""Find the TorchScript files behind a served model, and run them in process."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.backends import pytorch
from tritonproof.backends.refusal import Refusal, Unsupported
from tritonproof.constants.python_source import MAX_SOURCE_BYTES, constants_in, parsed
from tritonproof.core.artifact import Artifact
from tritonproof.core.constants import Constant, Rank
from tritonproof.errors import LoadRefused, RequestFailed, SignatureMismatch
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.torch_files import is_torchscript
from tritonproof.tensors import DYNAMIC, Arrays, Signature, TensorInfo, numpy_type

_TRIAL_SIZE = 8


@dataclass(frozen=True)
class TorchScriptArtifact(Artifact):
    """A file that `torch.jit.save` wrote. It declares no types or shapes."""

    runtime = "TorchScript"
    library = "torch"
    is_program = True

    path: Path

    def load(self, like: Signature) -> "_ScriptRunner":
        try:
            script = pytorch.Script(self.path)
        except (Refusal, Unsupported) as error:
            raise LoadRefused(str(error)) from error
        runner = _ScriptRunner(script, like)
        return runner if self.whole or not like.inputs else runner.as_it_answers()

    def constants(self) -> list[Constant]:
        """The archive holds its code as Python source. Most numbers there are layers' sizes."""
        with zipfile.ZipFile(self.path) as archive:
            sources = [
                archive.read(entry)
                for entry in archive.infolist()
                if entry.filename.endswith(".py")
                and "/torch/nn/" not in entry.filename
                and entry.file_size <= MAX_SOURCE_BYTES
            ]
        trees = {str(n): tree for n, tree in enumerate(map(parsed, sources)) if tree}
        deciding = (each for each in constants_in(trees) if each.rank == Rank.DECIDING)
        return [replace(each, file=self.label, line=None) for each in deciding]


@dataclass(frozen=True)
class _ScriptRunner:
    """Passes tensors to `forward` and names its results, by the rules of Triton's backend."""

    script: pytorch.Script
    signature: Signature

    def run(self, inputs: Arrays) -> Arrays:
        names = [info.name for info in self.signature.inputs if info.name in inputs]
        try:
            result = self._named(self.script.call(names, inputs))
            return {name: pytorch.as_array(value) for name, value in result.items()}
        except (ValueError, TypeError, IndexError) as error:
            raise RequestFailed(str(error)) from error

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
        return all(info.name in self.script.arguments for info in self.signature.inputs)

    def _named(self, result: Any) -> dict[str, Any]:
        if isinstance(result, dict):
            return result
        is_one = hasattr(result, "numpy") or all(isinstance(each, str) for each in result)
        values = [result] if is_one else result
        places = pytorch.places([info.name for info in self.signature.outputs])
        return {name: values[place] for name, place in places.items()}


def torchscript_artifacts(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every TorchScript file that the model, or one of its steps, may be running."""
    for member, number in members(folder, version):
        config = member.config()
        place = member.version_path(number or 0)
        is_native = chosen_backend(config, member) == "pytorch"
        # A Python model often wraps a file that lies beside its script.
        files = [place / pytorch.file_name(config)] if is_native else sorted(place.glob("*.pt"))
        for file in filter(is_torchscript, files):
            label = file.relative_to(folder.root).as_posix()
            yield TorchScriptArtifact(label, member.name, is_native and member == folder, file)


def _ones(info: TensorInfo) -> Any:
    shape = [_TRIAL_SIZE if size == DYNAMIC else size for size in info.shape]
    return np.ones(shape, numpy_type(info.datatype))
