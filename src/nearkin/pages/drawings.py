"""The drawings on the page for one answer: bars, the interval, the map and the what-if controls.

Each is a plain record with its positions and labels worked out, so that the template only has to place them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray
from nearkin.pages.html import as_level, cell, percent, rounded

MOST_BARS = 6
_LONGEST_CELL = 48
_COMPASS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
# These two are in the units of the map's drawing, in which the query is at the origin.
_MAP_RADIUS = 88
_BADGE_SPACING = 17


class Bar(NamedTuple):
    """A line of a bar chart. ``start`` and ``width`` are percentages of the chart's width. A total has no bar."""

    label: str
    detail: str
    figure: str
    start: float = 0.0
    width: float = 0.0
    style: str = "total"


class Range(NamedTuple):
    """Where the interval's ends, the answer and the adjusted comparables lie along one axis, in percent."""

    low: float
    answer: float
    high: float
    comparables: Sequence[float]


class Marker(NamedTuple):
    """A comparable on the map. Its numbered badge is moved off the spot where another one is in the way."""

    number: int
    spot: complex
    badge: complex
    caption: str


class Map(NamedTuple):
    markers: list[Marker]
    # The radius of each ring around the query, with its label.
    rings: list[tuple[float, str]]
    # The labels go on the side of the map that has fewer comparables.
    has_labels_above: bool


class Step(NamedTuple):
    """One value that a what-if control can take. ``x`` and ``y`` place it on the curve, in percent."""

    value: str
    figure: str
    sentence: str
    x: float
    y: float
    is_own: bool


class WhatIfColumn(NamedTuple):
    """A column that a control varies, with the query's own value and a function that writes its values."""

    name: str
    has_slider: bool
    own: Any
    written: Callable[[Any], str]


class WhatIf(NamedTuple):
    """A column's control. Numbers and dates get a slider with a curve, and categories get a list to choose from."""

    column: str
    steps: list[Step]
    # The (x, y) points of the curve and of the outline of its interval. A list has neither.
    curve: Sequence[tuple[float, float]] = ()
    band: Sequence[tuple[float, float]] = ()
    # The labels at the left, right, bottom and top of the curve.
    axes: Sequence[str] = ()


@dataclass(frozen=True)
class Unit:
    """Writes targets and their differences with the same number of decimals, so that they can be added by eye."""

    decimals: int
    decode: Callable[[FloatArray], AnyArray] | None = None

    @classmethod
    def suiting(cls, values: FloatArray, decode: Callable[[FloatArray], AnyArray] | None = None) -> "Unit":
        """Enough decimals for three digits of the values' range."""
        values = values[np.isfinite(values)]
        largest = np.abs(values).max(initial=0)
        size = np.ptp(values) if len(values) else 0
        if size < 1e-9 * largest:  # The values differ only by rounding, if at all.
            size = largest
        return cls(max(0, 2 - math.floor(math.log10(size or 1))), decode)

    def number(self, value: float, sign: str = "") -> str:
        if not math.isfinite(value):
            return rounded(value)
        is_extreme = self.decimals > 9 or abs(value) >= 1e15
        return (f"{value:{sign}z.4g}" if is_extreme else f"{value:{sign}z,.{self.decimals}f}").replace("-", "−")

    def target(self, value: float) -> str:
        return self.number(value) if self.decode is None else cell(self.decode(np.array([value]))[0])

    def signed(self, amount: float) -> str:
        return self.number(amount, "+") if round(amount, self.decimals) else self.number(0.0)


class _Percentage(Unit):
    """Writes probabilities in percent, and their differences in percentage points."""

    def number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}z.1f}".replace("-", "−")

    def target(self, value: float) -> str:
        # A probability from stored rows is never quite 0 or 1, and should not be rounded to look so.
        if 0 < value < 0.0005:
            return "below 0.1%"
        return "above 99.9%" if 0.9995 < value < 1 else percent(value)

    def signed(self, amount: float) -> str:
        return f"{super().signed(amount)} points"


PERCENTAGE = _Percentage(decimals=3)


def short(value: object) -> str:
    return cell(value, _LONGEST_CELL)


def range_of(low: float, answer: float, high: float, adjusted: FloatArray) -> Range | None:
    if not 0 < high - low < math.inf:
        return None
    places = 2 + 0.96 * _in_percent(np.array([low, answer, high, *adjusted]))  # Each end has a margin of 2%.
    return Range(places[0], places[1], places[2], places[3:].tolist())


def signed_bars(items: Sequence[tuple[str, str, float]], signed: Callable[[float], str]) -> list[Bar]:
    """Bars that grow to the right or the left of a common zero, from each item's label, detail and amount."""
    zero, *ends = _in_percent(np.array([0.0, *(amount for _, _, amount in items)]))
    return [
        Bar(label, detail, signed(amount), min(zero, end), abs(end - zero), "up" if amount > 0 else "down")
        for (label, detail, amount), end in zip(items, ends, strict=True)
    ]


def share_bars(shares: pd.Series) -> list[Bar]:
    largest = shares.sort_values(ascending=False, kind="stable").iloc[:MOST_BARS]
    return [Bar(short(label), "", PERCENTAGE.target(share), 0, 100 * share, "up") for label, share in largest.items()]


