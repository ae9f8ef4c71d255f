"""Fill missing numbers from the nearest rows that have them, with scikit-learn's interface."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray, State
from nearkin.base.conversion import unmasked
from nearkin.base.fitted import all_or_nothing, saved_array
from nearkin.base.validation import check_choice, check_count, check_finite, check_flag
from nearkin.neighbors.base import MetricArgument
from nearkin.search.metric import Metric
from nearkin.storage.pickling import HasState
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

# The first search lists at most this many neighbours of each query.
_MOST_LISTED = 256


def nearest_donors(
    lookup: Lookup, wanted: BoolArray, present: BoolArray, k: int
) -> Iterator[tuple[int, IntArray, FloatArray, IntArray]]:
    """Find the donors for each missing cell: the k nearest rows that have a value in its column.

    ``wanted`` marks the queries' missing cells, and ``present`` the stored rows' filled ones. Each result is a column,
    some of the queries that want it, and their donors' distances and rows, of shape (queries, k or fewer).
    """
    # One search, with a margin for the neighbours that lack a column, finds the donors of most cells at once.
    counts = present.sum(axis=0)
    share_present = np.quantile(counts[wanted.any(axis=0)], 0.25) / len(present)
    # The number of donors among the listed rows varies by about sqrt(k), so the margin is two such deviations.
    n_listed = int((k + 2 * k**0.5 + 2) / share_present)
    n_listed = min(len(present), max(k, min(n_listed, _MOST_LISTED)))
    remaining = wanted.copy()
    for span, found in replace(lookup, k=n_listed).rows():
        distances, rows = found.as_matrices()
        for column in np.flatnonzero(wanted[span].any(axis=0)):
            queries = np.flatnonzero(wanted[span, column])
            needed = min(k, counts[column])
            is_donor = present[:, column][rows[queries]]
            has_enough = is_donor.sum(axis=1) >= needed
            if has_enough.any():
                queries, is_donor = queries[has_enough], is_donor[has_enough]
                is_taken = is_donor & (is_donor.cumsum(axis=1) <= needed)
                remaining[span.start + queries, column] = False
                donor_distances = distances[queries][is_taken].reshape(-1, needed)
                donor_rows = rows[queries][is_taken].reshape(-1, needed)
                yield int(column), span.start + queries, donor_distances, donor_rows

    # The cells that remain get a search of their own, among the rows that have their column.
    for column in np.flatnonzero(remaining.any(axis=0)):
        queries, donors = np.flatnonzero(remaining[:, column]), np.flatnonzero(present[:, column])
        for span, found in replace(lookup.part(queries).among(donors), k=min(k, len(donors))).rows():
            distances, rows = found.as_matrices()
            yield int(column), queries[span], distances, donors[rows]


class KNNImputer(HasState, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """scikit-learn's ``KNNImputer``: fill each missing number with the mean of the nearest rows that have one.

    The columns must be numbers on a common scale. For a raw table, use ``TableImputer``.

    Parameters
    ----------
    missing_values : float, default=numpy.nan
        What marks a missing cell.
    n_neighbors : int, default=5
        How many donors fill each cell.
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable turns a matrix of distances into one of weights.
    metric : "nan_euclidean" or callable, default="nan_euclidean"
        A callable takes two rows and the keyword ``missing_values``.
    copy : bool, default=True
        If false, an array of floats is filled in place.
    add_indicator : bool, default=False
        Append a column of zeros and ones for each column that had missing cells in ``fit``.
    keep_empty_features : bool, default=False
        Fill a column that had no value in ``fit`` with zeros, rather than drop it.

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator or None

    Examples
    --------
    >>> from nearkin import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 10], [2, 20], [9, 90], [1.5, float("nan")]])[-1]
    array([ 1.5, 15. ])
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        n_neighbors: int = 5,
        weights: str | Callable[[FloatArray], FloatArray] | None = "uniform",
        metric: MetricArgument = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
    ) -> None:
        self.missing_values, self.n_neighbors, self.weights, self.metric = missing_values, n_neighbors, weights, metric
        self.copy, self.add_indicator, self.keep_empty_features = copy, add_indicator, keep_empty_features

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._is_marked_by_nan
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_store" in vars(self)

    def fit(self, X: Data, y: Data = None) -> Self:
        """Store a copy of the rows, as donors.

        Parameters
        ----------
        X : array-like or table of shape (rows, columns)
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        """
        check_count("n_neighbors", self.n_neighbors)
        for name in ("copy", "add_indicator", "keep_empty_features"):
            check_flag(name, getattr(self, name))
        if not (callable(self.weights) or self.weights is None):
            check_choice("weights", self.weights, ("uniform", "distance"))
        with all_or_nothing(self):
            self._store_rows(self._checked(X, reset=True, copy=True))
        return self

    def transform(self, X: Data) -> AnyArray:
        """Fill the missing cells. A row that shares no column with any donor gets the column's mean.

        Parameters
        ----------
        X : array-like or table of shape (queries, columns)
            The queries.
        """
        check_is_fitted(self)
        table, store = self._checked(X, reset=False, copy=self.copy), self._store
        present, missing = store.column("present"), self._missing(table)
        has_values = present.any(axis=0)
        if len(lacking := np.flatnonzero((missing & has_values).any(axis=1))):
            lookup = Lookup(store, self._as_searched(table[lacking], missing[lacking]))
            cells = nearest_donors(lookup, missing[lacking] & has_values, present, self.n_neighbors)
            for column, queries, distances, rows in cells:
                values, weights = store.points[:, column], self._weights_at(distances)
                totals = weights.sum(axis=1, keepdims=True)
                np.divide(weights, totals, out=weights, where=totals != 0)
                fills = (values[rows] * weights).sum(axis=1)
                if (has_no_donor := np.isinf(distances[:, 0])).any():
                    fills[has_no_donor] = values[present[:, column]].mean(dtype=np.float64)
                table[lacking[queries], column] = fills
        if self.keep_empty_features:
            table[:, ~has_values] = 0
        elif not has_values.all():
            table = table[:, has_values]
        return table if self.indicator_ is None else np.hstack([table, missing[:, self.indicator_.features_]])

    def get_feature_names_out(self, input_features: Data = None) -> AnyArray:
        """The names of the columns that ``transform`` returns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input's columns, if ``fit`` saw none.
        """
        names = super().get_feature_names_out(input_features)
        kept = names[self._store.column("present").any(axis=0) | self.keep_empty_features]
        return kept if self.indicator_ is None else np.append(kept, self.indicator_.get_feature_names_out(names))

    @property
    def _is_marked_by_nan(self) -> bool:
        """``None`` and pandas' NA become NaN among floats."""
        marker = self.missing_values
        return bool(np.isnan(float(marker))) if isinstance(marker, numbers.Real) else not isinstance(marker, str)

    def _checked(self, X: Data, *, reset: bool, copy: bool) -> AnyArray:
        floats = [np.float64, np.float32, np.float16]
        table = validate_data(
            self, unmasked(X), reset=reset, dtype=floats, ensure_all_finite=False, force_writeable=True, copy=copy
        )
        check_finite(table, "X", allow_nan=self._is_marked_by_nan, columns=getattr(self, "feature_names_in_", None))
        return table

    def _missing(self, table: AnyArray) -> BoolArray:
        return np.isnan(table) if self._is_marked_by_nan else table == self.missing_values

    def _as_searched(self, table: AnyArray, missing: BoolArray) -> FloatArray:
        """The rows with NaN in each missing cell. A user's own metric gets them with their marks as they were."""
        return np.ascontiguousarray(table if callable(self.metric) else np.where(missing, np.nan, table), np.float64)

    def _store_rows(self, table: AnyArray) -> None:
        if callable(self.metric):
            metric = Metric("callable", function=self.metric, options={"missing_values": self.missing_values})
        else:
            metric = Metric(check_choice("metric", self.metric, ["nan_euclidean"]))
        missing = self._missing(table)
        self._store: Store = Store(Batch(self._as_searched(table, missing), {"present": ~missing}), metric)
        self.indicator_ = None
        if self.add_indicator:
            marker = np.nan if self._is_marked_by_nan else self.missing_values
            self.indicator_ = MissingIndicator(missing_values=marker, error_on_new=False).fit(table)

    def _weights_at(self, distances: FloatArray) -> FloatArray:
        """A row with no column in common is infinitely far, and has no weight."""
        is_known = distances < np.inf
        if callable(self.weights) and (given := self.weights(np.where(is_known, distances, np.nan))) is not None:
            return np.where(np.isnan(given), 0.0, given)
        if self.weights != "distance":
            return is_known.astype(np.float64)
        with np.errstate(invalid="ignore"):
            # Weights relative to the nearest donor's stay finite, and an exact match then takes all the weight.
            return np.where(distances == distances[:, :1], is_known, distances[:, :1] / distances)

    def _export(self) -> dict[str, Any]:
        marker = np.nan if self._is_marked_by_nan else self.missing_values
        return {"points": np.where(self._store.column("present"), self._store.points, marker)}

    def _restore(self, state: State) -> None:
        table = saved_array(state, "points", None, self.n_features_in_, finite=False)
        check_finite(table, "X", allow_nan=self._is_marked_by_nan)
        self._store_rows(table)
