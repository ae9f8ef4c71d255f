"""An estimator whose stored rows stay on the workers of a Dask cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from dask import is_dask_collection
from dask.distributed import Future
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, Points
from nearkin._errors import RowError
from nearkin.base.contract import Responses
from nearkin.base.explanation import Explanation
from nearkin.distributed.chunks import blocks_in_turn, computed_together, stacked
from nearkin.distributed.cluster import Connection, connect
from nearkin.distributed.faults import explaining_losses
from nearkin.distributed.models import fit_over_shards, local_fits, shardable_clone

_LEARNED = ("classes_", "effective_metric_", "feature_names_in_", "n_features_in_", "power_", "recall_", "scale_")


def _if_estimator_has(method: str) -> Callable[..., Any]:
    return available_if(lambda self: hasattr(self.estimator, method))


class Sharded(BaseEstimator):
    """Keep an estimator's rows and their indexes on the workers of a Dask cluster, and answer as one machine would.

    Each chunk becomes a shard. A query goes to every shard, and their neighbour lists or sums are merged. If a worker
    dies, Dask makes its shards again from their source, and an error says so if they have changed. Answers
    come back in memory, as from the estimator itself.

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
        The number of rows.
    ids_ : ndarray
        Described below.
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

    def __init__(self, estimator: BaseEstimator, client: Connection = None) -> None:
        self.estimator, self.client = estimator, client

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)

    def __sklearn_clone__(self) -> "Sharded":
        """A clone shares the connection, which cannot be copied."""
        return type(self)(clone(self.estimator), self.client)

    def __getstate__(self) -> dict[str, object]:
        if hasattr(self, "client_"):
            raise TypeError("A fitted Sharded cannot be pickled or copied: its rows are on the workers. Fit it again.")
        return super().__getstate__()

    @property
    def ids_(self) -> AnyArray:
        """The id of each row, in the order of ``X``."""
        check_is_fitted(self)
        return self._shards.take("ids", np.arange(len(self._shards)))

    @explaining_losses()
    def fit(
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        ids: Data = None,
        groups: Data = None,
        tuning_queries: Data = None,
    ) -> Self:
        """Check and index the rows on the workers.

        Parameters
        ----------
        X : Dask array or data frame of shape (rows, columns)
            Chunks may be uneven, empty or of unknown length. Data in memory is sent to the workers.
        y : Dask array, series or data frame of shape (rows,) or (rows, outputs), optional
            Matched with ``X`` by position. It need not be chunked alike.
        sample_weight : Dask array or series of shape (rows,), optional
            Scales each row's weight.
        ids : Dask array, series or array-like of int or str, optional
            A unique id for each row, for ``explain``, ``among`` and ``return_ids``. By default, its position. Given
            ids are held on the client.
        groups : None
            Refused, since shards leave out single rows only.
        tuning_queries : array-like of shape (queries, columns), optional
            As for the estimator.
        """
        if groups is not None:
            raise ValueError("Sharded takes no groups: it leaves out single rows only. Fit on one machine for that.")
        model, client = shardable_clone(self.estimator), connect(self.client)
        queries = client.compute(tuning_queries).result() if is_dask_collection(tuning_queries) else tuning_queries
        shards = fit_over_shards(client, model, queries, X=X, y=y, sample_weight=sample_weight, ids=ids)
        for name in _LEARNED:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))
            elif hasattr(self, name):
                delattr(self, name)
        self._model, self._shards, self.client_, self.n_samples_fit_ = model, shards, client, len(shards)
        return self

    @_if_estimator_has("predict")
    def predict(self, X: Data, among: Data = None, **options: bool) -> AnyArray:
        """The estimator's predictions. A Dask collection of queries is fetched one chunk at a time.

        Parameters
        ----------
        X, among, **options
            As for the estimator.
        """
        return self._ask("predict", X, among=among, **options)

    @_if_estimator_has("predict_proba")
    def predict_proba(self, X: Data, among: Data = None) -> Responses:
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
        self,
        X: Data = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        among: Data = None,
        return_ids: bool = False,
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """Distances and rows, each of shape (queries, n_neighbors), ordered by (distance, row).

        Parameters
        ----------
        X, n_neighbors, return_distance, among, return_ids
            As for the estimator.
        """
        return self._ask("kneighbors", X, n_neighbors, return_distance, among=among, return_ids=return_ids)

    @_if_estimator_has("kneighbors_graph")
    def kneighbors_graph(self, X: Data = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Points:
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
        *,
        among: Data = None,
        return_ids: bool = False,
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """For each query, the distances and the rows within the radius.

        Parameters
        ----------
        X, radius, return_distance, sort_results, among, return_ids
            As for the estimator.
        """
        queries = self._fetched(X) if np.ndim(radius) else X
        return self._ask(
            "radius_neighbors", queries, radius, return_distance, sort_results, among=among, return_ids=return_ids
        )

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
        with computed_together(self.client_, given) as computed:
            for name, futures in computed.items():
                blocks = map(Future.result, futures)
                given[name] = stacked([self.predict(each) if name == "X" else each for each in blocks if each.shape[0]])
        predictions = given["X"] if is_dask_collection(X) else self.predict(X)
        return float(measure(given["y"], predictions, sample_weight=given["sample_weight"]))

    def _fetched(self, data: Data) -> Data:
        check_is_fitted(self)
        return self.client_.compute(data).result() if is_dask_collection(data) else data

    @explaining_losses()
    def _ask(self, method: str, X: Data, *arguments: Data, **options: Data) -> Any:
        check_is_fitted(self)
        model, options = self._model, {name: self._fetched(each) for name, each in options.items()}
        answer = partial(local_fits, model, method) if model._sharding().local_rows else getattr(model, method)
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
