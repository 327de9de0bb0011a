"""A torch module as a runner, at any precision."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from tritonproof.errors import EnvironmentProblem, RequestFailed, first_line
from tritonproof.runners import torch_modes, torch_quantising
from tritonproof.runners.fp32_layers import keep_in_fp32
from tritonproof.runners.torch_state import StateGuard
from tritonproof.tensors import AFTER, BEFORE, Array, Arrays

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,
    "coarse int8": torch.float32,
    # Engines compute the rest in half precision.
    **dict.fromkeys(torch_quantising.SCHEMES, torch.bfloat16),
}


def require_device(device: str) -> None:
    """Refuse a device that torch cannot see."""
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise EnvironmentProblem(
            f"torch {torch.__version__} sees no device '{device}'. "
            "Use --device cpu, or install a CUDA build of torch and its driver."
        )


def as_tensors(arrays: Arrays, precision: str, device: str = "cpu") -> dict[str, Any]:
    """Copy arrays to a device, with their floats at that precision."""
    return {
        name: torch.tensor(
            a, dtype=DTYPES[precision] if a.dtype.kind == "f" else None, device=device
        )
        for name, a in arrays.items()
    }


class TorchRunner:
    """Runs a module at one precision. It loads on first use, so a cached run loads nothing."""

    def __init__(
        self, load: Callable[[], Any], outputs: Sequence[str] | None, precision: str, device: str
    ) -> None:
        self._load = load
        self._outputs = outputs
        self._precision = precision
        self.device = device
        self._module: Any = None
        self._guard: StateGuard | None = None
        # The attributes that the module changes when it runs, which are put back each time.
        self.changed: set[str] = set()
        # The layers of an fp16 module that compute in fp32. It may be set between runs.
        self.fp32_layers: tuple[str, ...] = ()
        self._kept: tuple[str, ...] = ()
        self._undo_keeping: Callable[[], None] | None = None

    @property
    def module(self) -> Any:
        """The module itself, on its device and at its precision."""
        if self._module is None:
            self._module = self._load().to(self.device, DTYPES[self._precision])
            if self._precision in torch_quantising.SCHEMES:
                torch_quantising.quantise(self._module, self._precision)
            self._guard = StateGuard(self._module, self.changed)
        if self._kept != self.fp32_layers:
            if self._undo_keeping:
                self._undo_keeping()
            self._undo_keeping = keep_in_fp32(self._module, self.fp32_layers)
            self._kept = self.fp32_layers
            self._guard = StateGuard(self._module, self.changed)
        return self._module

    def release(self) -> None:
        """Free the module's memory. It is loaded again if it is needed."""
        if self._module is not None:
            released = weakref.ref(self._module)
            self._module = self._guard = self._undo_keeping = None
            self._kept = ()
            # A collection takes half a second, and only a module that refers to itself needs one.
            if released() is not None:
                gc.collect()
            if self.device != "cpu":
                torch.cuda.empty_cache()

    def run(self, inputs: Arrays, draw: int = 0) -> Arrays:
        """Run a batch. Each `draw` above 0 rounds differently, as another honest kernel might."""
        module = self.module
        tensors = as_tensors(inputs, self._precision, self.device)
        try:
            with self.running(draw):
                result = module(**tensors)
        except Exception as error:  # The module may be anyone's code.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
                raise EnvironmentProblem(
                    f"The reference ran out of memory on {self.device}. Use --reference-first, "
                    "or lower 'limits.max_batch_size'."
                ) from error
            raise RequestFailed(first_line(error)) from error
        names = self._outputs or [name for name in result if torch.is_tensor(result[name])]
        return {name: _to_array(result[name]) for name in names}

    def trace(self, inputs: Arrays) -> Arrays:
        """Return the output of each module that ran once, in the order in which they finished."""
        calls: dict[str, list[Array]] = {}

        def keeper(name: str) -> Callable[[Any, Any, Any], None]:
            def keep(_module: Any, _arguments: Any, output: Any) -> None:
                tensor = output[0] if isinstance(output, tuple) and output else output
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    calls.setdefault(name, []).append(_to_array(tensor).copy())

            return keep

        with ExitStack() as hooks:
            for name, module in self._hookable():
                hooks.enter_context(module.register_forward_hook(keeper(name)))
            self.run(inputs)
        return {name: outputs[0] for name, outputs in calls.items() if len(outputs) == 1}

    def module_inputs(self, inputs: Arrays) -> list[Array]:
        """Return the float tensors that each module is given, such as pixels scaled on the way."""
        given: dict[int, Any] = {}

        def keep(_module: Any, arguments: Any, keywords: Any) -> None:
            for each in (*arguments, *keywords.values()):
                if torch.is_tensor(each) and each.is_floating_point() and id(each) not in given:
                    # The tensor is kept too, so that no later one gets its id.
                    given[id(each)] = (each, _to_array(each).copy())

        with ExitStack() as hooks:
            for _, module in self._hookable():
                hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
            self.run(inputs)
        return [array for _, array in given.values()]

    def tap(self, inputs: Arrays, boundaries: Sequence[str]) -> Arrays:
        """Return the tensors between the stages of a pipeline."""
        found: Arrays = {}

        def keep(name: str, _module: Any, *values: Any) -> None:
            tensor = values[-1][0] if isinstance(values[-1], tuple) else values[-1]
            found[name] = _to_array(tensor).copy()

        modules = dict(self.module.named_modules())
        with ExitStack() as hooks:
            for name in boundaries:
                module = modules.get(name.removeprefix(AFTER).removeprefix(BEFORE))
                if module is None:
                    raise RequestFailed(f"the reference has no module for '{name}'")
                register = (
                    module.register_forward_hook
                    if name.startswith(AFTER)
                    else module.register_forward_pre_hook
                )
                hooks.enter_context(register(partial(keep, name)))
            self.run(inputs)
        return found

    @contextmanager
    def running(self, draw: int = 0) -> Iterator[None]:
        """Give any call of the module this precision's arithmetic, and undo what it changes."""
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode())
            modes.enter_context(self.restoring())
            if self.device != "cpu":
                modes.enter_context(torch_modes.without_hardware_tf32())
            elif DTYPES[self._precision].itemsize == 2:
                modes.enter_context(torch_modes.SummedInFp32())
            elif self._precision not in ("fp64", "tf32") and torch_modes.OneDnnLinear.available():
                modes.enter_context(torch_modes.OneDnnLinear())
            if self._precision == "tf32":
                modes.enter_context(torch_modes.RoundedToTf32())
            if self._precision.endswith("int8"):
                modes.enter_context(torch_modes.Quantised(self._precision != "int8", draw))
            elif draw:
                modes.enter_context(torch_modes.Redrawn(draw))
            yield

    def _hookable(self) -> Iterator[tuple[str, Any]]:
        """TorchScript calls its inner modules without Python, so it takes no hooks."""
        modules = self.module.named_modules()
        return (pair for pair in modules if not isinstance(pair[1], torch.jit.ScriptModule))

    def restoring(self) -> AbstractContextManager[None]:
        """Undo whatever the module changes in itself during the block."""
        return self._guard.restoring() if self._guard else nullcontext()


def _to_array(tensor: Any) -> Array:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if narrow else tensor).cpu().numpy()
