"""Get a user's plain torch module and its example inputs, from a factory, a file or Python."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module, util
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, first_line
from tritonproof.models.torch_files import load_torch_file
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

    @classmethod
    def from_factory(cls, spec: Spec) -> "ModuleSource":
        """Call the spec's factory, which must return a torch module."""
        import torch

        module, inputs = call_factory(spec)
        if not isinstance(module, torch.nn.Module):
            raise spec.mistake(
                "model", f"{spec.model} returned a {type(module).__name__}. Return a torch module."
            )
        return cls(module.eval(), inputs, str(spec.model))

    @classmethod
    def from_file(cls, spec: Spec) -> "ModuleSource":
        """Load the module that the spec's file holds."""
        module, inputs = load_torch_file(Path(str(spec.model)), spec.trust_remote_code)
        return cls(module, inputs, str(spec.model))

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


def call_factory(spec: Spec) -> tuple[Any, Any]:
    """Import the spec's factory, and call it with the weights seed.

    Returns what it made, and any example inputs that came with that.
    """
    import torch

    where, name = factory_parts(spec.model) or ("", "")
    folder = Path(where).parent if where.endswith(".py") else Path(spec.origin.path or "x").parent
    try:
        with _importing_from(folder), torch.random.fork_rng(devices=[]):
            torch.manual_seed(spec.weights_seed)
            made = reduce(getattr, name.split("."), _imported(where))()
    except Exception as error:  # It is the user's code.
        raise spec.mistake(
            "model",
            f"Calling {spec.model} failed: {type(error).__name__}: {first_line(error)}. It must "
            "take no arguments, and return a torch module or, for a reference, any callable.",
        ) from error
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)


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


def _imported(where: str) -> Any:
    if not where.endswith(".py"):
        return import_module(where)
    found = util.spec_from_file_location(f"tritonproof_factory_{Path(where).stem}", where)
    assert found
    module = sys.modules[found.name] = util.module_from_spec(found)
    # Compiled from the text, since cached bytecode can outlive a quick edit.
    exec(compile(Path(where).read_bytes(), where, "exec"), vars(module))
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    added = [str(folder.absolute()), str(Path.cwd())]
    sys.path[:0] = added
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)