def what_if_control(
    column: WhatIfColumn,
    curve: pd.DataFrame,
    scale: tuple[float, float],
    own_answer: float,
    unit: Unit,
    level: float,
) -> WhatIf:
    """The control for one column. ``scale`` has the answers at the bottom and the top of the curve."""
    name, has_slider, own, written = column
    if has_slider:
        curve = curve.sort_values("value", na_position="first", kind="stable")
    else:
        curve = curve.sort_values("answer", ascending=False, kind="stable")
    is_empty = curve["value"].isna().to_numpy()
    is_own = is_empty if pd.isna(own) else (curve["value"] == own).fillna(False).to_numpy(bool)
    x = np.zeros(len(curve))
    if has_slider:
        # An empty cell stands apart, to the left of the curve.
        margin = 8 if is_empty.any() else 0
        x[~is_empty] = margin + (1 - margin / 100) * _in_percent(_on_a_line(curve["value"][~is_empty]))
    y = {heading: 100 - _in_percent(curve[heading].to_numpy(), *scale) for heading in curve.columns[1:]}

    steps = []
    for at, row in enumerate(curve.itertuples()):
        value = "empty" if is_empty[at] else written(row.value)
        change = "as asked" if is_own[at] else unit.signed(row.answer - own_answer)
        sentence = f"{value} → {unit.target(row.answer)} ({change})"
        if "low" in curve:
            sentence += f"\n{as_level(level)}: {unit.target(row.low)} to {unit.target(row.high)}"
        steps.append(Step(value, unit.target(row.answer), sentence, x[at], y["answer"][at], bool(is_own[at])))
    if not has_slider:
        return WhatIf(short(name), steps)

    points = {heading: np.column_stack([x, heights])[~is_empty].tolist() for heading, heights in y.items()}
    band = points["high"] + points["low"][::-1] if "low" in curve else []
    axes = [steps[0].value, steps[-1].value, *map(unit.target, scale)]
    return WhatIf(short(name), steps, points["answer"], band, axes)


def _on_a_line(values: pd.Series) -> FloatArray:
    """Ascending numbers, dates or durations as floats. Times of day have no arithmetic, and are spaced evenly."""
    if values.dtype == object:
        return np.arange(len(values), dtype=np.float64)
    return pd.to_numeric(values).to_numpy(np.float64)


def map_of(offsets: AnyArray, dates: Sequence[object] | None) -> Map | None:
    """The comparables at their true distances and directions from the query.

    An offset is the complex number east + 1j * north, in km, and is NaN for a comparable without a place.
    """
    is_known = np.isfinite(offsets)
    if not is_known.any():
        return None
    reach = np.abs(offsets[is_known]).max() or 1.0
    # The outer ring is at the first round distance that takes in every comparable.
    power = 10.0 ** math.floor(math.log10(reach))
    outer = next(factor * power for factor in (1, 2, 3, 4, 6, 8, 10) if factor * power >= reach)
    markers, taken = [], [0j]
    for at in np.flatnonzero(is_known).tolist():
        # A drawing's y axis points down, and north is up.
        spot = complex(np.conj(offsets[at]) * _MAP_RADIUS / outer)
        taken.append(_free_place(spot, taken))
        caption = distance_and_direction(offsets[at])
        if dates is not None:
            caption += f", {cell(dates[at])}"
        markers.append(Marker(at + 1, spot, taken[-1], caption))
    rings = [(_MAP_RADIUS * share, _distance(outer * share)) for share in (0.5, 1)]
    return Map(markers, rings, has_labels_above=bool(np.median(offsets[is_known].imag) < 0))


def _free_place(spot: complex, taken: list[complex]) -> complex:
    """The spot itself, or else the first place on widening circles around it where a badge would cover no other."""
    directions = np.exp(2j * np.pi * np.arange(12) / 12)
    candidates = spot + np.outer(np.arange(5) * _BADGE_SPACING, directions).ravel()
    gaps = np.abs(candidates[:, None] - np.array(taken)).min(axis=1)
    is_free = (gaps >= 0.99 * _BADGE_SPACING) & (np.abs(candidates) <= 1.05 * _MAP_RADIUS)
    return complex(candidates[is_free.argmax()])


def _distance(kilometres: float) -> str:
    metres = round(1000 * kilometres)
    return f"{metres} m" if metres < 1000 else f"{rounded(kilometres)} km"


def distance_and_direction(offset: complex) -> str:
    if not np.isfinite(offset):
        return cell(None)
    if abs(offset) < 0.0005:  # This would be written as 0 m.
        return "same place"
    bearing = math.atan2(offset.real, offset.imag)
    eighths_of_turn = round(bearing / math.tau * 8)
    return f"{_distance(abs(offset))} {_COMPASS[eighths_of_turn % 8]}"


def _in_percent(values: FloatArray, low: float | None = None, high: float | None = None) -> FloatArray:
    """Where the values lie between ``low`` and ``high``, which by default are their own extremes."""
    low = values.min() if low is None else low
    high = values.max() if high is None else high
    return 100 * (values - low) / (high - low) if high > low else np.full(len(values), 50.0)
