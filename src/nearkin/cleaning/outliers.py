"""``TableOutlierDetector``, whose score is the sum of two parts.

The *global* part is high for a row that is far from the nearest tenth of the table, so it finds outliers that come in
groups too. The *local* part is high for a row that is farther from its neighbours than they are from theirs, so it
finds an unusual combination of usual values.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin.base.copies import fixed_sample
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_count, check_jobs
from nearkin.cleaning.rows import StoredRows, featured_rows
from nearkin.data.inference import ColumnTypes
from nearkin.data.reader import infer_kind
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, to_table
from nearkin.encoding.coding import Coding
from nearkin.encoding.quantities import NumberCoding, unsoftened
from nearkin.encoding.shares import largest_shares
from nearkin.encoding.vectors import fit_encoding, part_scores
from nearkin.neighbors.outlier_factor import check_contamination
from nearkin.search.metric import Metric
from nearkin.search.threads import blocks
from nearkin.storage.pickling import HasState
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.validation import TableReading

_MOST_STORED_ROWS = 30_000  # A longer table is compared with a sample of its rows, so that time grows linearly.
_GLOBAL_SAMPLE_ROWS = 1000
_GLOBAL_SHARE = 0.1
_USUAL_LOCAL_RATIO = 1.15  # Ordinary rows reach this ratio by chance, so the local part counts only the excess.
_NEGLIGIBLE_SHARE = 0.15  # A gap between neighbours hardly matters if it is below this share of the usual distance.
_DENSEST_SHARE = 0.1  # This quantile of the stored rows' spacings is their floor.
_RARE_SHARE = 0.05  # Rare levels together hold less than this share of the rows, divided among the categorical columns.
_MAGNITUDE_STEP = 100  # A nearly constant column's unit is at most this times max(|its usual value|, 1).
_LEAST_OUTLYING_SCORE = 2.0
_MOST_TAIL_GROWTH = 10.0
_WIDE_GAP = 2.5  # Two successive scores have a wide gap between them if their ratio is above this.
_MOST_SHARE_BETWEEN_FENCES = 0.004
_ROWS_AT_ONCE = 20_000
_CELLS_AT_ONCE = 2**22
_NAMED_NEIGHBORS = 5


class TableOutlierDetector(TableReading, OutlierMixin, HasState, BaseEstimator):
    """Find the odd rows of a raw table, and the columns that make them odd.

    A row is odd if it is far from most of the table, or farther from its neighbours than they are from theirs. A
    typical row scores about -1, and the score falls in proportion to how far out a row lies.

    Parameters
    ----------
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers, at most 0.5. ``"auto"`` takes those that score below -2 and lie
        beyond the tail of the other scores, which is under 1% of a clean table.
    n_neighbors : int, default=20
        The number of neighbours that a row is compared with. At most half the rows are used.
    id_column, column_types, n_jobs
        As for `TableClassifier`.

    Attributes
    ----------
    scores_ : ndarray of shape (rows,)
        The score of each fitted row. Lower is odder.
    offset_ : float
        The score below which a row is an outlier.

    Examples
    --------
    >>> from nearkin import TableOutlierDetector
    >>> table = {"age": [31, 35, 450, 28, 40, 33], "height": [170, 182, 175, 168, 177, 180]}
    >>> detector = TableOutlierDetector()
    >>> detector.fit_predict(table)
    array([ 1,  1, -1,  1,  1,  1])
    >>> detector.explain(table).to_frame().loc[2, ["column", "value", "typical"]].tolist()
    ['age', 450, 35]
    """

    __module__ = "nearkin"

    def __init__(
        self,
        contamination: float | str = "auto",
        *,
        n_neighbors: int = 20,
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.contamination = contamination
        self.n_neighbors = n_neighbors
        self.id_column = id_column
        self.column_types = column_types
        self.n_jobs = n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return "_scorer" in vars(self)

    def fit(self, X: Data, y: Data | None = None) -> Self:
        """Score each row among the others.

        Parameters
        ----------
        X : table
        y : ignored
        """
        check_contamination(self.contamination)
        check_jobs(self.n_jobs)
        table = to_table(X)
        table, types, schema = self._read(table, _types_of_constants(table))
        rows = StoredRows.of(schema, table)
        scorer = _Scorer(rows.take(fixed_sample(table.rows, _MOST_STORED_ROWS)), types, self.n_neighbors, self.n_jobs)
        self._settle(scorer, scorer.scores(rows.cells, self.n_jobs))
        return self

    def fit_predict(self, X: Data, y: Data | None = None) -> IntArray:
        """Fit, and label each row: -1 for an outlier, and otherwise 1.

        Parameters
        ----------
        X : table
        y : ignored
        """
        return self._labels(self.fit(X).scores_)

    def predict(self, X: Data) -> IntArray:
        """Label rows: -1 for an outlier, and otherwise 1.

        Parameters
        ----------
        X : table
        """
        return self._labels(self.score_samples(X))

    def score_samples(self, X: Data) -> FloatArray:
        """Score rows; lower is odder. A row that equals a fitted one is not its own neighbour, and gets its score.

        Parameters
        ----------
        X : table
        """
        queries = self._queries(X)
        return self._scorer.scores(queries, self.n_jobs)

    def decision_function(self, X: Data) -> FloatArray:
        """``score_samples(X) - offset_``, which is negative for an outlier.

        Parameters
        ----------
        X : table
        """
        return self.score_samples(X) - self.offset_

    def explain(self, X: Data) -> Explanation:
        """Say what sets each row apart from the rows most like it. It prints the oddest rows.

        Parameters
        ----------
        X : table

        Returns
        -------
        Explanation
            Its frame has a row for each row of ``X``: ``query``, ``score``, ``outlier``; the ``column`` that differs
            most, its ``value``, and the ``typical`` one among the rows that it was compared with; ``differs_most`` in
            words; the ids of the five nearest ``neighbors``; and ``share_<column>`` of the squared distances.
        """
        queries = self._queries(X)
        parts = [self._scorer.reasons(queries.take(span), self.n_jobs) for span in blocks(queries.rows, _ROWS_AT_ONCE)]
        reasons = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        scores = reasons.pop("score")
        is_outlier = scores < self.offset_

        def title(row: int) -> str:
            return f"Row {row}: score {scores[row]:.3g}" + (", an outlier" if is_outlier[row] else "")

        titles, note = featured_rows(np.argsort(scores, kind="stable"), title, "rows")
        columns = {"query": np.arange(queries.rows), "score": scores, "outlier": is_outlier, **reasons}
        shown = ["column", "value", "typical", "differs_most", "neighbors"]
        return Explanation(columns, self._labels(scores), shown=shown, titles=titles, note=note)

    def _settle(self, scorer: "_Scorer", scores: FloatArray, offset: float | None = None) -> None:
        if offset is None:
            share = check_contamination(self.contamination)
            offset = _automatic_offset(scores) if share is None else float(np.quantile(scores, share))
        self._scorer, self.scores_, self.offset_ = scorer, scores, offset
        self._name_features(scorer.rows.schema)

    def _labels(self, scores: FloatArray) -> IntArray:
        return np.where(scores < self.offset_, -1, 1)

    def _schema(self) -> Schema:
        check_is_fitted(self)
        return self._scorer.rows.schema

    def _queries(self, X: Data) -> Table:
        return self._schema().read(X, type(self).__name__, self._scorer.encoding.levels)

    def _export(self) -> dict[str, Any]:
        """The scales and the indexes follow from the stored rows, and are quick to make again."""
        scorer = self._scorer
        return {
            "rows": scorer.rows.export(),
            "column_types": {"orders": scorer.types.orders, "places": scorer.types.places},
            "n_neighbors": scorer.k,
            "scores": self.scores_,
            "offset": self.offset_,
        }

    def _restore(self, state: State) -> None:
        rows = StoredRows.restore(state["rows"])
        orders = {name: tuple(order) for name, order in state["column_types"]["orders"].items()}
        places = [(latitude, longitude) for latitude, longitude in state["column_types"]["places"]]
        scorer = _Scorer(rows, ColumnTypes(rows.schema.kinds, orders, places), state["n_neighbors"], self.n_jobs)
        if state["scores"] is None:
            self._settle(scorer, scorer.scores(rows.cells, self.n_jobs))
        else:
            self._settle(scorer, saved_array(state, "scores", None), float(state["offset"]))


class _Parts(NamedTuple):
    """The global and the local part of each query's score, and the stored rows behind each, nearest first."""

    global_part: FloatArray
    local_part: FloatArray
    sampled_rows: IntArray
    neighbors: IntArray

    @property
    def scores(self) -> FloatArray:
        return -(self.global_part + self.local_part)


