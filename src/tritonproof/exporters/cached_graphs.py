"""Trace the graphs of generating models, with the KV cache as flat inputs and outputs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from tritonproof.decoding.graphs import PAST, PRESENT
from tritonproof.errors import ExportFailed, first_line
from tritonproof.exporters.onnx_tracing import Tracer
from tritonproof.runners.torch_runner import as_tensors
from tritonproof.tasks.thresholds import rope_switch
from tritonproof.tensors import Arrays

_CROSS = "cross."
# All distinct, so that the tracer takes no two axes for one.
_ROWS = 2
_NEW = 3
_PAST = 5
SOURCE_LENGTH = 7


def causal(tracer: Tracer, module: Any) -> Any:
    """Trace a causal model as one graph, which serves both the prompt and each later step."""
    past = _flat(PAST, _sample_cache(module))
    accepted = signature(module.forward).parameters
    switch = rope_switch(module.config)
    traced: dict[str, Any] = {}

    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        traced.update(given)
        keep = given["logit_positions"]
        inputs = {name: given[name] for name in ("input_ids", "attention_mask", "position_ids")}
        inputs = {n: t for n, t in (inputs | {"logits_to_keep": keep}).items() if n in accepted}
        logits = _run(model, cache := _filled(PAST, given), **inputs)
        logits = logits if "logits_to_keep" in inputs else logits[:, keep]
        return [logits, *_flat(PRESENT, cache).values()]

    example = {
        "input_ids": _ones(_NEW).numpy(),
        "attention_mask": _ones(_PAST + _NEW).numpy(),
        "position_ids": np.tile(np.arange(_PAST, _PAST + _NEW), (_ROWS, 1)),
        "logit_positions": np.array([0, 1, 1, 2]),
    }
    example["attention_mask"][0, 0] = 0
    axes = dict(
        zip(
            example,
            [("batch", "new"), ("batch", "total"), ("batch", "new"), ("kept",)],
            strict=True,
        )
    )
    if switch is None:
        return _trace(tracer, module, call, example, axes, past)
    example["sequence_lengths"] = np.array([_PAST + _NEW, switch + 1])
    axes["sequence_lengths"] = ("batch",)
    with _rope_by_row(module, switch, lambda: traced["sequence_lengths"]):
        return _trace(tracer, module, call, example, axes, past)


@contextmanager
def _rope_by_row(module: Any, switch: int, lengths: Callable[[], Any]) -> Iterator[None]:
    """Make LongRoPE choose its frequencies by the whole length of each row.

    transformers goes by the largest position that it is given. That is wrong for the early pieces
    of a long prompt, and for a short row in a batch with a long one.
    """

    def choose(long: Any, _short: Any, arguments: Any, named: Any, output: Any) -> Any:
        is_long = (lengths() > switch)[:, None, None]
        pairs = zip(long(*arguments, **named), output, strict=True)
        return tuple(torch.where(is_long, *pair) for pair in pairs)

    with ExitStack() as undo:
        for rope in [m for m in module.modules() if getattr(m, "rope_type", "") == "longrope"]:
            long = copy.deepcopy(rope)
            # One call sets a module's frequencies, and as a plain rope it then keeps them.
            for each, position in ((rope, 0), (long, switch)):
                each(torch.zeros(1), torch.tensor([[position]]))
                each.rope_type = "default"
            undo.callback(setattr, rope, "rope_type", "longrope")
            undo.enter_context(rope.register_forward_hook(partial(choose, long), with_kwargs=True))
        yield


def encoder_and_decoder(tracer: Tracer, module: Any, source: Arrays) -> tuple[Any, Any]:
    """Trace an encoder and one step of its decoder. `source` is one row of the encoder's inputs."""
    example = {name: array.repeat(_ROWS, axis=0) for name, array in source.items()}
    caches = _sample_cache(module, as_tensors(example, tracer.precision))
    return _encoder(tracer, module, example, caches), _decoder(tracer, module, caches)


