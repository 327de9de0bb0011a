"""Torch function modes that make a module compute as another kernel or precision would."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

# Each product, and how many of its first arguments are factors.
_PRODUCTS = {
    functional.linear: 2,
    functional.conv2d: 2,
    functional.scaled_dot_product_attention: 3,
    functional.conv1d: 2,
    functional.conv3d: 2,
    functional.conv_transpose1d: 2,
    functional.conv_transpose2d: 2,
    functional.conv_transpose3d: 2,
    torch.matmul: 2,
    torch.addmm: 3,
    torch.bmm: 2,
    torch.Tensor.matmul: 2,
}
# These take a sequence, its first state and a list of weights, and hide their products.
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# Fast kernels compute these to a fixed number of decimal places, however small the result is.
_SATURATING = (torch.sigmoid, torch.Tensor.sigmoid, torch.tanh, torch.Tensor.tanh, torch.erf)
# These multiply their input by such a function.
_GATED = (functional.gelu, functional.silu)
_KERNEL_ERROR = 1e-7


@contextmanager
def without_hardware_tf32() -> Iterator[None]:
    """Make a GPU compute fp32 products in true fp32."""
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, setting in zip(backends, before, strict=True):
            backend.fp32_precision = setting


class OneDnnLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs linear layers through torch's oneDNN kernel, which is the same fp32, only faster."""

    @staticmethod
    def available() -> bool:
        """Say whether this build of torch has that kernel."""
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


class SummedInFp32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sums half-precision products in fp32 and rounds once, which most CPUs do far faster."""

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


class RoundedToTf32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Emulates TF32 on any device: the factors of each product keep 10 bits, and sums stay fp32."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors = len(args) if func in _RECURRENT else _PRODUCTS.get(func, 0)
        return func(*map(self._rounded, args[:factors]), *args[factors:], **(kwargs or {}))

    def _rounded(self, factor: Any) -> Any:
        if isinstance(factor, list | tuple):
            return [self._rounded(each) for each in factor]
        if getattr(factor, "dtype", None) != torch.float32:
            return factor
        return ((factor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Redrawn(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds half of each product's values the other way, which reshuffles all later rounding."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SATURATING or func in _GATED:
            signs = 2 * torch.randint(2, result.shape, generator=self._random).to(result) - 1
            return result + _KERNEL_ERROR * signs * (args[0].abs() if func in _GATED else 1)
        if func not in _PRODUCTS:
            return result
        towards = torch.tensor([-torch.inf, torch.inf], dtype=result.dtype)
        choice = torch.randint(4, result.shape, generator=self._random)
        moved = torch.nextafter(result, towards[choice % 2].to(result.device))
        return torch.where(choice.to(result.device) < 2, moved, result)


class Quantised(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds the factors of products to 8 bits, as dynamic quantisation does.

    By default that is our own scheme: matrix products, with 7-bit weights for each channel.
    `everything` is the coarsest in common use: also convolutions, tables and attention, with one
    scale for each tensor. Each `draw` shifts the grid, so that other values round up.
    """

    def __init__(self, everything: bool, draw: int) -> None:
        super().__init__()
        self._everything = everything
        self._offset = draw * 0.382 % 1

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = list(args)
        if self._everything and func is functional.embedding:
            args[1] = self._rounded(args[1])
        elif func in _PRODUCTS and len(args) >= _PRODUCTS[func]:
            places = range(func is torch.addmm, _PRODUCTS[func])
            weighted = args[places[-1]].ndim == 2
            if self._everything:
                args[places[0] : places[-1] + 1] = [self._rounded(args[n]) for n in places]
            elif weighted:
                values, weight = places
                args[values] = self._rounded(args[values])
                args[weight] = self._rounded(args[weight], int(func is functional.linear))
        return func(*args, **(kwargs or {}))

    def _rounded(self, tensor: Any, along: int | None = None) -> Any:
        if not (tensor.is_floating_point() and tensor.numel()):
            return tensor
        if along is None:
            step = (tensor.max().clamp(min=0) - tensor.min().clamp(max=0)) / 255
        else:
            step = tensor.abs().amax(along, keepdim=True) / 64
        step = step.clamp(min=1e-30)
        # A grid that is shifted has no zero, which a real one always keeps.
        shifted = ((tensor / step + self._offset).round() - self._offset) * step
        return torch.where(tensor == 0, tensor, shifted)
