"""``TableOutlierDetector``."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin.base.copies import first_copies, row_digests
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_count, check_jobs, check_positive
from nearkin.cleaning.oddness import Oddness, encoding_of_the_bulk, points_with_tails
from nearkin.cleaning.rows import StoredRows
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table
from nearkin.encoding.shares import largest_shares
from nearkin.encoding.vectors import Encoding, part_scores
from nearkin.neighbors.outlier_factor import Reachability, check_contamination
from nearkin.search.metric import Metric
from nearkin.search.threads import blocks
from nearkin.storage.pickling import HasState
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.arguments import TableReading

_AUTO_OFFSET = -1.75
_CELLS_AT_ONCE = 2**22
_NAMED_NEIGHBORS = 5
_KEYS = ("kth_distances", "mean_reaches", "factors")


class TableOutlierDetector(TableReading, OutlierMixin, HasState, BaseEstimator):
    """Find the odd rows of a raw table, and the columns that make them odd.

    A row's score is minus its local outlier factor: about -1 if it is as near its neighbours as they are to theirs, and
    -3 if it is three times as far. Copies of a row count once as the neighbours of others.

    Parameters
    ----------
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers, at most 0.5. ``"auto"`` takes those that score below -1.75.
    n_neighbors : int, default=20
        At most half the distinct rows are used. A row with this many copies is not odd.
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
        self.contamination, self.n_neighbors = contamination, n_neighbors
        self.id_column, self.column_types, self.n_jobs = id_column, column_types, n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def fit(self, X: Data, y: Data = None) -> Self:
        """Score each row among the others.

        Parameters
        ----------
        X : table
        y : ignored
        """
        share, k = check_contamination(self.contamination), check_count("n_neighbors", self.n_neighbors)
        check_jobs(self.n_jobs)
        table, types, schema = self._read(X)
        rows = StoredRows.of(schema, table)
        encoding = encoding_of_the_bulk(rows.cells, types)
        points = points_with_tails(encoding, rows.cells)
        firsts, places = first_copies(row_digests(points))
        oddness = Oddness.fit(_store(points[firsts], np.bincount(places)), k, self.n_jobs)
        self._fitted, self.scores_ = (rows.take(firsts), encoding, oddness), -oddness.stored_factors[places]
        self.offset_ = _AUTO_OFFSET if share is None else float(np.percentile(self.scores_, 100 * share))
        self._name_features(schema)
        return self

    def fit_predict(self, X: Data, y: Data = None) -> IntArray:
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
        points = self._queries(X)[1]
        return -self._fitted[2].of(points, self.n_jobs)[0]

    def decision_function(self, X: Data) -> FloatArray:
        """``score_samples(X) - offset_``, which is negative for an outlier.

        Parameters
        ----------
        X : table
        """
        return self.score_samples(X) - self.offset_

    def explain(self, X: Data) -> Explanation:
        """Say what sets each row apart from its neighbours. It prints the oddest rows.

        Parameters
        ----------
        X : table

        Returns
        -------
        Explanation
            Its frame has a row for each row of ``X``: ``query``, ``score``, ``outlier``; the ``column`` that differs
            most, its ``value``, and the neighbours' ``typical`` one; ``differs_most`` in words; the ids of the five
            nearest ``neighbors``; and ``share_<column>`` of the squared distances to all the neighbours.
        """
        table, points = self._queries(X)
        stored, encoding, oddness = self._fitted
        factors, rows = oddness.of(points, self.n_jobs)
        shares = _shares(encoding, points, oddness.store, rows)
        columns: dict[str, AnyArray] = {
            "query": np.arange(table.rows),
            "score": -factors,
            "outlier": -factors < self.offset_,
        }
        columns |= {name: np.full(table.rows, None) for name in ("column", "value", "typical")}
        leading = np.argmax([np.zeros(table.rows), *shares.values()], axis=0)
        for at, name in enumerate(shares, 1):
            which = np.flatnonzero(leading == at)
            typical = stored.cells[name].take(_typical_rows(stored.cells[name], rows[which]))
            columns["column"][which], columns["typical"][which] = name, stored.shown(typical)
            columns["value"][which] = stored.shown(table[name].take(which))
        columns["differs_most"] = largest_shares(list(shares), np.reshape(list(shares.values()), (-1, table.rows)))
        columns["neighbors"] = np.fromiter(stored.ids[rows[:, :_NAMED_NEIGHBORS]].tolist(), object)
        shown, labels = list(columns)[3:], self._labels(-factors)
        explanation = Explanation(
            columns | {f"share_{name}": each for name, each in shares.items()}, labels, shown=shown
        )
        return explanation._featuring(
            np.argsort(-factors, kind="stable"),
            lambda row: f"Row {row}: score {-factors[row]:.3g}" + ", an outlier" * int(labels[row] < 0),
            "rows",
        )

    def _labels(self, scores: FloatArray) -> IntArray:
        return np.where(scores < self.offset_, -1, 1)

    def _schema(self) -> Schema:
        check_is_fitted(self)
        return self._fitted[0].schema

    def _queries(self, X: Data) -> tuple[Table, Points]:
        table = self._schema().read(X, type(self).__name__, self._fitted[1].levels)
        return table, points_with_tails(self._fitted[1], table)

    def _export(self) -> dict[str, Any]:
        rows, encoding, oddness = self._fitted
        state = {"rows": rows.state(), "encoding": encoding.export(), "copies": oddness.store.column("copies")}
        settled = {"n_neighbors": oddness.k, "least": oddness.least, "scores": self.scores_, "offset": self.offset_}
        return state | settled | dict(zip(_KEYS, oddness.known, strict=False))

    def _restore(self, state: State) -> None:
        rows, encoding = StoredRows.restored(state["rows"]), Encoding.restore(state["encoding"])
        kth, reaches, factors, copies = (saved_array(state, key, rows.cells.rows) for key in (*_KEYS, "copies"))
        store = _store(points_with_tails(encoding, rows.cells), copies.astype(np.int64))
        k, least = check_count("n_neighbors", state["n_neighbors"]), check_positive("least", state["least"])
        self._fitted = rows, encoding, Oddness(store, k, least, Reachability(kth, reaches, factors, 0.0))
        self.scores_, self.offset_ = saved_array(state, "scores", None), float(state["offset"])
        self._name_features(rows.schema)


