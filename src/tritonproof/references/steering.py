"""Steer probes to the extremes of a reference's activations, where a clip or an overflow shows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from tritonproof.core.reference import Aim, Bounds
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.tasks.codec import Random
from tritonproof.tensors import Arrays, row_count, take_rows

_MAX_ROWS = 128
_FEWEST_ROWS = 4
# How many activations all steps together may compute. A large model gets fewer rows and steps.
_BUDGET = 3e8
_STEPS = (3, 12)
# A large model's rows go in this many groups, each only as deep as the layers that it aims at.
_GROUPS = 4


class _DeepEnough(BaseException):
    """Ends a forward pass. It is no Exception, so that the model's own handlers let it through."""


def steered_rows(
    runner: TorchRunner,
    draw: Callable[[int], Arrays],
    bounds: Bounds,
    first: Sequence[Aim],
    random: Random,
) -> Arrays:
    """Return rows that each drive one activation to an extreme, starting with those in `first`.

    Floats follow the gradient inside their bounds, and ids are searched at random.
    """
    calls: list[str] = []
    with _recording(runner.module, calls.append) as seen, torch.no_grad(), runner.restoring():
        sample = _fresh(draw, 2)
        runner.module(**_tensors(sample, runner, {}))
    units = {
        name: _by_unit(module, out).shape[-1]
        for name, (module, _, out) in seen.items()
        if len(out) == 2
    }
    if not units:
        return {}
    affordable = _BUDGET / sum(seen[name][2][0].numel() for name in units)
    rows = int(np.clip(affordable / _STEPS[1], _FEWEST_ROWS, _MAX_ROWS))
    steps = int(np.clip(affordable / rows, *_STEPS))
    aims = [aim for aim in first if aim.module in units][: rows * 3 // 4]
    aims += _spread(units, rows - len(aims), random)
    best = _fresh(draw, rows)
    by_depth = np.argsort([list(units).index(aim.module) for aim in aims])
    # A layer that runs several times is steered at its last run, so the model must not stop early.
    may_stop = rows < _MAX_ROWS and len(calls) == len(seen)
    groups = np.array_split(by_depth, _GROUPS) if may_stop else []

    def evaluate(batch: Arrays) -> tuple[Any, Arrays]:
        if not groups:
            return _evaluate(runner, batch, aims, bounds, stops=False)
        scores = np.zeros(rows)
        slopes = {name: np.zeros(batch[name].shape) for name in bounds}
        for group in groups:
            own = take_rows(batch, group.tolist())
            scores[group], found = _evaluate(runner, own, [aims[n] for n in group], bounds, True)
            for name in bounds:
                slopes[name][group] = found[name]
        return scores, slopes

    scores, slopes = evaluate(best)
    for step in range(steps):
        tried = _moved(best, slopes, _fresh(draw, rows), bounds, 0.5 / (1 + step / 2), random)
        new_scores, new_slopes = evaluate(tried)
        better = new_scores > scores
        scores = np.where(better, new_scores, scores)
        for old, new in ((best, tried), (slopes, new_slopes)):
            for name in old:
                old[name][better] = new[name][better]
    return best


def _spread(units: Mapping[str, int], count: int, random: Random) -> list[Aim]:
    """Both ends of each layer as far as the rows reach, and then single units at random."""
    layers = [Aim(name, sign) for name in units for sign in (1, -1)]
    if len(layers) >= count:
        return [layers[n] for n in sorted(random.choice(len(layers), count, replace=False))]
    names = random.choice(list(units), count - len(layers)).tolist()
    singles = [Aim(n, int(random.choice([1, -1])), int(random.integers(units[n]))) for n in names]
    return [*layers, *singles]


def _fresh(draw: Callable[[int], Arrays], rows: int) -> Arrays:
    batches = [draw(rows)]
    while sum(map(row_count, batches)) < rows:
        batches.append(draw(rows))
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return take_rows(joined, list(range(rows)))


def _moved(
    rows: Arrays, slopes: Arrays, fresh: Arrays, bounds: Bounds, pace: float, random: Random
) -> Arrays:
    moved = {}
    for name, array in rows.items():
        if name in bounds:
            low, high = bounds[name]
            uphill = array + pace * (high - low) * np.sign(slopes[name])
            moved[name] = np.clip(uphill, low, high).astype(array.dtype)
        else:
            share = max(pace / 2, 0.5 / array[0].size)
            moved[name] = np.where(random.random(array.shape) < share, fresh[name], array)
    return moved


def _evaluate(
    runner: TorchRunner, rows: Arrays, aims: Sequence[Aim], bounds: Bounds, stops: bool
) -> tuple[Any, Arrays]:
    """How far each row has come, and the gradient of that for each float input.

    If it `stops`, the layers past the last that is aimed at do not run.
    """
    tensors = _tensors(rows, runner, bounds)
    wanted = {aim.module for aim in aims}
    waiting = set(wanted)

    def stop_when_all_have_run(name: str) -> None:
        waiting.discard(name)
        if stops and not waiting:
            raise _DeepEnough

    with (
        _recording(runner.module, stop_when_all_have_run, wanted.__contains__) as seen,
        # The runner's own kernels are faster, but they have no gradients.
        torch.enable_grad() if bounds else runner.running(),
        runner.restoring(),
    ):
        with suppress(_DeepEnough):
            runner.module(**tensors)
        scores = torch.stack([_score(seen[aim.module], row, aim) for row, aim in enumerate(aims)])
        floats = [tensors[name] for name in bounds]
        found = [None] * len(floats)
        if floats and scores.requires_grad:
            found = torch.autograd.grad(scores.sum(), floats, allow_unused=True)
    slopes = {
        name: np.zeros(rows[name].shape) if slope is None else np.nan_to_num(slope.cpu().numpy())
        for name, slope in zip(bounds, found, strict=True)
    }
    return np.nan_to_num(scores.detach().cpu().numpy(), nan=-np.inf), slopes


def _score(call: tuple[Any, Any, Any], row: int, aim: Aim) -> Any:
    module, entering, leaving = call
    values = _by_unit(module, entering if aim.entering else leaving)[row]
    return (aim.sign * (values if aim.unit is None else values[..., aim.unit])).max()


def _by_unit(module: Any, tensor: Any) -> Any:
    """With the units on the last axis. A convolution has them right after the batch."""
    return tensor.movedim(1, -1) if hasattr(module, "in_channels") else tensor


def _tensors(rows: Arrays, runner: TorchRunner, bounds: Bounds) -> dict[str, Any]:
    return {
        name: torch.tensor(array, device=runner.device, requires_grad=name in bounds)
        for name, array in rows.items()
    }


@contextmanager
def _recording(
    model: Any, on_kept: Callable[[str], None], wanted: Callable[[str], bool] = bool
) -> Iterator[dict[str, tuple[Any, Any, Any]]]:
    """Collect each innermost module with its first input and its output, if that is floats."""
    seen: dict[str, tuple[Any, Any, Any]] = {}

    def keep(name: str, module: Any, arguments: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.is_floating_point() and output.ndim > 1:
            # A later layer may overwrite its input in place.
            seen[name] = (module, next(iter(arguments), output), output.clone())
            on_kept(name)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            passive = any(module.children()) or "Dropout" in type(module).__name__
            if wanted(name) and not passive:
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield seen
