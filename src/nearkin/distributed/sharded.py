"""An estimator whose stored rows stay on the workers of a Dask cluster.

The wrapped estimator runs its own code on the client. Only its store differs: it is a ``Shards``.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from dask import is_dask_collection
from dask.distributed import Client, Future
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, FloatArray, Points
from nearkin._errors import RowError
from nearkin.base.contract import Responses, Shardable, TunesRecall
from nearkin.base.explanation import Explanation
from nearkin.distributed.chunks import (
    computed_together,
    concatenated,
    estimated_metric,
    estimated_scales,
    given_metric,
    load_chunks,
    row_blocks,
)
from nearkin.distributed.cluster import Connection, connect, reporting_lost_rows, submit, worker_threads
from nearkin.distributed.shards import Shards
from nearkin.store.snapshot import Store

# The fitted attributes of the estimator that Sharded shows as its own.
_FORWARDED = ("classes_", "effective_metric_", "feature_names_in_", "n_features_in_", "power_", "recall_", "scale_")
_MAX_EXPLAINED_NEIGHBORS = 5_000_000


def _if_estimator_has(method: str) -> Callable[..., Any]:
    return available_if(lambda self: hasattr(self.estimator, method))


class Sharded(BaseEstimator):
    """Keep an estimator's rows and their indexes on the workers of a Dask cluster, and answer as one machine would.

    Each chunk becomes a shard. A query goes to every shard, and their neighbour lists or sums are merged. If a worker
    dies, Dask makes its shards again from their source, and raises an error if the rows differ. Answers
    come back in memory, as from the estimator itself.

    Parameters
    ----------
    estimator : estimator
        `NearestNeighbors`, a k-NN, radius or Shepard estimator, or a LOESS estimator with ``n_neighbors``.
        It is left unfitted.
    client : Client, cluster or str, optional
        A Dask client, a cluster, or a scheduler's address. By default the current client or, if there is none,
        a private ``LocalCluster`` on this machine.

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
        self.estimator = estimator
        self.client = client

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

    @reporting_lost_rows()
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
            Refused. Leave-one-out on shards can drop a row, but not a whole group.
        tuning_queries : array-like of shape (queries, columns), optional
            As for the estimator.
        """
        if groups is not None:
            raise ValueError("Sharded takes no groups: it leaves out single rows only. Fit on one machine for that.")
        model = _shardable_clone(self.estimator)
        client = connect(self.client)
        if is_dask_collection(tuning_queries):
            tuning_queries = client.compute(tuning_queries).result()
        self._shards = _fit_on_shards(client, model, tuning_queries, X=X, y=y, sample_weight=sample_weight, ids=ids)
        for name in _FORWARDED:
            if hasattr(model, name):
                self.__dict__[name] = getattr(model, name)
            else:
                self.__dict__.pop(name, None)
        self._model = model
        self.client_ = client
        self.n_samples_fit_ = len(self._shards)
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
        # A radius for each query cannot be cut to match the chunks, so the queries are then fetched at once.
        queries = self._fetched(X) if np.asarray(radius).ndim else X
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
        inputs: dict[str, Any] = {"X": X, "y": y, "sample_weight": sample_weight}
        predictions = None if is_dask_collection(X) else self.predict(X)
        with computed_together(self.client_, inputs) as computed:
            for name, futures in computed.items():
                blocks = map(Future.result, futures)
                if name == "X":
                    predictions = _answers_by_block(self.predict, blocks)
                else:
                    inputs[name] = concatenated([block for block in blocks if block.shape[0]])
        return float(measure(inputs["y"], predictions, sample_weight=inputs["sample_weight"]))

    def _fetched(self, data: Any) -> Any:
        check_is_fitted(self)
        return self.client_.compute(data).result() if is_dask_collection(data) else data

    @reporting_lost_rows()
    def _ask(self, method: str, X: Data, *arguments: Any, **options: Any) -> Any:
        """Call a method of the estimator, on one block of the queries at a time."""
        check_is_fitted(self)
        options = {name: self._fetched(value) for name, value in options.items()}
        if self._model._sharding().loess_neighbors:
            answer = partial(_loess_on_shards, self._model, method)
        else:
            answer = getattr(self._model, method)
        if not is_dask_collection(X):
            return answer(X, *arguments, **options)
        blocks = (self.client_.compute(delayed).result() for delayed in row_blocks(X))
        return _answers_by_block(lambda block: answer(block, *arguments, **options), blocks)


def _answers_by_block(answer: Callable[[Any], Any], blocks: Iterable[Any]) -> Any:
    """The joined answers for consecutive blocks of queries. An error counts rows from the start of the first block."""
    answers = []
    first = 0
    for block in blocks:
        if not block.shape[0]:
            continue
        try:
            answers.append(answer(block))
        except RowError as error:
            raise error.renumbered(first + error.row) from None
        first += block.shape[0]
    if not answers:
        raise ValueError("X has no rows; at least one is needed.")
    return concatenated(answers)


def _shardable_clone(estimator: BaseEstimator) -> Shardable:
    """An unfitted copy. Whatever shards cannot answer as one machine does is refused here, before any work."""
    answers_queries = is_classifier(estimator) or is_regressor(estimator) or hasattr(estimator, "radius_neighbors")
    is_shardable = isinstance(estimator, Shardable)
    if not is_shardable or hasattr(estimator, "transform") or not answers_queries:
        raise ValueError(
            "Sharded serves nearkin's NearestNeighbors and its k-NN, radius, Shepard and LOESS estimators; got "
            f"{type(estimator).__module__}.{type(estimator).__name__}. For many queries, use predict_partitions."
        )
    settings = estimator.get_params(deep=False)
    for name, value in {"max_instances": None, **estimator._sharding().required}.items():
        if settings.get(name, value) != value:
            raise ValueError(f"Sharded needs {name}={value!r}; got {settings[name]!r}.")
    model: Shardable = clone(estimator)
    model._check_settings()
    return model


def _fit_on_shards(client: Client, model: Shardable, tuning_queries: Data, **inputs: Data) -> Shards:
    """Make the shards, and give them to the model as its store."""
    if tuning_queries is not None and not isinstance(model, TunesRecall):
        raise ValueError(f"tuning_queries needs an estimator with a recall, which {type(model).__name__} lacks.")
    plan = model._sharding()
    choice = plan.choice
    metric = given_metric(plan)
    validator = clone(model)
    if choice.is_in_place:  # The workers must convert and check their rows, which algorithm="in_place" skips.
        validator.set_params(algorithm="auto")
    if not get_tags(model).target_tags.required:
        inputs = {"X": inputs["X"], "ids": inputs["ids"]}
    chunks = load_chunks(client, validator, metric, **inputs)
    vars(model).update(chunks.summaries[0].input_attributes)

    is_loess = plan.loess_neighbors is not None
    scales = estimated_scales(client, chunks, plan.normalize) if is_loess else None
    if metric is None:
        metric = estimated_metric(client, chunks, plan)
    if tuning_queries is not None and isinstance(model, TunesRecall):
        choice = model._choice_for(tuning_queries, Store(chunks.summaries[0].batch, metric, choice))
    shards = Shards(client, chunks, metric, choice, scales)
    model._adopt(shards)
    if is_loess:
        shards.build_index(validator.n_jobs)
    return shards


def _loess_on_shards(
    model: Shardable, method: str, X: Data, return_std: bool = False, among: Data = None
) -> AnyArray | Explanation:
    """Answer with LOESS, whose local fits need the neighbours' coordinates.

    The neighbours of a batch of queries are collected on one worker, which fits to them as it would to all the rows.
    """
    if return_std:
        raise ValueError("Standard errors need a fit at every stored row, which Sharded does not make.")
    queries = model._check_points(X, reset=False)
    lookup = model._lookup(X, among)
    shards = lookup.store
    assert isinstance(shards, Shards)
    k = min(model._sharding().loess_neighbors or 0, len(shards))
    if method == "explain" and len(queries) * k > _MAX_EXPLAINED_NEIGHBORS:
        raise ValueError(
            f"Sharded explains at most {_MAX_EXPLAINED_NEIGHBORS // k:,} queries at once with {k} neighbours."
        )
    lookup = replace(lookup, k=k, ties=True)
    # Explanations cannot be joined afterwards, so their queries form one batch.
    batches = [(slice(0, None), lookup.all())] if method == "explain" else lookup.rows()
    local_model = clone(model).set_params(n_neighbors=k)
    answers = []
    for span, neighbors in batches:
        rows = neighbors.rows
        if shards.has_zero_weights:
            # Where all the neighbours weigh nothing, LOESS falls back on the nearest rows that have some weight.
            weighted = np.flatnonzero(shards.column("weights"))
            fallback = lookup.part(span).among(weighted).all()
            rows = np.concatenate([rows, weighted[fallback.rows]])
        task = partial(_answer_from_store, local_model, method, queries[span], span.start)
        answers.append(submit(shards.client, task, shards.collected(np.unique(rows))))
    results = shards.client.gather(answers)
    return results[0] if len(results) == 1 else np.concatenate(results)


def _answer_from_store(
    model: BaseEstimator, method: str, queries: FloatArray, first: int, store: Store
) -> AnyArray | Explanation:
    """This runs on a worker. ``first`` is the number of the first query, for error messages."""
    local = clone(model).set_params(n_jobs=worker_threads(model.n_jobs))
    local._adopt(store)
    try:
        return getattr(local, method)(queries)
    except RowError as error:
        raise error.renumbered(first + error.row) from None
