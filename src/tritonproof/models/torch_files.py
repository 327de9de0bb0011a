"""Load a torch module from one file: TorchScript, `torch.export`'s, or a pickle that is trusted."""

import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, first_line
from tritonproof.models.user_code import UserCode, running

_SUFFIXES = (".pt", ".pth", ".ts", ".torchscript", ".pt2", ".ckpt")
# In an exported program, the names of the parts that hold plain tensors start so.
_TENSORS = ("weight_", "tensor_")


def is_torch_file(source: str | None) -> bool:
    """Say whether a model's name is that of a file which torch saved."""
    return (source or "").lower().endswith(_SUFFIXES) and not Path(source or "").is_dir()


def is_torchscript(path: Path) -> bool:
    """Say whether a file is one that `torch.jit.save` wrote."""
    return _has_part(path, "constants.pkl")


def _has_part(path: Path, part: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{part}") for name in archive.namelist())


def load_torch_file(path: Path, trusted: bool, code: UserCode) -> tuple[Any, Any]:
    """Return the file's module in eval mode, and any example inputs that it holds.

    A pickle can run any code as it is read, so one is opened only if it is `trusted`. Its
    classes are then imported as part of `code`.
    """
    import torch

    if not path.is_file():
        raise InputError(f"The model {path} does not exist. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore"), running(code if trusted else None):
            if is_torchscript(path):
                return torch.jit.load(path, map_location="cpu").eval(), None
            if _has_part(path, "archive_format"):
                return _exported_program(path, trusted)
            loaded = torch.load(path, map_location="cpu", weights_only=not trusted)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(
            f"{path} needs the module '{error.name}'. Install it, or put it beside the file."
        ) from error
    except Exception as error:  # Each format has errors of its own.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise _untrusted(path) from error
        cause = "torch cannot read it" if "eights only" in str(error) else first_line(error)
        raise InputError(f"Cannot load {path}: {cause}. Save it again.") from error
    if not isinstance(loaded, torch.nn.Module):
        raise _only_weights(path)
    return loaded.eval(), None


def _exported_program(path: Path, trusted: bool) -> tuple[Any, Any]:
    import torch

    if not trusted:
        _require_only_tensors(path)
    with path.open("rb") as file:
        program = torch.export.load(file)
    module = program.module(check_guards=False)
    # Its mode was fixed when it was exported, and these two only raise.
    for method in ("train", "eval"):
        vars(module).pop(method, None)
    arguments, keywords = program.example_inputs or ((), {})
    if arguments and keywords:
        return _by_position(module, list(keywords)), (*arguments, *keywords.values())
    return module, keywords or arguments or None


def _by_position(program: Any, keywords: list[str]) -> Any:
    """A program takes its inputs only in the layout that it was exported with."""
    import torch

    class ByPosition(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.program = program

        def forward(self, *tensors: Any) -> Any:
            named = zip(keywords, tensors[-len(keywords) :], strict=True)
            return self.program(*tensors[: -len(keywords)], **dict(named))

    return ByPosition()


def _require_only_tensors(path: Path) -> None:
    """Refuse an archive with a part that torch would unpickle with no restriction."""
    import torch

    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            # torch finds a part by its name in any case.
            name = part.filename.lower()
            if name.endswith("_config.json"):
                entries = json.loads(archive.read(part))["config"].values()
                if any(e["use_pickle"] or not e["path_name"].startswith(_TENSORS) for e in entries):
                    raise _untrusted(path)
            # Where this fails, torch itself would try again with the restriction off.
            elif (name.endswith(".pt") or name.startswith("serialized_")) and (
                content := archive.read(part)
            ):
                torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            elif "/aotinductor/" in name:
                raise InputError(f"{path} holds compiled code. Give what torch.export.save wrote.")


def _untrusted(path: Path) -> InputError:
    return InputError(
        f"{path} holds a pickle, which can run any code with your rights as it is read. If you "
        "trust the file, pass --trust-remote-code."
    )


def _only_weights(path: Path) -> InputError:
    return InputError(
        f"{path} holds weights, and not the model that they belong to. Load them in a factory, "
        "and name that as model.py:build:\n"
        "  def build():\n"
        "      model = MyModel()\n"
        f"      model.load_state_dict(torch.load({str(path)!r}, weights_only=True))\n"
        "      return model, example_inputs"
    )