class _Scorer:
    """The stored rows as points, and the distances that are usual among them."""

    def __init__(self, rows: StoredRows, types: ColumnTypes, k: int, n_jobs: int | None) -> None:
        self.rows, self.types = rows, types
        cells = rows.cells
        # With every row a neighbour of every other, all would be equally far from the rest.
        self.k = max(1, min(check_count("n_neighbors", k), cells.rows // 2))

        encoding = fit_encoding(cells, types, None)
        self.encoding = replace(encoding, codings=tuple(_on_a_plain_scale(each, cells) for each in encoding.codings))
        columns = {at: cells[coding.columns[0]] for at, coding in enumerate(encoding.codings)}
        categories = [at for at, coding in enumerate(encoding.codings) if _has_levels(coding, columns[at])]
        # The more categories a table has, the less it means that a row is rare in one of them.
        self._rarities = {at: _Rarity.of(columns[at], _RARE_SHARE / len(categories)) for at in categories}
        points = self._points(cells)
        self._store: Store = Store(Batch(points, {}), Metric("minkowski"))
        self._sampled = fixed_sample(cells.rows, _GLOBAL_SAMPLE_ROWS)
        self._sample: Store = Store(Batch(points[self._sampled], {}), Metric("minkowski"))

        self._usual_remoteness = float(np.median(self._remoteness(points[self._sampled], n_jobs)[0]))
        spacings = self._spacings(points, n_jobs)[0]
        # A pile of copies would make the rows around it look isolated, so spacings have a floor.
        self._stored_spacings = np.maximum(spacings, np.quantile(spacings, _DENSEST_SHARE))

    def scores(self, table: Table, n_jobs: int | None) -> FloatArray:
        spans = blocks(table.rows, _ROWS_AT_ONCE)
        return np.concatenate([self._parts(self._points(table.take(span)), n_jobs).scores for span in spans])

    def reasons(self, table: Table, n_jobs: int | None) -> dict[str, AnyArray]:
        """The columns of an explanation. A row is compared with the rows behind the greater of its two parts."""
        points = self._points(table)
        parts = self._parts(points, n_jobs)
        is_local = parts.local_part > np.maximum(parts.global_part - 1, 0)
        names = [name for coding in self.encoding.codings for name in coding.columns]
        shares = np.zeros((len(names), table.rows))
        leading, value, typical = np.full((3, table.rows), None)
        for queries, others in ((is_local, parts.neighbors), (~is_local, parts.sampled_rows)):
            if not (queries.any() and names):
                continue
            shares[:, queries] = self._shares(points[queries], others[queries])
            for at, name in enumerate(names):
                led = np.flatnonzero(queries & (shares.argmax(axis=0) == at) & (shares[at] > 0))
                stored = self.rows.cells[name]
                leading[led] = name
                value[led] = self.rows.shown(table[name].take(led))
                typical[led] = self.rows.shown(stored.take(_typical_rows(stored, others[led])))
        neighbors = self.rows.ids[parts.neighbors[:, :_NAMED_NEIGHBORS]]
        return {
            "score": parts.scores,
            "column": leading,
            "value": value,
            "typical": typical,
            "differs_most": largest_shares(names, shares),
            "neighbors": np.fromiter(neighbors.tolist(), object),
            **{f"share_{name}": share for name, share in zip(names, shares, strict=True)},
        }

    def _parts(self, points: Points, n_jobs: int | None) -> _Parts:
        remoteness, sampled = self._remoteness(points, n_jobs)
        spacings, neighbors = self._spacings(points, n_jobs)
        # Distances well below 1, which is a column's spread, hardly matter. So each ratio has a constant added to its
        # numerator and its denominator.
        usual = self._usual_remoteness + 1
        negligible = _NEGLIGIBLE_SHARE * usual
        ratios = (spacings + negligible) / (self._stored_spacings[neighbors].mean(axis=1) + negligible)
        local_part = np.maximum(ratios - _USUAL_LOCAL_RATIO, 0)
        return _Parts((remoteness + 1) / usual, local_part, self._sampled[sampled], neighbors)

    def _remoteness(self, points: Points, n_jobs: int | None) -> tuple[FloatArray, IntArray]:
        """The mean distance to the nearest tenth of the sample, and those rows of the sample."""
        k = max(3, round(_GLOBAL_SHARE * len(self._sample)))
        distances, rows = _nearest_others(self._sample, points, k, n_jobs)
        return distances.mean(axis=1), rows

    def _spacings(self, points: Points, n_jobs: int | None) -> tuple[FloatArray, IntArray]:
        """The mean distance to the nearest tenth of the k neighbours, and all k."""
        distances, rows = _nearest_others(self._store, points, self.k, n_jobs)
        return distances[:, : max(1, self.k // 10)].mean(axis=1), rows

    def _points(self, table: Table) -> Points:
        """The encoded rows, in which a far number is far, followed by a coordinate for the rarity of each category."""
        points = self.encoding.points(table)
        codings, attributes = self.encoding.codings, self.encoding.attributes[self.encoding.owners]
        numbers = [at for at, coding in enumerate(codings) if isinstance(coding, NumberCoding)]
        axes = np.searchsorted(attributes, numbers)
        rarities = np.empty((table.rows, len(self._rarities)), points.dtype)
        for column, (at, rarity) in enumerate(self._rarities.items()):
            rarities[:, column] = rarity.of_cells(table[codings[at].columns[0]])
        if sparse.issparse(points):
            is_number = np.isin(points.indices, axes)
            points.data[is_number] = unsoftened(points.data[is_number])
            return sparse.hstack([points, sparse.csr_array(rarities)], format="csr")
        points[:, axes] = unsoftened(points[:, axes])
        return np.hstack([points, rarities])

    def _shares(self, points: Points, rows: IntArray) -> FloatArray:
        """Each column's share of the squared distances from each point to its rows, of shape (columns, points)."""
        codings = self.encoding.codings
        owners = np.append(self.encoding.attributes[self.encoding.owners], list(self._rarities)).astype(np.intp)
        squares = np.zeros((len(rows), len(codings)))
        for span in blocks(len(rows), _CELLS_AT_ONCE * len(rows) // max(1, points.size)):
            queries = points[span].astype(np.float64)
            for others in rows[span].T:
                squares[span] += part_scores(queries, self._store.take_points(others), owners, len(codings), 2)
        shares = squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)
        # A latitude and its longitude split their share.
        widths = np.array([len(coding.columns) for coding in codings])
        return np.repeat((shares / widths).T, widths, axis=0)


@dataclass(frozen=True)
class _Rarity:
    """How far a rare level lies from the common ones. Without this, all levels of a category are equally far apart."""

    by_label: dict[str, float]
    of_unseen: float

    @classmethod
    def of(cls, column: Column, rare_share: float) -> Self:
        codes, labels = column.labels()
        counts = np.bincount(codes[codes >= 0], minlength=len(labels)).tolist()
        # A level is rare only if few rows have a level as rare. In a column of names, none is.
        by_count, rows_so_far = {}, 0
        # The extra count of 1 stands for a level that is not seen until a query has it.
        for count, levels in sorted(Counter([1, *counts]).items()):
            rows_so_far += count * levels
            by_count[count] = max(0.0, 2 * float(np.log(rare_share * len(codes) / rows_so_far)))
        return cls({label: by_count[count] for label, count in zip(labels, counts, strict=True)}, by_count[1])

    def of_cells(self, column: Column) -> FloatArray:
        codes, labels = column.labels()
        return np.array([*(self.by_label.get(label, self.of_unseen) for label in labels), 0.0])[codes]


def _types_of_constants(table: Table) -> dict[str, str]:
    """A column of one value is no use to a predictor, but a new row that departs from it is odd. So we keep it."""
    types = {}
    for name, column in table.columns.items():
        if table.rows and not column.missing.any() and (column.values == column.values[0]).all():
            kind = column.spelling.kind or infer_kind(column.take(slice(1))).kind
            types[name] = {"text": "category", "time": "number", "duration": "number"}.get(kind, kind)
    return types


def _has_levels(coding: Coding, column: Column) -> bool:
    """Whether a column is a category, or a number with two values at most."""
    return coding.kind == "category" or (coding.kind == "number" and len(column.distinct[1]) <= 2)


def _on_a_plain_scale(coding: Coding, table: Table) -> Coding:
    """Scale a number by the range of its ordinary values. We do not straighten its skew, which would hide outliers."""
    if not isinstance(coding, NumberCoding):
        return coding
    values = coding.numbers(table)
    values = values[~np.isnan(values)]
    if not len(values):
        return coding
    origin = float(np.median(values / 2)) * 2  # Halving keeps the mean of two huge values from overflowing.
    return replace(coding, origin=origin, unit=_unit_of(values), bent=False, centre=0.0, scale=1.0)


def _unit_of(values: FloatArray) -> float:
    """The difference that counts as 1 in the distance, which is one standard deviation for normal values."""
    # In units of the largest value, no difference overflows.
    size = float(np.abs(values).max()) or 1.0
    distinct = np.unique(values / size)
    low, high = np.quantile(values / size, [0.005, 0.995])
    if len(distinct) == 1:
        return size / 10
    if low == high:
        # A nearly constant column shows no spread, so we can only go by magnitude: 1e6 among zeros is no mere flag.
        return min(float(np.ptp(distinct)) / 2 * size, _MAGNITUDE_STEP * max(abs(float(low)) * size, 1))
    if len(distinct) == 2:
        return float(np.ptp(distinct)) / 2 * size
    # A code such as 999 may fill many rows and stretch the range, but it is only one of the distinct values.
    lower, upper = np.quantile(distinct, [0.05, 0.95], method="lower")
    return float(min((high - low) / 5, (upper - lower) * 0.6)) * size


def _nearest_others(store: Store, points: Points, k: int, n_jobs: int | None) -> tuple[FloatArray, IntArray]:
    """The distances and rows of the k nearest. One row at distance 0 is taken for the query, and skipped."""
    distances, rows = Lookup(store, points, min(k + 1, len(store)), n_jobs=n_jobs).all().as_matrices()
    if len(store) == 1:
        return distances, rows
    is_stored = distances[:, :1] == 0
    return np.where(is_stored, distances[:, 1:], distances[:, :-1]), np.where(is_stored, rows[:, 1:], rows[:, :-1])


def _automatic_offset(scores: FloatArray) -> float:
    """Extend the bulk of the scores by a power law, to a near and a far fence.

    Even a heavy tail seldom passes the far one, so all rows beyond it are outliers. Between the two, only a few are.
    """
    bulk = np.sort(-scores)
    # Many outliers would pass for a heavy tail themselves, so the bulk ends at the first wide gap in its top fifth.
    is_before_gap = (bulk[1:] > _WIDE_GAP * bulk[:-1]) & (np.arange(1, len(bulk)) >= 0.8 * len(bulk))
    if is_before_gap.any():
        bulk = bulk[: is_before_gap.argmax() + 1]
    median, upper, top = np.quantile(bulk, [0.5, 0.8, 0.95], method="lower")
    growth = min((top - median) / (upper - median), _MOST_TAIL_GROWTH) if upper > median else _MOST_TAIL_GROWTH
    near_fence = median + (top - median) * growth**0.5
    far_fence = median + (top - median) * growth**1.5
    oddest = np.quantile(-scores, 1 - _MOST_SHARE_BETWEEN_FENCES, method="higher")
    return -max(_LEAST_OUTLYING_SCORE, float(np.clip(oddest, near_fence, far_fence)))


def _typical_rows(column: Column, rows: IntArray) -> IntArray:
    """From each list of rows, the one with the median number or date, or with the commonest word."""
    if column.values.ndim == 2:
        return rows[:, 0]
    is_present = ~column.missing[rows]
    if column.is_text:
        codes = column.distinct[0][rows]
        counts = sum(codes == each[:, None] for each in codes.T)
        places = np.where(is_present, counts, 0).argmax(axis=1)
    else:
        # Missing cells sort last.
        middles = np.maximum(is_present.sum(axis=1) - 1, 0) // 2
        places = np.argsort(column.values[rows], axis=1)[np.arange(len(rows)), middles]
    return rows[np.arange(len(rows)), places]
