"""The functions of a `--codec` file, and the errors that blame them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, first_line
from tritonproof.models.user_code import UserCode


@dataclass(frozen=True)
class UserCodec:
    """The functions in a `--codec` file."""

    path: Path
    code: UserCode
    encode: Callable[..., Any] | None
    decode: Callable[..., Any] | None

    @classmethod
    def load(cls, path: Path) -> "UserCodec":
        """Run the file, or raise InputError."""
        if not path.is_file():
            raise InputError(f"The codec {path} does not exist. Check the path.")
        code = UserCode.of(str(path.absolute()), [path.absolute().parent])
        try:
            with code.running():
                module = code.execute(path.absolute())
        except Exception as error:  # It is the user's code.
            raise InputError(
                f"Cannot load the codec {path}: {_described(error)}. Mend it."
            ) from error
        codec = cls(path, code, getattr(module, "encode", None), getattr(module, "decode", None))
        if not (callable(codec.encode) or callable(codec.decode)):
            raise InputError(f"The codec {path} defines neither encode nor decode. Add one.")
        return codec

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
        """Call one of the functions with those of the values that it names."""
        names = parameters_of(function)
        given = {name: value for name, value in values.items() if names is None or name in names}
        try:
            with self.code.running():
                result = function(**given)
            if not isinstance(result, Mapping) or not result:
                raise TypeError(f"it must return a dict of values, and gave {result!r:.60}")
        except Exception as error:  # It is the user's code.
            raise self.mistake(f"{function.__name__} failed: {_described(error)}") from error
        return dict(result)

    def outputs_read(self, outputs: Mapping[str, Any], names: Collection[str]) -> set[str]:
        """Return the outputs that `decode` names, or those of `names` that change its result."""
        assert self.decode
        parameters = parameters_of(self.decode)
        if parameters is not None:
            return set(parameters)
        whole = repr(self.call(self.decode, outputs))
        read = set(names)
        for name in names:
            others = {key: value for key, value in outputs.items() if key != name}
            with suppress(InputError):
                if repr(self.call(self.decode, others)) == whole:
                    read.remove(name)
        return read

    def mistake(self, problem: str) -> InputError:
        """Return an error that blames the codec, and not the model."""
        return InputError(f"In the codec {self.path}, {problem}. Mend it.")


def parameters_of(function: Callable[..., Any]) -> dict[str, bool] | None:
    """Return whether each parameter has a default, or None if the function takes any name."""
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return None
    return {each.name: each.default is not each.empty for each in parameters}


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