def _encoder(tracer: Tracer, module: Any, example: Arrays, caches: Any) -> Any:
    """Its outputs are the keys and values that each decoder layer attends to."""

    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        rows = next(iter(given.values())).shape[0]
        _run(model, cache, **given, decoder_input_ids=torch.ones((rows, 1), dtype=torch.int64))
        return list(_flat(_CROSS, cache.cross_attention_cache).values())

    if "attention_mask" in example:
        example["attention_mask"][0, -1] = 0
    # The features of a sound have a fixed size.
    axes = {n: ("batch", "source") if a.ndim == 2 else ("batch",) for n, a in example.items()}
    names = list(_flat(_CROSS, caches.cross_attention_cache))
    return tracer.trace(module, call, example, axes, names)


def _decoder(tracer: Tracer, module: Any, caches: Any) -> Any:
    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        mask = given["encoder_mask"]
        cache = EncoderDecoderCache(_filled(PAST, given), _filled(_CROSS, given))
        # Only its shape is read, since the cross-attention cache is full.
        states = mask[..., None].to(model.dtype).expand(-1, -1, model.config.hidden_size)
        logits = _run(
            model,
            cache,
            encoder_outputs=BaseModelOutput(states),
            attention_mask=mask,
            decoder_input_ids=given["input_ids"],
        )
        return [logits, *_flat(PRESENT, cache.self_attention_cache).values()]

    length = caches.cross_attention_cache.get_seq_length()
    example = {"input_ids": _ones(1).numpy(), "encoder_mask": _ones(length).numpy()}
    example["encoder_mask"][0, -1] = 0
    axes = {"input_ids": ("batch", 1), "encoder_mask": ("batch", "source")}
    cached = _flat(PAST, caches.self_attention_cache) | _flat(_CROSS, caches.cross_attention_cache)
    return _trace(tracer, module, call, example, axes, cached)


def _trace(
    tracer: Tracer, module: Any, call: Any, example: Arrays, axes: Any, cached: dict[str, Any]
) -> Any:
    for name, tensor in cached.items():
        example[name] = tensor.float().numpy()
        axes[name] = ("batch", 0, "past" if name.startswith(PAST) else "source", 0)
    present = [name.replace(PAST, PRESENT) for name in cached if name.startswith(PAST)]
    return tracer.trace(module, call, example, axes, ["logits", *present])


def _ones(length: int) -> Any:
    return torch.ones((_ROWS, length), dtype=torch.int64)


def _run(model: Any, cache: Any, **inputs: Any) -> Any:
    """Run the model and return its logits. The cache grows in place."""
    accepted = signature(model.forward).parameters
    inputs["cache" if "cache" in accepted else "past_key_values"] = cache
    return model(**inputs, use_cache=True).logits


def _sample_cache(module: Any, source: dict[str, Any] | None = None) -> Any:
    cache = DynamicCache()
    inputs = {"input_ids": _ones(_PAST)}
    if source:
        inputs = {**source, "decoder_input_ids": _ones(_PAST)}
        cache = EncoderDecoderCache(cache, DynamicCache())
    problem = "it stays empty"
    try:
        with torch.no_grad():
            _run(module, cache, **inputs)
        if cache.get_seq_length() == _PAST:
            return cache
    except (AttributeError, TypeError, ValueError, IndexError) as error:
        problem = first_line(error)
    raise ExportFailed(
        f"{type(module).__name__} takes no plain KV cache ({problem}), so it cannot be exported."
    )


def _flat(prefix: str, cache: Any) -> dict[str, Any]:
    def tensors() -> Iterator[tuple[str, Any]]:
        for number, layer in enumerate(cache.layers):
            yield from (
                (f"{prefix}{number}.key", layer.keys),
                (f"{prefix}{number}.value", layer.values),
            )

    return dict(tensors())


def _filled(prefix: str, given: dict[str, Any]) -> Any:
    tensors = [tensor for name, tensor in given.items() if name.startswith(prefix)]
    return DynamicCache(list(zip(tensors[::2], tensors[1::2], strict=True)))
