"""The probe checks, as seeded inputs. Nothing here runs a model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import Unaccounted
from tritonproof.core.rounds import Mode, Round, in_turn
from tritonproof.core.standard import FULL_LOAD, ProbeLimits, Standard
from tritonproof.tasks.codec import Codec, InputSpace, Probe, Random
from tritonproof.tensors import Arrays, Capacity, row_count, take_rows
from tritonproof.validation.checks import ProbeCheck

_SHORT = 8
_MEDIUM = 24
_SMALL_BATCH = 1024
_OPTION_BURSTS = 4
# No shift by a power of two maps a cycle of this many rows onto itself.
_SHARED_ROWS = 7

# Gives a batch of so many rows, of that length.
Draw = Callable[[int, int], Arrays]


@dataclass(frozen=True)
class ProbePlan:
    """Every probe of a run, drawn before any model runs."""

    checks: list[ProbeCheck]
    # The one among them whose requests are in flight together.
    concurrency: ProbeCheck
    # On these, the reference's rounding is measured.
    calibration: list[Arrays]
    # One batch, and its first row alone.
    together: Arrays
    alone: Arrays
    space: InputSpace
    # The optional inputs for which no probe could be made.
    unsent: Sequence[Unaccounted] = ()
    # Whether it has fewer batches and bursts, since each row is slow to compute.
    is_frugal: bool = False

    def requests(self) -> Iterator[Arrays]:
        """Yield the inputs of every probe."""
        return (each for check in self.checks for round in check.rounds for each in round.requests)


def make_plan(
    codec: Codec,
    standard: Standard,
    has_steps: bool = False,
    audited_tables: Collection[int] = (),
    space: InputSpace | None = None,
    is_frugal: bool = False,
) -> ProbePlan:
    """Draw the probes from `space`, or else the codec's own. The same seed gives the same probes.

    `audited_tables` are the sizes of the tables that are known to be served with the right values.
    """
    load = standard.load
    random = standard.random("probes")
    space = space or codec.space(random)
    space.rely_on_audit(audited_tables)
    capacity = codec.capacity
    shapes = space.shape_probes()
    together = space.varied_batch(4, _MEDIUM)
    neighbours = _neighbours(together, capacity)
    draw = space.batch
    if is_frugal and capacity.max_rows >= _SHARED_ROWS and not capacity.fixed_rows:
        draw = _SharedRows(space).batch
    checks = [
        *(_in_turn(name, _span(probes), probes) for name, probes in shapes.items()),
        _batch_sizes(space, draw, codec, load, is_frugal),
        _in_turn(CheckName.NEIGHBOURS, "the same rows together, alone and reordered", neighbours),
        _in_turn(CheckName.REPEATS, "two requests as A A B B A A", _repeats(space)),
        _batch_order(draw, capacity, is_frugal),
        concurrency := _concurrency(space, capacity, load, random, is_frugal),
    ]
    # What a model keeps for each size is stale only until it has met them all.
    checks.sort(key=lambda check: check.name != CheckName.BATCH_ORDER)
    if has_steps:
        checks.append(_unfinished(space))
    options = codec.option_probes(space)
    if options.groups:
        checks.append(_options(options.groups, load))
    # Last, since it fills the gaps that all the others left.
    probes, covered = space.coverage_probes()
    checks.append(_in_turn(space.coverage_check, covered, probes))
    # A long row costs the most in fp64, and gets its own measurement if it comes near the limit.
    lengths = shapes.get(CheckName.LENGTHS) or probes
    calibration = [together, lengths[0].inputs, lengths[len(lengths) // 2].inputs]
    # Small rows cost little, and more of them show more of the outputs' magnitudes.
    calibration += [probe.inputs for probe in probes[:2] if _size(probe.inputs) <= _SMALL_BATCH]
    alone = capacity.fill(take_rows(together, [0]))
    return ProbePlan(
        checks, concurrency, calibration, together, alone, space, options.unsent, is_frugal
    )


def typical_row(codec: Codec) -> Arrays:
    """Return a request like most probes, and the same one for every seed."""
    return codec.space(np.random.default_rng(0)).varied_batch(1, _MEDIUM)


class _SharedRows:
    """Makes short batches of the same few rows, which the reference then computes only once."""

    def __init__(self, space: InputSpace) -> None:
        self._space = space
        self._rows = space.batch(_SHARED_ROWS, _SHORT)
        self._first = 0

    def batch(self, rows: int, length: int) -> Arrays:
        if length != _SHORT:
            return self._space.batch(rows, length)
        # Each place gets another row than it had last time, so that a stale answer shows.
        self._first += 1
        count = row_count(self._rows)
        return take_rows(self._rows, [(self._first + row) % count for row in range(rows)])


def _in_turn(name: CheckName, about: str, probes: Sequence[Probe]) -> ProbeCheck:
    return ProbeCheck(name, about, [Round([p.inputs], optional=p.optional) for p in probes])


def _size(inputs: Arrays) -> int:
    return sum(array.size for array in inputs.values())


def _span(probes: Sequence[Probe]) -> str:
    if not probes:
        return "the declared limits rule these out"
    if probes[0].label == probes[-1].label:
        return probes[0].label
    return f'from "{probes[0].label}" to "{probes[-1].label}"'


def _batch_sizes(
    space: InputSpace, draw: Draw, codec: Codec, load: ProbeLimits, is_frugal: bool
) -> ProbeCheck:
    largest = codec.capacity.max_rows
    smallest = draw(1, _SHORT)
    width = codec.capacity.fixed_length or codec.traits(smallest).length
    sizes = list(range(1, largest + 1))
    if is_frugal:
        # Other checks send 4 and 8 rows. These fill no bucket exactly.
        sizes = sorted({size for size in (1, 2, 3, 5, 9, largest) if size <= largest})
    elif sum(sizes) * width > FULL_LOAD.tokens:
        edges = (
            2**power + step for power in range(1, 4 if width > _MEDIUM else 20) for step in (0, 1)
        )
        sizes = sorted({size for size in (1, *edges, largest - 1, largest) if 0 < size <= largest})
    if load.tokens < FULL_LOAD.tokens:
        sizes = [size for size in sizes if size <= max(load.tokens // width, 2)]
    if codec.capacity.fixed_rows:
        sizes = [largest]
    batches = [smallest, *(draw(size, _SHORT) for size in sizes[1:])]
    probes = [Probe(f"{size} rows", each) for size, each in zip(sizes, batches, strict=True)]
    rows = min(largest, space.rows_within(space.max_length, load.tokens))
    full = Probe(f"{rows} full rows", space.full_batch(rows))
    # Where all rows have one size, the largest batch is the largest request too.
    if not (is_frugal and codec.traits(full.inputs) == codec.traits(batches[-1])):
        probes.append(full)
    return _in_turn(
        CheckName.BATCH_SIZES,
        f"{sizes[0]} to {sizes[-1]} of {largest} rows, and {full.label}",
        probes,
    )


def _neighbours(together: Arrays, capacity: Capacity) -> list[Probe]:
    rows = list(range(row_count(together)))
    return [
        Probe("rows together", together),
        *(Probe("one row alone", capacity.fill(take_rows(together, [row]))) for row in rows[:4]),
        Probe("rows reordered", take_rows(together, rows[::-1])),
    ]


def _repeats(space: InputSpace) -> list[Probe]:
    a, b = (Probe(f"request {name}", space.varied_batch(2, _MEDIUM)) for name in "AB")
    return [a, a, b, b, a, a]


def _unfinished(space: InputSpace) -> ProbeCheck:
    modes: tuple[Mode, ...] = ("unfinished", "sync") * 3
    rounds = [Round([space.batch(1, _SHORT)], mode) for mode in modes]
    return ProbeCheck(
        CheckName.UNFINISHED, "sequences that start on the id of one that never ended", rounds
    )


def _options(groups: Sequence[Sequence[Arrays]], load: ProbeLimits) -> ProbeCheck:
    rounds = []
    for group in groups:
        rounds += in_turn(group)
        # A script may read one request's value, and apply it to all that were merged with it.
        for start in range(_OPTION_BURSTS if load.in_flight > 1 else 0):
            burst = islice(cycle(group), start, start + min(2 * len(group), load.in_flight))
            rounds.append(Round.together(list(burst)))
    about = "optional inputs and parameters, alone and unlike in requests that may be merged"
    return ProbeCheck(CheckName.OPTIONS, about, rounds)


def _batch_order(draw: Draw, capacity: Capacity, is_frugal: bool) -> ProbeCheck:
    large = min(capacity.max_rows, 8 if capacity.fixed_length or is_frugal else 32)
    # The first requests of a run have had one row.
    shapes = [(rows, _SHORT) for rows in (large, max(large // 2 - 1, 1), large, 1, large)]
    shapes += [(2, 96), (2, _SHORT), (2, 96)]
    rounds = in_turn([draw(rows, length) for rows, length in shapes])
    return ProbeCheck(CheckName.BATCH_ORDER, "large, small, large; long, short, long", rounds)


def _concurrency(
    space: InputSpace, capacity: Capacity, load: ProbeLimits, random: Random, is_frugal: bool
) -> ProbeCheck:
    if load.in_flight < 2:
        return ProbeCheck(CheckName.CONCURRENCY, "concurrency is set to 1", [])
    # Unequal row counts show a wrong split. Half the limit leaves room to merge.
    sizes = [min(size, max(capacity.max_rows // 2, 1)) for size in (1, 2, 1, 3)]
    count = 8 if is_frugal else max(load.in_flight - 1, 12)
    alike = [space.varied_batch(sizes[n % 4], _MEDIUM) for n in range(count)]
    mixed = [space.varied_batch(1, _MEDIUM + 8 * (n % 3)) for n in range(6 if is_frugal else 12)]
    # A slow request goes first, so that the rest queue behind it and can be merged.
    slow = space.batch(1, 128)
    rounds = []
    bursts = (alike, alike, mixed) if is_frugal else (alike, alike, alike, mixed)
    for probes in bursts:
        shuffled = [probes[index] for index in random.permutation(len(probes))]
        for start in range(0, len(shuffled), load.in_flight - 1):
            rounds.append(Round.together([slow, *shuffled[start : start + load.in_flight - 1]]))
    most = max(len(round.requests) for round in rounds)
    return ProbeCheck(CheckName.CONCURRENCY, f"up to {most} distinct requests at once", rounds)
