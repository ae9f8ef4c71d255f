"""Codings of things measured on a scale: numbers, ordered categories, dates and places."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray, Points
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Part

_SUMMARY_QUANTILES = np.linspace(0, 1, 401)  # A long column's shape is judged from these quantiles.
_LINEAR_REACH = 3.0  # Beyond this many standard deviations, a number grows only logarithmically.
_MISSING = Part("missing", 1, prior=0.5, size=0.2)
_DAY = 86400.0
_CYCLES = {"season": 365.2425 * _DAY, "weekday": 7 * _DAY, "hour": _DAY}
_NUMBER_KEYS = ("origin", "unit", "bent", "centre", "scale", "deviation", "marks_missing", "order")


@dataclass(frozen=True, eq=False)
class NumberCoding(Coding):
    """A number in standard units. Skew is straightened and far tails are drawn in, so that no outlier rules.

    A cell becomes ``(x - origin) / unit``, passes through asinh if ``bent``, and is standardised by ``centre`` and
    ``scale``. ``deviation`` is the column's plain standard deviation. With ``marks_missing``, a second coordinate says
    whether the cell is missing. An ordered category counts as its rank in ``order``.
    """

    kind = "number"
    keys: ClassVar[tuple[str, ...]] = ("columns", *_NUMBER_KEYS)
    origin: float
    unit: float
    bent: bool
    centre: float
    scale: float
    deviation: float
    marks_missing: bool
    order: tuple[str, ...] | None = None

    @classmethod
    def fit(cls, column: Column, order: tuple[str, ...] | None = None) -> "NumberCoding":
        values = _numbers(column, order)
        present = values[~np.isnan(values)]
        marks_missing = len(present) < len(values) or order is not None
        if not len(present):
            return cls((column.name,), 0.0, 1.0, False, 0.0, 1.0, 1.0, marks_missing, order)
        # In units of the largest value, no square overflows or vanishes.
        size = float(np.abs(present).max()) or 1.0
        present = np.sort(present / size)
        deviation = float(present.std()) or 1.0
        summary = present
        if len(present) >= len(_SUMMARY_QUANTILES):
            summary = present[np.round(_SUMMARY_QUANTILES * (len(present) - 1)).astype(int)]
        bend = _straightening_asinh(summary)
        origin, unit = bend or (float(present.mean()), deviation)
        summary = (summary - origin) / unit
        centre, scale = _centre_and_scale(np.arcsinh(summary) if bend else summary)
        scales = (origin * size, unit * size, bend is not None, centre, scale, deviation * size)
        return cls((column.name,), *scales, marks_missing, order)

    @property
    def parts(self) -> list[Part]:
        return [Part("value", 1), _MISSING] if self.marks_missing else [Part("value", 1)]

    def encode(self, table: Table, p: int) -> list[Points]:
        values, missing = NumberBatch.of([self]).encode(table)
        return [values, missing.astype(float)] if self.marks_missing else [values]

    def known(self, table: Table) -> BoolArray:
        return ~np.isnan(self.numbers(table))

    def deviations(self, table: Table) -> FloatArray:
        return self.numbers(table)[:, None] / self.deviation

    def numbers(self, table: Table) -> FloatArray:
        """The cells as plain numbers, which are seconds for dates and ranks for ordered categories."""
        return _numbers(table.columns[self.columns[0]], self.order)


class NumberBatch(NamedTuple):
    """Codings that are applied together, so that a row of many numbers costs little more than one number.

    ``bent`` lists the codings that use asinh, and ``scales`` holds the origins, units, centres and scales of all.
    """

    codings: Sequence[NumberCoding]
    bent: IntArray
    scales: FloatArray

    @classmethod
    def of(cls, codings: Sequence[NumberCoding]) -> Self:
        scales = np.array([(each.origin, each.unit, each.centre, each.scale) for each in codings]).T[..., None]
        return cls(codings, np.flatnonzero([each.bent for each in codings]), scales)

    def encode(self, table: Table) -> tuple[FloatArray, BoolArray]:
        """The numbers in standard units, which are 0 if missing, and a mask of the missing ones: (rows, codings)."""
        origin, unit, centre, scale = self.scales
        numbers = np.array([coding.numbers(table) for coding in self.codings])
        with np.errstate(over="ignore"):
            values = np.clip((numbers - origin) / unit, -1e100, 1e100)
        values[self.bent] = np.arcsinh(values[self.bent])
        standard = (values - centre) / scale
        missing = np.isnan(standard)
        return _soften(np.where(missing, 0.0, standard)).T, missing.T


@dataclass(frozen=True, eq=False)
class DateCoding(NumberCoding):
    """A moment in time, and its place in each calendar cycle that the column spans, so that December meets January."""

    kind = "date"
    keys = (*NumberCoding.keys, "cycles")
    cycles: tuple[str, ...] = ()

    @classmethod
    def fit(cls, column: Column, order: None = None) -> "DateCoding":  # type: ignore[override]
        seconds = column.seconds()[~column.missing]
        span = np.ptp(seconds) if len(seconds) else 0.0
        cycles = [name for name, period in _CYCLES.items() if span > 1.2 * period]
        # Whole days have no hours, and readings a week or more apart tell nothing by their weekdays.
        if "hour" in cycles and len(np.unique(seconds % _DAY // 3600)) <= 2:
            cycles.remove("hour")
        if "weekday" in cycles and np.diff(np.unique(seconds)).min() >= 7 * _DAY:
            cycles.remove("weekday")
        return cls(**NumberCoding.fit(column).export(), cycles=tuple(cycles))

    @property
    def parts(self) -> list[Part]:
        return super().parts + [Part(name, 2, prior=0.5) for name in self.cycles]

    def encode(self, table: Table, p: int) -> list[Points]:
        seconds = self.numbers(table)
        angles = [seconds % _CYCLES[name] * (2 * np.pi / _CYCLES[name]) for name in self.cycles]
        circles = [np.nan_to_num(np.column_stack([np.cos(angle), np.sin(angle)])) for angle in angles]
        return super().encode(table, p) + circles


@dataclass(frozen=True, eq=False)
class PlaceCoding(Coding):
    """A point on the globe, as north, east and up from the middle of the data, so that the date line is no edge."""

    kind = "place"
    keys = ("columns", "axes", "centre", "scale", "marks_missing")
    axes: FloatArray
    centre: FloatArray
    scale: float
    marks_missing: bool

    @classmethod
    def fit(cls, latitude: Column, longitude: Column) -> "PlaceCoding":
        points = _on_sphere(latitude.values, longitude.values)
        present = points[~np.isnan(points).any(axis=1)]
        marks_missing = len(present) < len(points)
        if not len(present):
            present = np.eye(3)
        x, y, z = present.mean(axis=0)
        north, east = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
        # These are the unit vectors that point north, east and up at the middle of the data.
        axes = _on_sphere(np.array([north + 90, 0, north]), np.array([east, east + 90, east]))
        # A few rows at (0, 0), the usual stand-in for "unknown", must not shrink a city to a point.
        spans = np.linalg.norm(present - np.median(present, axis=0), axis=1)
        near = present[spans <= 5 * np.quantile(spans, 0.9)]
        scale = float(np.sqrt(near.var(axis=0).sum() / 2))
        return cls((latitude.name, longitude.name), axes, near.mean(axis=0), max(scale, 1e-9), marks_missing)

    @property
    def parts(self) -> list[Part]:
        return [Part("place", 3), _MISSING] if self.marks_missing else [Part("place", 3)]

    def encode(self, table: Table, p: int) -> list[Points]:
        local = self.deviations(table)
        marks = np.isnan(local[:, :1]).astype(float)
        return [np.nan_to_num(local), marks] if self.marks_missing else [np.nan_to_num(local)]

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        """Far places are drawn in, as far numbers are, so that no slope is followed across the globe."""
        return [_soften(blocks[0].copy()), *blocks[1:]]

    def known(self, table: Table) -> BoolArray:
        return ~(table.columns[self.columns[0]].missing | table.columns[self.columns[1]].missing)

    def deviations(self, table: Table) -> FloatArray:
        points = _on_sphere(*(table.columns[name].values for name in self.columns))
        # Unlike a matrix product, einsum rounds a row alike in every batch.
        return np.einsum("ij,kj->ik", (points - self.centre) / self.scale, self.axes)


def _numbers(column: Column, order: tuple[str, ...] | None) -> FloatArray:
    if order is None:
        return column.seconds() if column.values.dtype.kind == "M" else column.values
    codes, labels = column.labels()
    ranks = {label: rank for rank, label in enumerate(order)}
    return np.array([*(ranks.get(label, np.nan) for label in labels), np.nan])[codes]


def _straightening_asinh(summary: FloatArray) -> tuple[float, float] | None:
    """The origin and unit of the mildest asinh that straightens a skewed column, or ``None`` if it needs none."""
    tail = len(summary) // 50  # The body omits 2% of the values at each end.
    body = summary[tail : len(summary) - tail]
    distinct_values = 1 + np.count_nonzero(np.diff(body))
    if distinct_values < 10:
        return None
    skew = _skewness(body)
    if abs(skew) < 1:
        return None
    edge, median = body[0 if skew > 0 else -1], np.median(body)
    # The origin lies just beyond the edge at which the values crowd. For amounts that start near zero it is zero
    # itself, so that their differences become ratios.
    starts_near_zero = 0 <= edge * np.sign(skew) <= abs(median) / 2
    origin = 0.0 if starts_near_zero else edge - np.sign(skew) * 0.01 * abs(median - edge)
    sizes = np.abs(body - origin)
    units = np.geomspace(sizes.max(), sizes[sizes > 0].min(), 16) * 0.9
    skews = np.array([abs(_skewness(np.arcsinh((body - origin) / unit))) for unit in units])
    is_straight = skews <= max(0.1, skews.min())
    return float(origin), float(units[is_straight.argmax()])


def _skewness(values: FloatArray) -> float:
    deviations = values - values.mean()
    deviations /= np.abs(deviations).max()  # The cubes of tiny deviations would otherwise underflow.
    squares = deviations**2
    return float(squares @ deviations / squares.sum() ** 1.5 * np.sqrt(len(values)))


def _centre_and_scale(summary: FloatArray) -> tuple[float, float]:
    """The mean and standard deviation of ascending values, once their outliers have been pulled in."""
    if np.count_nonzero(np.diff(summary)) == 1:
        # A column of two values puts them 1.7 apart, however rare one is, so that a mismatch counts as in a category.
        return float(summary.mean()), float(np.ptp(summary)) / 1.7
    low, lower, median, upper, high = np.interp([0.1, 0.25, 0.5, 0.75, 0.9], np.linspace(0, 1, len(summary)), summary)
    # If ties make the quartiles equal, the deciles set the reach. If those are equal too, nothing is clipped.
    reach = 3 * (upper - lower) or 2 * (high - low) or np.inf
    winsorized = np.clip(summary, median - reach, median + reach)
    return float(winsorized.mean()), float(winsorized.std()) or 1.0


def _soften(standard: FloatArray) -> FloatArray:
    """Leave the body as it is and let the tails grow logarithmically, which keeps their order."""
    far = np.abs(standard) > _LINEAR_REACH
    standard[far] = np.sign(standard[far]) * (_LINEAR_REACH + np.log1p(np.abs(standard[far]) - _LINEAR_REACH))
    return standard


def unsoftened(values: FloatArray) -> FloatArray:
    """Give encoded numbers their tails back, up to 1e13 deviations, for a model that looks for outliers."""
    excess = np.clip(np.abs(values) - _LINEAR_REACH, 0, 30)
    return values + np.sign(values) * (np.expm1(excess) - excess)


def _on_sphere(latitude: FloatArray, longitude: FloatArray) -> FloatArray:
    north, east = np.radians(latitude), np.radians(longitude)
    return np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
