"""Work out the geometry of the HTML report's plots, which the template draws as inline SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritonproof.reports.wording import brief

LEFT = 56
RIGHT = 448
TOP = 12
BOTTOM = 216


@dataclass(frozen=True)
class Point:
    """A mark on a plot, with its tooltip and the name of its style."""

    x: float
    y: float
    label: str
    style: str


@dataclass(frozen=True)
class Plot:
    """A plot that is ready to draw. Its points and ticks are in the SVG's coordinates."""

    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[Point]
    # The height of the line between pass and fail, if there is one.
    limit: float | None


def scatter(
    title: str,
    labels: tuple[str, str],
    points: Sequence[Point],
    x_base: int | None,
    limit: float | None = None,
) -> Plot:
    """Lay out a scatter plot. Its y axis is logarithmic, and so is x unless `x_base` is None."""
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    across, x_ticks = (
        _log_axis(xs, x_base, LEFT, RIGHT) if x_base else _linear_axis(xs, LEFT, RIGHT)
    )
    up, y_ticks = _log_axis([*ys, limit or ys[0]], 10, BOTTOM, TOP)
    placed = [Point(across(p.x), up(p.y), p.label, p.style) for p in points]
    return Plot(title, *labels, x_ticks, y_ticks, placed, up(limit) if limit else None)


_Axis = tuple[Callable[[float], float], list[tuple[float, str]]]


def _log_axis(values: Sequence[float], base: int, start: int, end: int) -> _Axis:
    low = math.floor(math.log(min(values), base) + 1e-9)
    high = max(math.ceil(math.log(max(values), base) - 1e-9), low + 1)

    def place(value: float) -> float:
        return round(start + (end - start) * (math.log(value, base) - low) / (high - low), 1)

    powers = range(low, high + 1, (high - low) // 10 + 1)
    return place, [(place(base**power), _tick(base**power)) for power in powers]


def _tick(value: float) -> str:
    """Short enough for the margin."""
    return brief(value) if value < 1e5 else f"{value:.0e}".replace("e+0", "e").replace("e+", "e")


def _linear_axis(values: Sequence[float], start: int, end: int) -> _Axis:
    top = max(*values, 1e-9)
    unit = 10 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 6)
    count = math.ceil(top / step)

    def place(value: float) -> float:
        return round(start + (end - start) * value / (count * step), 1)

    return place, [(place(n * step), brief(n * step)) for n in range(count + 1)]