def _store(points: Points, copies: IntArray) -> Store:
    return Store(Batch(points, {"copies": copies}), Metric("minkowski"))


def _shares(encoding: Encoding, points: Points, store: Store, rows: IntArray) -> dict[str, FloatArray]:
    """Each column's share of a query's squared distances to its neighbours. Latitude and longitude split theirs."""
    if not (count := len(encoding.codings)):
        return {}
    scores, owners = np.zeros((len(rows), count)), encoding.attributes[encoding.owners]
    for span in blocks(len(rows), _CELLS_AT_ONCE * len(rows) // max(1, points.size)):
        queries = points[span].astype(np.float64)
        for neighbors in rows[span].T:
            scores[span] += part_scores(queries, store.take_points(neighbors), owners, count, 2)
    scores /= np.maximum(scores.sum(axis=1, keepdims=True), 1e-300)
    return {
        name: scores[:, at] / len(each.columns) for at, each in enumerate(encoding.codings) for name in each.columns
    }


def _typical_rows(column: Column, rows: IntArray) -> IntArray:
    """Of each list of rows, the one with the median number or date, or the commonest word."""
    if column.values.ndim == 2:
        return rows[:, 0]
    present, queries = ~column.missing[rows], np.arange(len(rows))
    if column.is_text:
        codes = column.distinct[0][rows]
        return rows[queries, (sum(codes == each[:, None] for each in codes.T) * present).argmax(axis=1)]
    return rows[queries, np.argsort(column.values[rows], axis=1)[queries, np.maximum(present.sum(axis=1) - 1, 0) // 2]]
