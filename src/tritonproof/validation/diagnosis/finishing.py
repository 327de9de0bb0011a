"""Recognise the usual mistakes of a script that turns a model's outputs into an answer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.tasks.finishing.readings import softmax
from tritonproof.tensors import Array, Arrays, as_text
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.diagnosis.inner_values import ModelRun
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.session import TensorSession

_ANOTHER_ORDER = "labels are in another order"
_LABEL_REQUESTS = 24
_MOST_ORDERED = 64


def finishing_hints(failed: TensorComparison, session: TensorSession) -> Iterator[str]:
    """Describe each wrong output that a known mistake would make of the right one."""
    if failed.answer is None or failed.caveat:
        return
    binding = session.binding
    for port in binding.output_ports:
        want, got = failed.expected.outputs.get(port.name), failed.answer.get(port.name)
        if want is None or got is None or port.name in binding.derived:
            continue
        words = None
        if port.reading in ("labels", "class-ids") and not np.array_equal(want, got):
            words = _ANOTHER_ORDER if _are_renamed(port.name, session) else None
        elif any(each.part == port.name and not each.passed for each in failed.differences):
            words = next(_mistakes(port.name, failed, session), None)
        if words:
            yield f"In '{binding.outputs[port.name].name}', {words}."


def _mistakes(name: str, failed: TensorComparison, session: TensorSession) -> Iterator[str]:
    real = failed.expected.significant
    whole = failed.expected.outputs[name]
    want, got = whole[real], failed.answer[name][real]

    def explains(values: Array) -> bool:
        allowed = 4 * failed.tolerances.allowed(name) + 1e-6 * np.abs(values)
        return values.shape == got.shape and bool((np.abs(values - got) <= allowed).all())

    classes = session.task.classes
    if classes and want.shape[-1] == len(classes.names) > 1:
        table = [side.reshape(-1, want.shape[-1]) for side in (want, got)]
        order = np.argsort(table[0][0])[np.argsort(np.argsort(table[1][0]))]
        is_shares = np.allclose(want.sum(-1), 1, atol=0.01)
        forms = {
            _ANOTHER_ORDER: want[..., order],
            "softmax is applied twice" if is_shares else "softmax is applied": softmax(want),
        }
        yield from (words for words, values in forms.items() if explains(values))
    order = _nearest_rows(want, got)
    if real.ndim == 1 and (np.diff(order) < 0).any() and explains(want[order]):
        yield "the rows of a batch come back in another order"
    if model := session.run.model_reference:
        run = ModelRun.of(session.comparator.codec, model, failed.request)
        if classes and LOGITS in run.outputs:
            # The best classes' scores show it too, where the other classes' are not given.
            again = FunctionRunner(lambda inputs: {LOGITS: softmax(model.run(inputs)[LOGITS])})
            values = session.comparator.codec.adapt(again).run(failed.request).get(name)
            if values is not None and values.shape == whole.shape and explains(values[real]):
                yield "softmax is applied twice"
        for words, values in session.task.mistaken_outputs(run.inputs, run.outputs).items():
            if values.shape == whole.shape and explains(values[real]):
                yield words
        # An ensemble's own tokens can be seen, which is surer.
        if session.connection.ensemble() is None:
            supposed = _supposed_outputs(name, failed, session, model)
            yield from (w for w, v in supposed if v.shape == whole.shape and explains(v[real]))


def _supposed_outputs(
    name: str, failed: TensorComparison, session: TensorSession, model: Runner
) -> Iterator[tuple[str, Array]]:
    codec = session.comparator.codec
    for words, inputs in session.task.mistaken_inputs(codec, failed.request):
        with suppress(RequestFailed, KeyError):
            outputs = model.run(inputs)
            yield (
                words,
                codec.adapt(FunctionRunner(partial(_given, outputs))).run(failed.request)[name],
            )


def _given(outputs: Arrays, _inputs: Arrays) -> Arrays:
    return outputs


def _nearest_rows(want: Array, got: Array) -> Array:
    """Return for each served row the reference's nearest, if that is an order of them all."""
    own = np.arange(len(want))
    if want.shape != got.shape or len(want) > _MOST_ORDERED:
        return own
    rows = want.reshape(len(want), -1)
    order = np.array([np.abs(rows - row.ravel()).max(axis=1, initial=0).argmin() for row in got])
    return order if len(set(order)) == len(want) else own


def _are_renamed(name: str, session: TensorSession) -> bool:
    """Say whether each of the reference's labels always comes as one other label of its own."""
    requests = [*session.requests_for(session.examples[:_LABEL_REQUESTS])]
    requests += islice(session.plan.requests(), 8)
    pairs: list[tuple[object, object]] = []
    for request in requests:
        with suppress(RequestFailed, ReferenceFailed, KeyError, IndexError, ValueError):
            expected = session.comparator.expect(request)
            want = expected.outputs[name]
            got = session.client.run(request)[name].reshape(len(want), -1, *want.shape[2:])
            got = got[:, : want.shape[1]] if want.ndim > 1 else got[:, 0]
            sides = (as_text(side[expected.significant]).ravel().tolist() for side in (want, got))
            pairs += zip(*sides, strict=True)
    return _is_one_to_one(pairs)


def _is_one_to_one(pairs: Sequence[tuple[object, object]]) -> bool:
    distinct = set(pairs)
    sides = [{pair[side] for pair in distinct} for side in (0, 1)]
    moved = sum(own != served for own, served in pairs)
    return len(distinct) == len(sides[0]) == len(sides[1]) and moved > 2
