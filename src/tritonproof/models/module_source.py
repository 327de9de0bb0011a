"""Get a user's plain torch module and its example inputs, from a factory, a file or Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from inspect import signature
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, first_line
from tritonproof.models.torch_files import is_torch_file, load_torch_file
from tritonproof.models.user_code import UserCode
from tritonproof.spec import Spec
from tritonproof.spec.loading import factory_parts
from tritonproof.tensors import Arrays


@dataclass
class ModuleSource:
    """A plain torch module with its example inputs. It stands where a Checkpoint would."""

    module: Any
    # None until a spec's file supplies them.
    example_inputs: Any
    label: str
    warnings: list[str] = field(default_factory=list)
    revision: None = None
    # Its code may change with no file that we could hash, so nothing of it is ever cached.
    identity: None = None
    caveat: None = None
    # Its own imports, unless the caller gave the object.
    code: UserCode | None = None

    @classmethod
    def load(cls, spec: Spec, folders: Sequence[Path] = ()) -> "ModuleSource":
        """Call the spec's factory, which may return any callable, or load its torch file.

        `folders` are where its imports are found, in place of its own and the current one.
        """
        code = code_of(spec, folders)
        if factory_parts(spec.model):
            module, inputs = _call_factory(spec, code)
        else:
            module, inputs = load_torch_file(Path(str(spec.model)), spec.trust_remote_code, code)
        return cls(module, inputs, str(spec.model), code=code)

    @classmethod
    def load_torch(cls, spec: Spec) -> "ModuleSource":
        """Do the same, where only a torch module will do."""
        import torch

        source = cls.load(spec)
        if not isinstance(source.module, torch.nn.Module):
            kind = type(source.module).__name__
            raise spec.mistake("model", f"{spec.model} returned a {kind}. Return a torch module.")
        return source

    def arrays(self, spec: Spec) -> tuple[Arrays, bool]:
        """Return the example inputs by name, and whether the module takes them by position."""
        given = read_arrays(spec.example_inputs) if spec.example_inputs else self.example_inputs
        if given is None:
            raise InputError(
                f"{self.label} needs example inputs. Give 'example_inputs', as an .npz file or as "
                "tensors, or have the factory return (module, inputs)."
            )
        if isinstance(given, Mapping) and list(given) == [f"arr_{n}" for n in range(len(given))]:
            given = list(given.values())
        return _named_arrays(given, self.module), not isinstance(given, Mapping)


def is_program(model: str | None) -> bool:
    """Say whether a model's name is that of a factory or of a file that torch saved."""
    return bool(factory_parts(model)) or is_torch_file(model)


def program_file(model: str) -> Path | None:
    """Return the file that a factory or a saved model is in, or None for `package.module`."""
    where = (factory_parts(model) or [model])[0]
    if not (where.endswith(".py") or is_torch_file(model)):
        return None
    return Path(where).parent.resolve() / Path(where).name


def code_of(spec: Spec, folders: Sequence[Path] = ()) -> UserCode:
    """Return the imports of the spec's factory or pickle. `folders` replace the usual ones."""
    home = (program_file(str(spec.model)) or Path(spec.origin.path or "spec")).parent
    return UserCode.of(str(spec.model), folders or [home.resolve(), Path.cwd()])


def _call_factory(spec: Spec, code: UserCode) -> tuple[Any, Any]:
    """Call the factory with the weights seed. Returns what it made, and any example inputs."""
    import torch

    where, name = factory_parts(spec.model) or ("", "")
    try:
        with code.running(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(spec.weights_seed)
            module = code.execute(Path(where)) if where.endswith(".py") else import_module(where)
            made = attrgetter(name)(module)()
            model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
            if isinstance(model, torch.nn.Module):
                model.eval()
    except Exception as error:  # It is the user's code.
        raise spec.mistake(
            "model",
            f"Calling {spec.model} failed: {type(error).__name__}: {first_line(error)}. It must "
            "take no arguments, and return a torch module or, for a reference, any callable.",
        ) from error
    return model, inputs


def _named_arrays(given: Any, module: Any) -> Arrays:
    """Return the inputs as arrays. Those with no names take `forward`'s, in order."""
    if schema := getattr(module.forward, "schema", None):
        names = [argument.name for argument in schema.arguments[1:]]
    else:
        parameters = signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not isinstance(given, Mapping):
        values = list(given) if isinstance(given, tuple | list) else [given]
        names += [f"input_{number}" for number in range(len(names), len(values))]
        given = dict(zip(names, values, strict=False))
    return checked_inputs(given)


def checked_inputs(given: Mapping[Any, Any]) -> Arrays:
    """Return example inputs as arrays of numbers, which all have the same rows."""
    arrays = {str(name): _as_array(name, value) for name, value in given.items()}
    rows = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(rows.values())) != 1 or not all(
        array.size and array.ndim for array in arrays.values()
    ):
        raise InputError(
            f"Every input needs the same number of rows on its first axis, and these have {rows}."
        )
    return arrays


def _as_array(name: object, value: Any) -> Any:
    if hasattr(value, "detach"):
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise InputError(f"The input '{name}' holds {array.dtype}. Give tensors of numbers.")
    return array.astype(np.float32) if array.dtype.kind == "f" else array
