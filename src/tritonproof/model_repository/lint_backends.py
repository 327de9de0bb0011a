"""Hold a config against a TorchScript, OpenVINO or tree model's file, as its backend would."""

import ast
import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tritonproof.backends import libraries, openvino, pytorch
from tritonproof.backends.refusal import Refusal, Unsupported
from tritonproof.errors import EnvironmentProblem, first_line
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.lint_onnx import GraphReview
from tritonproof.models.torch_files import is_torchscript
from tritonproof.triton.config_fields import Conflict, errors_among
from tritonproof.triton.onnx_completion import DEFAULT_MAX_BATCH_SIZE


def review_file(backend: str, path: Path, config: Config) -> GraphReview:
    """Check a model's file and its config. No code of the model is run."""
    rules = libraries.BACKENDS[backend]
    is_other_format = config.get("platform") == "torch_aoti" or not path.exists()
    if is_other_format:
        return GraphReview(config)
    review = GraphReview(config, in_config=list(rules.conflicts(config)))
    if errors_among(iter(review.in_config)):
        return review
    try:
        if rules is pytorch:
            review.in_config += _script_conflicts(path, config)
            return review
        libraries.imported(rules.LIBRARY)
        if rules is openvino:
            review.config = openvino.completed(path, config, DEFAULT_MAX_BATCH_SIZE)
        rules.Model(path, review.config)
    except Refusal as refusal:
        (review.in_file if refusal.blames_file else review.in_config).append(refusal.conflict)
    except Unsupported:
        pass
    except EnvironmentProblem as error:
        fix = f"Install {rules.LIBRARY}, and lint it again"
        review.in_file.append(Conflict(f"it was not opened ({first_line(error)})", fix, "warning"))
    return review


def _script_conflicts(path: Path, config: Config) -> Iterator[Conflict]:
    if not is_torchscript(path):
        fix = "Save it with torch.jit.save, and not torch.save; fetch it if it is a Git LFS pointer"
        raise Refusal("it is no TorchScript file", fix, blames_file=True)
    arguments = _forward_arguments(path)
    if arguments is not None:
        yield from pytorch.argument_conflicts(config, arguments)


def _forward_arguments(path: Path) -> dict[str, str] | None:
    """Read them from the archive's source text, since loading a file runs its code."""
    try:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            operations = pickletools.genops(archive.read(f"{root}/data.pkl"))
            top = next(str(value) for code, value, _ in operations if code.name == "GLOBAL")
            module, _, name = top.partition(" ")
            source = archive.read(f"{root}/code/{module.replace('.', '/')}.py").decode()
        # A submodule may be called "0", so the text as a whole is no Python.
        body = source.partition(f"class {name}(Module):")[2].partition("\nclass ")[0]
        header = re.search(r"def forward\(.*?\) -> ", body, re.DOTALL)
        function = ast.parse(f"{header[0]}None: pass").body[0] if header else None
    except (KeyError, ValueError, StopIteration, SyntaxError, zipfile.BadZipFile):
        return None
    if not isinstance(function, ast.FunctionDef):
        return None
    return {
        each.arg: ast.unparse(each.annotation) if each.annotation else "Tensor"
        for each in function.args.args[1:]
    }
