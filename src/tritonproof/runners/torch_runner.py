"""A torch module as a runner, at any precision."""

import gc
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tritonproof.errors import EnvironmentProblem, RequestFailed, first_line
from tritonproof.tensors import AFTER, BEFORE, Array, Arrays

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_PRODUCTS = {
    functional.linear: 2,
    functional.conv2d: 2,
    functional.scaled_dot_product_attention: 3,
    functional.conv1d: 2,
    torch.matmul: 2,
    torch.addmm: 3,
    torch.bmm: 2,
    torch.Tensor.matmul: 2,
}


def require_device(device: str) -> None:
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise EnvironmentProblem(
            f"torch {torch.__version__} sees no device '{device}'. "
            "Use --device cpu, or install a CUDA build of torch and its driver."
        )


def as_tensors(arrays: Arrays, precision: str, device: str = "cpu") -> dict[str, Any]:
    return {
        name: torch.tensor(
            a, dtype=DTYPES[precision] if a.dtype.kind == "f" else None, device=device
        )
        for name, a in arrays.items()
    }


class TorchRunner:
    """Loads on first use, so that a run served from the cache loads nothing."""

    def __init__(
        self, load: Callable[[], Any], outputs: Sequence[str] | None, precision: str, device: str
    ) -> None:
        self._load = load
        self._outputs = outputs
        self._precision = precision
        self._device = device
        self._module: Any = None

    @property
    def module(self) -> Any:
        if self._module is None:
            self._module = self._load().to(self._device, DTYPES[self._precision])
        return self._module

    def release(self) -> None:
        if self._module is not None:
            self._module = None
            gc.collect()
            if self._device != "cpu":
                torch.cuda.empty_cache()

    def run(self, inputs: Arrays, draw: int = 0) -> Arrays:
        """Each `draw` above 0 rounds differently, as another honest kernel might."""
        module = self.module
        tensors = as_tensors(inputs, self._precision, self._device)
        try:
            with self.running(draw):
                result = module(**tensors)
        except Exception as error:  # The module may be anyone's code.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
                raise EnvironmentProblem(
                    f"The reference ran out of memory on {self._device}. Use --reference-first, "
                    "or lower 'limits.max_batch_size'."
                ) from error
            raise RequestFailed(first_line(error)) from error
        names = self._outputs or [name for name in result if torch.is_tensor(result[name])]
        return {name: _to_array(result[name]) for name in names}

    def trace(self, inputs: Arrays) -> Arrays:
        """The output of each module that ran once, in the order in which they finished."""
        calls: dict[str, list[Array]] = {}

        def keeper(name: str) -> Callable[[Any, Any, Any], None]:
            def keep(_module: Any, _arguments: Any, output: Any) -> None:
                tensor = output[0] if isinstance(output, tuple) and output else output
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    calls.setdefault(name, []).append(_to_array(tensor).copy())

            return keep

        with ExitStack() as hooks:
            for name, module in self.module.named_modules():
                hooks.enter_context(module.register_forward_hook(keeper(name)))
            self.run(inputs)
        return {name: outputs[0] for name, outputs in calls.items() if len(outputs) == 1}

    def tap(self, inputs: Arrays, boundaries: Sequence[str]) -> Arrays:
        """The tensors between the stages of a pipeline."""
        tapped: Arrays = {}

        def keep(name: str, _module: Any, *values: Any) -> None:
            tensor = values[-1][0] if isinstance(values[-1], tuple) else values[-1]
            tapped[name] = _to_array(tensor).copy()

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
        return tapped

    @contextmanager
    def running(self, draw: int = 0) -> Iterator[None]:
        """The arithmetic of this precision, for any call of the module."""
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode())
            if self._device != "cpu":
                modes.enter_context(_without_hardware_tf32())
            elif self._precision == "fp32" and _OneDnnLinear.available():
                modes.enter_context(_OneDnnLinear())
            elif self._precision in ("fp16", "bf16"):
                modes.enter_context(_SummedInFp32())
            if self._precision == "tf32":
                modes.enter_context(_RoundedToTf32())
            if draw:
                modes.enter_context(_Redrawn(draw))
            yield


def _to_array(tensor: Any) -> Array:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if narrow else tensor).cpu().numpy()


@contextmanager
def _without_hardware_tf32() -> Iterator[None]:
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, setting in zip(backends, before, strict=True):
            backend.fp32_precision = setting


class _OneDnnLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Linear layers through torch's oneDNN kernel: the same fp32, and faster on AMD than MKL."""

    @staticmethod
    def available() -> bool:
        return (
            platform.machine() == "x86_64"
            and torch.backends.mkldnn.is_available()
            and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        )

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is functional.linear and len(args) == 3 and args[0].ndim > 1
        if plain and args[0].dtype == torch.float32 and args[0].numel():
            values, weight, bias = args
            return torch.ops.mkldnn._linear_pointwise(
                values.contiguous(), weight, bias, "none", [], ""
            )
        return func(*args, **(kwargs or {}))


class _SummedInFp32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Half products sum in fp32 and round once. Most CPUs do that far faster when told to."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        halves = [getattr(arg, "dtype", None) in (torch.float16, torch.bfloat16) for arg in args]
        if (
            func not in _PRODUCTS
            or func is functional.scaled_dot_product_attention
            or kwargs
            or not halves[0]
        ):
            return func(*args, **(kwargs or {}))
        widened = (arg.float() if half else arg for arg, half in zip(args, halves, strict=True))
        return func(*widened).to(args[0].dtype)


class _RoundedToTf32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """TF32 on any device: the factors of each product keep 10 bits, and sums stay fp32."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors = _PRODUCTS.get(func, 0)
        rounded = [
            ((factor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
            if factor.dtype == torch.float32
            else factor
            for factor in args[:factors]
        ]
        return func(*rounded, *args[factors:], **(kwargs or {}))


class _Redrawn(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds half of each product's values the other way, which reshuffles all later rounding."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _PRODUCTS:
            return result
        towards = torch.tensor([-torch.inf, torch.inf], dtype=result.dtype)
        choice = torch.randint(4, result.shape, generator=self._random)
        moved = torch.nextafter(result, towards[choice % 2].to(result.device))
        return torch.where(choice.to(result.device) < 2, moved, result)
