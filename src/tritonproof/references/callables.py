"""Any Python callable, a scikit-learn estimator or a torch module as the reference."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tritonproof.constants.callables import constants_in_code
from tritonproof.core.constants import Constant
from tritonproof.core.reference import OpaqueReference
from tritonproof.core.sequence_arrays import split_sequences, stack_sequences
from tritonproof.errors import InputError, RequestFailed, did_you_mean, first_line
from tritonproof.models.user_code import UserCode, running
from tritonproof.tensors import Array, Arrays, split_parameters, strings, take_rows

LONE_OUTPUT = "output"


class CallableReference(OpaqueReference):
    """Calls a function with the deployment's inputs as keyword arrays."""

    runtime = "callable"

    def __init__(
        self, function: Callable[..., Any], label: str, examples: Any, code: UserCode | None = None
    ) -> None:
        self._function = function
        self._code = code
        self.label = label
        self.examples = None if examples is None else _named(examples, "arr")

    def run(self, inputs: Arrays) -> Arrays:
        try:
            # It may change its arguments, and they are sent to the deployment afterwards.
            copies = {name: array.copy() for name, array in inputs.items()}
            with running(self._code):
                given = self._call(copies)
            return _named(given, LONE_OUTPUT)
        except Exception as error:  # It is the user's code.
            raise RequestFailed(f"{type(error).__name__}: {first_line(error)}") from error

    def takes_parameter(self, name: str) -> bool:
        return self.runtime == "callable" and bool(
            {name, "parameters"} & set(self._parameters() or ())
        )

    def constants(self) -> list[Constant]:
        return constants_in_code(self._function, self._code.imported_files() if self._code else ())

    def _call(self, inputs: Arrays) -> Any:
        tensors, given = split_parameters(inputs)
        names = self._parameters()
        keywords = {"parameters": given} if "parameters" in {*(names or ())} - {*tensors} else given
        return _call_by_name(partial(self._function, **keywords), names, tensors)

    def _parameters(self) -> list[str] | None:
        """The names that it takes, or None if it takes any."""
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:
            return []
        if any(each.kind == each.VAR_KEYWORD for each in parameters):
            return None
        return [each.name for each in parameters if each.kind != each.POSITIONAL_ONLY]


def _call_by_name(function: Callable[..., Any], names: list[str] | None, inputs: Any) -> Any:
    """A function whose parameters have none of the inputs' names gets them in order."""
    if names is None or inputs.keys() & set(names):
        return function(**inputs)
    return function(*inputs.values())


class CalledModule(CallableReference):
    """A torch module that is only called, such as one from a TorchScript file."""

    runtime = "torch"

    def _call(self, inputs: Arrays) -> Any:
        import torch

        module: Any = self._function
        weights = next((each for each in module.parameters() if each.is_floating_point()), None)
        floats = torch.float32 if weights is None else weights.dtype
        tensors = {
            name: torch.tensor(a, dtype=floats if a.dtype.kind == "f" else None)
            for name, a in inputs.items()
        }
        with torch.no_grad():
            return _call_by_name(module, self._parameters(), tensors)

    def _parameters(self) -> list[str] | None:
        forward = self._function.forward  # type: ignore[attr-defined]
        if schema := getattr(forward, "schema", None):
            return [each.name for each in schema.arguments[1:]]
        return CallableReference(forward, self.label, None)._parameters()

    def name_examples(self) -> None:
        """Give example inputs that came with no names those of `forward`'s parameters."""
        if self.examples and all(name.startswith("arr") for name in self.examples):
            names = self._parameters() or list(self.examples)
            self.examples = dict(zip(names, self.examples.values(), strict=False))


class StatefulReference(OpaqueReference):
    """A model that takes one step and its state, played over whole sequences."""

    takes_sequences = True

    def __init__(self, step: OpaqueReference, state: Mapping[str, str]) -> None:
        self.label = step.label
        self.runtime = step.runtime
        examples = step.examples or {}
        for name in state.keys() - examples.keys():
            raise InputError(
                f"state: the example inputs of {step.label} have no '{name}', and their first row "
                f"is the initial state. {did_you_mean(name, examples)}"
            )
        first = take_rows(examples, [0])
        try:
            given = step.run(first)
        except RequestFailed as error:
            raise InputError(
                f"{step.label} fails on its example inputs: {error}. Mend them."
            ) from error
        self._state = {name: state_output(name, output, given) for name, output in state.items()}
        self._step = step
        self._initial = {name: first[name] for name in state}
        self.examples = {name: array for name, array in examples.items() if name not in state}
        # An output that is state may be all that the model gives, as with a plain RNN cell.
        self.state_outputs = frozenset(self._state.values())

    def run(self, inputs: Arrays) -> Arrays:
        return stack_sequences([self._played(steps) for steps in split_sequences(inputs)])

    def constants(self) -> Sequence[Constant]:
        return self._step.constants()

    def _played(self, steps: list[Arrays]) -> list[Arrays]:
        """Run one sequence alone, and feed each step's state outputs to the next."""
        state = self._initial
        answers = []
        for step in steps:
            outputs = self._step.run({name: array[None] for name, array in step.items()} | state)
            state = {name: outputs[output] for name, output in self._state.items()}
            answers.append({name: array[0, ...] for name, array in outputs.items()})
        return answers


def state_output(name: str, output: str, given: Arrays) -> str:
    """Return the name under which the model gives the next value of the state `name`."""
    for spelling in (output, f"{output}_out", f"{LONE_OUTPUT}_{output}"):
        if spelling in given:
            return spelling
    raise InputError(
        f"state.{name}: the model has no output '{output}'. {did_you_mean(output, given)}"
    )


def _named(value: Any, stem: str) -> Arrays:
    """Name the arrays in a result, as those of a torch module's are named."""
    if isinstance(value, Mapping):
        return {str(name): _as_array(each) for name, each in value.items()}
    if isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value):
        # One object for each row, as torchvision's detectors give, or for each thing found.
        return {
            str(name): _as_array([_as_array(each[name]) for each in value]) for name in value[0]
        }
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [f"{stem}_{n}" for n in range(len(value))]
        return dict(zip(names, map(_as_array, value), strict=True))
    return {stem if stem == LONE_OUTPUT else f"{stem}_0": _as_array(value)}


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy()
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    items = array.ravel().tolist() if array.dtype.kind in "OS" else None
    if items is not None and all(isinstance(item, str | bytes) for item in items):
        return strings(items, array.shape)
    if array.dtype.kind not in "fiubU":
        raise InputError(f"Expected arrays of numbers or strings, and got {value!r:.60}.")
    return array
