"""A column as the imputer sees it: features for the linear guess, coordinates for the distance, and outcomes."""

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.data.table import Column

_KNOTS = 128
# The curved features are small, so that the ridge holds them back more than the straight one.
_CURVED = 0.4
_MOST_AXES, _CODE_WIDTH = 12, 8
_DAY = 86400


class QuantityFeatures:
    """A number or a date: its standard score, and three smooth functions of its rank."""

    places = np.ones((1, 1))

    def __init__(self, column: Column, most: int) -> None:
        self.is_date = column.values.dtype.kind == "M"
        present = self._on_line(column)[~column.missing]
        self._size = float(np.abs(present).max()) or 1.0  # In this unit no square overflows.
        self._mean, self._deviation = float((present / self._size).mean()), float((present / self._size).std()) or 1.0
        distinct, counts = np.unique(present, return_counts=True)
        self._range, ranks = (distinct[0], distinct[-1]), (np.cumsum(counts) - counts / 2) / len(present)
        knots = np.unique(np.searchsorted(ranks, np.linspace(0, 1, _KNOTS)).clip(max=len(ranks) - 1))
        self._knots = self._scores(distinct[knots]), ranks[knots]
        self._rank_deviation = float(np.sqrt(counts @ (ranks - 0.5) ** 2 / len(present))) or 1.0
        self._step = next((step for step in (_DAY, 60, 1) if not (present % step).any()), 1e-3) * self.is_date
        self.width, self.guessed = max(1, min(4, most, len(distinct) - 1)), 1

    def features(self, column: Column) -> FloatArray:
        scores = self.outcomes(column)[:, 0]
        ranks = np.where(column.missing, np.nan, np.interp(scores, *self._knots))
        curves = (ranks - 0.5) / self._rank_deviation, np.cos(2 * np.pi * ranks), np.cos(3 * np.pi * ranks)
        return np.column_stack([scores, *(_CURVED * each for each in curves)])[:, : self.width]

    def coordinates(self, features: FloatArray, column: Column) -> FloatArray:
        """Halfway between the score and the rank."""
        return features if self.width == 1 else (features[:, :1] + features[:, 1:2] / _CURVED) / 2

    def outcomes(self, column: Column) -> FloatArray:
        return self._scores(self._on_line(column).clip(*self._range))[:, None]

    def guesses(self, features: FloatArray) -> FloatArray:
        return features[:, :1].clip(*self._scores(np.array(self._range)))

    def numbers(self, fills: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            return (fills[:, 0] * self._deviation + self._mean) * self._size

    def chosen(self, fills: FloatArray) -> AnyArray:
        """Cells within the column's range. Dates are as round as its own."""
        values = self.numbers(fills)
        values = (np.round(values / self._step) * self._step if self._step else values).clip(*self._range)
        return np.round(values * 1e6).astype(np.int64).astype("datetime64[us]") if self.is_date else values

    def _on_line(self, column: Column) -> FloatArray:
        return column.seconds() if self.is_date else column.values

    def _scores(self, values: FloatArray) -> FloatArray:
        return (values / self._size - self._mean) / self._deviation


class LevelFeatures:
    """Anything else. Levels are numbered from the commonest, and the first that repeat have a feature each.

    ``examples`` holds a row with each level.
    """

    def __init__(self, column: Column, most: int) -> None:
        codes, labels = _labels(column)
        counts = np.bincount(codes[codes >= 0])
        order = np.argsort(-counts, kind="stable")
        self.levels = {labels[code]: level for level, code in enumerate(order.tolist())}
        self.examples = np.unique(codes, return_index=True)[1][-len(counts) :][order]
        self.width = self.guessed = min(most, int((counts > 1).sum()))
        # Many levels get scattered points on a sphere, in place of an axis each.
        scattered = np.cos(np.outer(np.arange(1, len(order) + 1) ** 1.5, np.sqrt(np.arange(2, 2 + _CODE_WIDTH) + 0.5)))
        places = np.eye(len(order)) if len(order) <= _MOST_AXES else scattered
        self.places = places / np.linalg.norm(places, axis=1, keepdims=True)

    def features(self, column: Column) -> FloatArray:
        return np.where(column.missing[:, None], np.nan, self._numbered(column)[:, None] == np.arange(self.width))

    def coordinates(self, features: FloatArray, column: Column) -> FloatArray:
        """The place of each known level of the column, and otherwise the expected place."""
        levels, expected = self._numbered(column), features @ self.places[: self.width]
        return np.where(levels[:, None] >= 0, self.places[levels], expected)

    def outcomes(self, column: Column) -> Points:
        levels = self._numbered(column)
        return sparse.csr_array(
            (np.ones(len(levels)), levels, np.arange(len(levels) + 1)), (len(levels), len(self.levels))
        )

    def guesses(self, features: FloatArray) -> Points:
        shares = np.maximum(features, 0)
        guesses = sparse.csr_array(shares / np.maximum(shares.sum(axis=1, keepdims=True), 1))
        guesses.resize(len(shares), len(self.levels))
        return guesses

    def chosen(self, fills: Points) -> AnyArray:
        """The level with the highest score; of equals, the commonest."""
        fills = sparse.coo_array(fills)
        order = np.lexsort((-fills.col, fills.data, fills.row))
        levels = np.zeros(fills.shape[0], np.int64)
        levels[fills.row[order]] = fills.col[order]
        return levels

    def _numbered(self, column: Column) -> IntArray:
        codes, labels = _labels(column)
        return np.array([*(self.levels.get(label, -1) for label in labels), -1])[codes]


def _labels(column: Column) -> tuple[IntArray, list[str]]:
    """Each vector is a level of its own."""
    if column.values.ndim == 1:
        return column.labels()
    rows = np.flatnonzero(~column.missing)
    return np.where(column.missing, -1, np.cumsum(~column.missing) - 1), list(map(str, range(len(rows))))
