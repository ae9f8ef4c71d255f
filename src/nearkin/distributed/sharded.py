"""An estimator whose stored rows stay on the workers of a Dask cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from dask import is_dask_collection
from dask.distributed import Future
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data
from nearkin._errors import RowError
from nearkin.distributed.chunks import blocks_in_turn, computed_together, stacked
from nearkin.distributed.cluster import connect
from nearkin.distributed.models import check_shardable, fit_over_shards, local_fits
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.loess.base import LocalEstimator

_LEARNED = ("classes_", "effective_metric_", "feature_names_in_", "n_features_in_", "power_", "recall_", "scale_")


def _if_estimator_has(method: str) -> Callable[..., Any]:
    return available_if(lambda self: hasattr(self.estimator, method))


class Sharded(BaseEstimator):
    """Keep an estimator's rows and their indexes on the workers of a Dask cluster, and answer as one machine would.

    Each chunk becomes a shard. A query goes to every shard, and their neighbour lists or sums are merged. If a worker
    dies, Dask makes its shards again from their source. Answers come back in memory, as from the estimator itself.

    Parameters
    ----------
    estimator : estimator
        `NearestNeighbors`, a k-NN, radius or Shepard estimator, or a LOESS estimator with ``n_neighbors``.
        It is left unfitted.
    client : Client, cluster or str, optional
        A Dask client, a cluster, or a scheduler's address. By default the current client or, if there is none,
        a ``LocalCluster`` on 127.0.0.1.

    Attributes
    ----------
    client_ : Client
        The client in use.
    n_samples_fit_ : int
        The number of rows. A row's id is its position in ``X``.
    classes_, effective_metric_, feature_names_in_, n_features_in_, power_, recall_, scale_
        As on the estimator, where it has them. Each shard is tuned to ``recall``; ``recall_`` is their mean by rows.

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin import KNeighborsRegressor
    >>> x = da.arange(100, chunks=30)
    >>> model = Sharded(KNeighborsRegressor(2)).fit(x[:, None], 10 * x)
    >>> model.predict([[29.4]])
    array([295.])
    >>> model.client_.close()
    """

    def __init__(self, estimator: Any, client: Any = None) -> None:
        self.estimator, self.client = estimator, client

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    def __sklearn_clone__(self) -> "Sharded":
        """A clone shares the connection, which cannot be copied."""
        return type(self)(clone(self.estimator), self.client)

    def __getstate__(self) -> Any:
        if hasattr(self, "client_"):
            raise TypeError("A fitted Sharded cannot be pickled or copied: its rows are on the workers. Fit it again.")
        return super().__getstate__()

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None, tuning_queries: Data = None) -> Self:
        """Check and index the rows on the workers.

        Parameters
        ----------
        X : Dask array or data frame of shape (rows, columns)
            Chunks may be uneven, empty or of unknown length. Data in memory is sent to the workers.
        y : Dask array, series or data frame of shape (rows,) or (rows, outputs), optional
            Matched with ``X`` by position. It need not be chunked alike.
        sample_weight : Dask array or series of shape (rows,), optional
        tuning_queries : array-like of shape (queries, columns), optional
            As for the estimator.
        """
        check_shardable(self.estimator)
        client = connect(self.client)
        queries = client.compute(tuning_queries).result() if is_dask_collection(tuning_queries) else tuning_queries
        model = fit_over_shards(client, self.estimator, queries, X=X, y=y, sample_weight=sample_weight)
        for name in _LEARNED:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))
            elif hasattr(self, name):
                delattr(self, name)
        self._model, self.client_, self.n_samples_fit_ = model, client, model.n_samples_fit_
        return self

    @_if_estimator_has("predict")
    def predict(self, X: Data, **options: Any) -> AnyArray:
        """The estimator's predictions. A Dask collection of queries is fetched one chunk at a time.

        Parameters
        ----------
        X, **options
            As for the estimator.
        """
        return self._ask("predict", X, **options)

    @_if_estimator_has("predict_proba")
    def predict_proba(self, X: Data, among: Data = None) -> Any:
        """The estimator's probabilities, of shape (queries, classes).

        Parameters
        ----------
        X, among
            As for the estimator.
        """
        return self._ask("predict_proba", X, among=among)

    @_if_estimator_has("gradient")
    def gradient(self, X: Data) -> AnyArray:
        """The local polynomial's slopes, of shape (queries, features).

        Parameters
        ----------
        X
            As for the estimator.
        """
        return self._ask("gradient", X)

    @_if_estimator_has("kneighbors")
    def kneighbors(
        self, X: Data = None, n_neighbors: int | None = None, return_distance: bool = True, **options: Any
    ) -> Any:
        """Distances and rows, each of shape (queries, n_neighbors), ordered by (distance, row).

        Parameters
        ----------
        X, n_neighbors, return_distance, **options
            As for the estimator.
        """
        return self._ask("kneighbors", X, n_neighbors, return_distance, **options)

    @_if_estimator_has("kneighbors_graph")
    def kneighbors_graph(self, X: Data = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """The neighbours as a CSR matrix of shape (queries, stored rows).

        Parameters
        ----------
        X, n_neighbors, mode
            As for the estimator.
        """
        return self._ask("kneighbors_graph", X, n_neighbors, mode)

    @_if_estimator_has("radius_neighbors")
    def radius_neighbors(
        self,
        X: Data = None,
        radius: Data = None,
        return_distance: bool = True,
        sort_results: bool = False,
        **options: Any,
    ) -> Any:
        """For each query, the distances and the rows within the radius.

        Parameters
        ----------
        X, radius, return_distance, sort_results, **options
            As for the estimator.
        """
        queries = self._fetched(X) if np.ndim(radius) else X
        return self._ask("radius_neighbors", queries, radius, return_distance, sort_results, **options)

    @_if_estimator_has("explain")
    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction.

        Parameters
        ----------
        X, among
            As for the estimator.
        """
        return self._ask("explain", self._fetched(X), among=among)

    @_if_estimator_has("score")
    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Accuracy for a classifier, and R² for a regressor.

        Parameters
        ----------
        X, y, sample_weight
            As for the estimator.
        """
        measure = accuracy_score if is_classifier(self.estimator) else r2_score
        check_is_fitted(self)
        given = {"X": X, "y": y, "sample_weight": sample_weight}
        for name, futures in computed_together(self.client_, given).items():
            blocks = map(Future.result, futures)
            given[name] = stacked([self.predict(each) if name == "X" else each for each in blocks if each.shape[0]])
        predictions = given["X"] if is_dask_collection(X) else self.predict(X)
        return float(measure(given["y"], predictions, sample_weight=given["sample_weight"]))

    def _fetched(self, data: Data) -> Data:
        check_is_fitted(self)
        return self.client_.compute(data).result() if is_dask_collection(data) else data

    def _ask(self, method: str, X: Data, *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        model = self._model
        answer = partial(local_fits, model, method) if isinstance(model, LocalEstimator) else getattr(model, method)
        if not is_dask_collection(X):
            return answer(X, *arguments, **options)
        parts, first = [], 0
        for block in blocks_in_turn(self.client_, X):
            try:
                parts.append(answer(block, *arguments, **options))
            except RowError as error:
                raise error.renumbered(first + error.row) from None
            first += block.shape[0]
        if not parts:
            raise ValueError("X has no rows; at least one is needed.")
        return stacked(parts)
