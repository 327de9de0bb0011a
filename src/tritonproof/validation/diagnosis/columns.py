"""Recognise a deployment that reads a table's columns in another order than the reference."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice

import numpy as np

from tritonproof.errors import RequestFailed
from tritonproof.tensors import Arrays
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tensors.session import TensorSession

# A tree gives one row the same answer in many orders, so several rows must agree.
_EXAMPLES = 16
# How many requests the search may send to a reference, in process and on a server.
_MOST_RUNS = 3000
_MOST_REMOTE_RUNS = 300
_SHOWN = 8

Order = list[int]


def column_hints(failed: TensorComparison, session: TensorSession) -> Iterator[str]:
    """Name the order of columns in which the reference gives what the deployment does."""
    if failed.answer is None or failed.caveat:
        return
    for name, columns in session.comparator.codec.column_names().items():
        with suppress(RequestFailed):
            search = _OrderSearch(name, failed, session)
            if order := search.find(columns, _file_order(session, columns)):
                yield _described(session.binding.inputs[name].name, columns, order)


def _file_order(session: TensorSession, columns: Sequence[str]) -> Sequence[str]:
    table = getattr(session.examples[0], "table", None)
    return [name for name in table.columns if name in columns] if table else columns


class _OrderSearch:
    """Tries the usual orders, and then swaps pairs for as long as that comes nearer."""

    def __init__(self, name: str, failed: TensorComparison, session: TensorSession) -> None:
        self._name = name
        self._tolerances = failed.tolerances
        self._significant = session.comparator.codec.significant
        self._reference = session.calibration.reference.uncached
        requests = [*session.requests_for(session.examples[:_EXAMPLES]), failed.request]
        self._sample = [(each, session.client.run(each)) for each in requests]
        is_remote = session.run.reference.source.served_model() is not None
        self._runs_left = _MOST_REMOTE_RUNS if is_remote else _MOST_RUNS

    def find(self, columns: Sequence[str], in_file: Sequence[str]) -> Order | None:
        """Return, for each of the model's columns, the place that the deployment reads it from."""
        same = list(range(len(columns)))
        usual = []
        for names in (in_file, sorted(columns), columns[::-1]):
            order = [list(names).index(name) for name in columns]
            usual += [order, np.argsort(order).tolist()]
        usual += [same[1:] + same[:1], same[-1:] + same[:-1]]
        error, best = self._nearest([same, *usual], np.inf)
        if error:
            # A usual order that only happens to be nearer is a bad place to start from.
            error, best = self._nearest([same], np.inf)
        while error and best and self._runs_left > 0:
            error, best = self._nearest(_swaps(best), error)
        return best if not error and best != same else None

    def _nearest(self, orders: Iterable[Order], bound: float) -> tuple[float, Order]:
        best: Order = []
        for order in islice(orders, max(self._runs_left, 0)):
            if bound and (error := self._error(order, bound)) < bound:
                bound = error
                best = order
        return bound, best

    def _error(self, order: Order, bound: float) -> float:
        """Return 0 if that order explains every answer. Counting stops at `bound`."""
        total = 0.0
        for request, answer in self._sample:
            if total >= bound or self._runs_left <= 0:
                return np.inf
            self._runs_left -= 1
            total += self._distance(self._run(request, order), answer)
        return total

    def _run(self, request: Arrays, order: Order) -> Expectation | None:
        with suppress(RequestFailed):
            moved = request | {self._name: request[self._name][..., order]}
            return Expectation(self._reference.run(moved), self._significant(request))
        return None

    def _distance(self, expected: Expectation | None, answer: Arrays) -> float:
        if expected is None:
            return np.inf
        errors = compare_outputs(expected, answer)
        if errors.ratio(self._tolerances) <= 1:
            return 0.0
        return sum(float(gaps.sum()) for gaps in errors.gaps.values()) + bool(errors.problem)


def _swaps(order: Order) -> Iterator[Order]:
    for one, other in combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[one], swapped[other] = order[other], order[one]
        yield swapped


def _described(name: str, columns: Sequence[str], order: Order) -> str:
    moved = [columns[place] for place, source in enumerate(order) if place != source]
    if len(moved) == 2:
        return f"The columns of '{name}' are in the wrong order: {' and '.join(moved)} are swapped."
    taken = [columns[place] for place in np.argsort(order)]
    more = ", and so on" if taken[_SHOWN:] else ""
    return (
        f"The columns of '{name}' are in the wrong order: the deployment takes them as "
        f"{', '.join(taken[:_SHOWN])}{more}."
    )
