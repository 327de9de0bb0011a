"""The probe checks, as seeded inputs. Nothing here runs a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.spec import Spec
from tritonproof.tasks.base import Codec, InputSpace, Probe, Random
from tritonproof.tensors import Arrays, Capacity, row_count, take_rows

_SHORT = 8
_MEDIUM = 24


@dataclass(frozen=True)
class Load:
    """How hard the probes may press the server."""

    in_flight: int
    # In one request.
    tokens: int


FULL_LOAD = Load(in_flight=32, tokens=16_384)
GENTLE_LOAD = Load(in_flight=4, tokens=2048)


def load_for(spec: Spec) -> Load:
    if spec.concurrency:
        return Load(spec.concurrency, FULL_LOAD.tokens)
    return GENTLE_LOAD if spec.url else FULL_LOAD


@dataclass(frozen=True)
class ProbeCheck:
    name: str
    about: str
    # The probes of one round are in flight together.
    rounds: Sequence[Sequence[Probe]]


@dataclass(frozen=True)
class Plan:
    checks: list[ProbeCheck]
    # On these, the reference's rounding is measured.
    calibration: list[Arrays]
    # One batch, and its first row alone.
    together: Arrays
    alone: Arrays


def make_plan(codec: Codec, seed: int, load: Load) -> Plan:
    random = np.random.default_rng(seed)
    space, capacity = codec.space(random), codec.capacity
    shapes = space.shape_probes()
    together = space.varied_batch(4, _MEDIUM)
    neighbours = _neighbours(together, capacity)
    checks = [
        *(_in_turn(name, _span(probes), probes) for name, probes in shapes.items()),
        _batch_sizes(space, codec, load),
        _in_turn("neighbours", "the same rows together, alone and reordered", neighbours),
        _in_turn("repeats", "two requests as A A B B A A", _repeats(space)),
        _in_turn("batch-order", "large, small, large; long, short, long", _swings(space, capacity)),
        _concurrency(space, capacity, load, random),
    ]
    # Last, since it fills the gaps that all the others left.
    probes, covered = space.coverage_probes()
    checks.append(_in_turn(space.coverage_check, covered, probes))
    # A long row costs the most in fp64, and gets its own measurement if it comes near the limit.
    lengths = shapes.get("lengths") or probes
    calibration = [together, lengths[0].inputs, lengths[len(lengths) // 2].inputs]
    return Plan(checks, calibration, together, capacity.fill(take_rows(together, [0])))


def _in_turn(name: str, about: str, probes: Sequence[Probe]) -> ProbeCheck:
    return ProbeCheck(name, about, [[probe] for probe in probes])


def _span(probes: Sequence[Probe]) -> str:
    if not probes:
        return "the declared limits rule these out"
    return f'from "{probes[0].label}" to "{probes[-1].label}"'


def _batch_sizes(space: InputSpace, codec: Codec, load: Load) -> ProbeCheck:
    largest = codec.capacity.max_rows
    width = codec.capacity.fixed_length or codec.traits(space.batch(1, _SHORT)).length
    sizes = list(range(1, largest + 1))
    if sum(sizes) * width > FULL_LOAD.tokens:
        edges = (
            2**power + step for power in range(1, 4 if width > _MEDIUM else 20) for step in (0, 1)
        )
        sizes = sorted({size for size in (1, *edges, largest - 1, largest) if 0 < size <= largest})
    if load.tokens < FULL_LOAD.tokens:
        sizes = [size for size in sizes if size <= max(load.tokens // width, 2)]
    if codec.capacity.fixed_rows:
        sizes = [largest]
    probes = [Probe(f"{size} rows", space.batch(size, _SHORT)) for size in sizes]
    rows = min(largest, max(load.tokens // space.max_length, 2))
    probes.append(Probe(f"{rows} full rows", space.batch(rows, space.max_length)))
    return _in_turn(
        "batch-sizes",
        f"{sizes[0]} to {sizes[-1]} of {largest} rows, and {probes[-1].label}",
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


def _swings(space: InputSpace, capacity: Capacity) -> list[Probe]:
    large = min(capacity.max_rows, 8 if capacity.fixed_length else 32)
    shapes = [(large, _SHORT), (1, _SHORT), (large, _SHORT), (2, 96), (2, _SHORT), (2, 96)]
    return [Probe(f"{rows} × {length}", space.batch(rows, length)) for rows, length in shapes]


def _concurrency(space: InputSpace, capacity: Capacity, load: Load, random: Random) -> ProbeCheck:
    if load.in_flight < 2:
        return ProbeCheck("concurrency", "concurrency is set to 1", [])
    # Unequal row counts show a wrong split. Half the limit leaves room to merge.
    sizes = [min(size, max(capacity.max_rows // 2, 1)) for size in (1, 2, 1, 3)]
    count = max(load.in_flight - 1, 12)
    alike = [
        Probe("one of many alike", space.varied_batch(sizes[n % 4], _MEDIUM)) for n in range(count)
    ]
    mixed = [
        Probe("mixed lengths", space.varied_batch(1, _MEDIUM + 8 * (n % 3))) for n in range(12)
    ]
    # A slow request goes first, so that the rest queue behind it and can be merged.
    slow = Probe("a slow request", space.batch(1, 128))
    rounds = []
    for probes in (alike, alike, alike, mixed):
        shuffled = [probes[index] for index in random.permutation(len(probes))]
        for start in range(0, len(shuffled), load.in_flight - 1):
            rounds.append([slow, *shuffled[start : start + load.in_flight - 1]])
    return ProbeCheck("concurrency", f"up to {load.in_flight} distinct requests at once", rounds)
