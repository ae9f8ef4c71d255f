"""Each estimator as it runs on the client: its own code throughout, but for how it reaches the rows."""

import copy
from functools import partial
from typing import Any

import numpy as np
from dask.distributed import Client

from nearkin._arrays import Data, FloatArray
from nearkin.distributed.chunks import Chunks, load_chunks
from nearkin.distributed.cluster import submit, threads_here
from nearkin.distributed.estimates import estimated_metric, estimated_scales, given_metric
from nearkin.distributed.questions import ShardedLookup, sums_over
from nearkin.distributed.shards import Layout, Shards
from nearkin.estimators.base.validation import check_jobs, check_points
from nearkin.estimators.loess.base import LocalEstimator
from nearkin.estimators.loess.classifier import LoessClassifier
from nearkin.estimators.neighbors.knn import KNeighborsClassifier, KNeighborsRegressor
from nearkin.estimators.neighbors.nearest import NearestNeighbors
from nearkin.estimators.neighbors.radius import RadiusNeighborsClassifier, RadiusNeighborsRegressor
from nearkin.estimators.neighbors.shepard_base import ShepardBase
from nearkin.estimators.neighbors.voting import Voting, VotingClassifier
from nearkin.learn.neighbors.shepard import Sums, Sweep
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Store

_SEARCHERS = (
    NearestNeighbors,
    KNeighborsClassifier,
    KNeighborsRegressor,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    ShepardBase,
)
_MOST_EXPLAINED = 5_000_000


class _OverShards:
    _lookup_type = ShardedLookup
    n_jobs: int | None

    def _sums(self, store: Shards, sweep: Sweep) -> Sums:
        return sums_over(store, sweep, self.n_jobs)


class _LocalFits:
    """LOESS. For each wave of queries, a worker is brought their neighbours, and fits on those as on all the rows."""

    def __init__(self, model: Any, shards: Shards) -> None:
        self._model, self._store = model, shards

    def __getattr__(self, name: str) -> Any:
        if name in ("predict", "predict_proba", "gradient", "explain"):
            return partial(self._answer, name)
        if name == "classes_" and self._store.facts:
            return self._store.facts[0].classes
        if name == "scale_":
            return self._model._scales.divisor / self._model._scales.unit
        return getattr(self._model, name)

    def _answer(self, method: str, X: Data, return_std: bool = False) -> Any:
        if return_std:
            raise ValueError("Standard errors need a fit at every stored row, which Sharded does not make.")
        model, shards = self._model, self._store
        queries = check_points(model, X, reset=False)
        scaled, k = model._scales.apply(queries), model._settings.n_neighbors
        if method == "explain" and len(queries) * k > _MOST_EXPLAINED:
            raise ValueError(f"Sharded explains at most {_MOST_EXPLAINED // k:,} queries at once with {k} neighbours.")
        lookup = partial(ShardedLookup, shards, k=k, ties=True, n_jobs=model.n_jobs)
        waves = [(slice(None), lookup(scaled).all())] if method == "explain" else lookup(scaled).rows()
        answers = []
        for span, found in waves:
            rows = found.rows
            if shards.has_weightless_rows:  # A neighbourhood without weight is taken again from the rows that have it.
                rows = np.concatenate([rows, lookup(scaled[span], weighted=True).all().rows])
            fit = partial(_fit_among, model, method, queries[span])
            answers.append(submit(shards.client, fit, shards.gathered(np.unique(rows))))
        results = shards.client.gather(answers)
        return results[0] if len(results) == 1 else np.concatenate(results)


def fit_over_shards(client: Client, estimator: Any, **data: Data) -> Any:
    """A model with the estimator's answers, whose ``_store`` is the shards."""
    if isinstance(estimator, LocalEstimator):
        return _fit_local(client, estimator, data)
    kind = type(estimator)
    model = type(kind.__name__, (_OverShards, kind), {})(**estimator.get_params(deep=False))
    model._check_settings()
    metric = given_metric(model)
    chunks = _load(client, estimator, model, metric, data)
    is_shepard = isinstance(model, ShepardBase)
    needs_index = not is_shepard or model.n_neighbors is not None or model.radius is not None
    metric = metric or estimated_metric(client, chunks, model)
    shards = model._store = Shards(client, chunks, Layout(metric, model.algorithm, None, needs_index, model.n_jobs))
    if isinstance(model, VotingClassifier):
        model._class_weights(shards, strict=True)
    if is_shepard:
        model._settle_power(shards)
    elif isinstance(model, Voting):
        model._weighting(shards, np.empty((0, 0)), {"n_neighbors": 1})  # Checks the weights and the rule for ties.
    return model


def check_shardable(estimator: Any) -> None:
    """Refuse, before any work, what shards cannot answer as one machine does."""
    if not isinstance(estimator, (*_SEARCHERS, LocalEstimator)):
        raise ValueError(
            "Sharded serves nearkin's NearestNeighbors and its k-NN, radius, Shepard and LOESS estimators; got "
            f"{type(estimator).__module__}.{type(estimator).__name__}. For many queries, use predict_partitions."
        )
    settings = estimator.get_params(deep=False)
    check_jobs(settings["n_jobs"])
    needed: dict[str, Any] = {"max_instances": None}
    if isinstance(estimator, LocalEstimator):
        if settings["n_neighbors"] is None:
            raise ValueError("Sharded LOESS needs n_neighbors: a span or a bandwidth reaches a share of all the rows.")
        needed |= {"bandwidth": None} if isinstance(estimator, LoessClassifier) else {}
        needed |= {"robust_iterations": 0, "surface": "direct"}
    elif settings["metric"] == "precomputed":
        raise ValueError("Sharded cannot use metric='precomputed'.")
    for name, value in needed.items():
        if settings.get(name, value) != value:
            raise ValueError(f"Sharded needs {name}={value!r}; got {settings[name]!r}.")


def _load(client: Client, estimator: Any, model: Any, metric: Any, data: dict[str, Data]) -> Chunks:
    """Load the rows, and note their width and names on the model."""
    if not model.__sklearn_tags__().target_tags.required:
        data = {"X": data["X"]}
    chunks = load_chunks(client, estimator, metric, **data)
    model.n_features_in_ = chunks.outlines[0].points.shape[1]
    if chunks.outlines[0].names is not None:
        model.feature_names_in_ = chunks.outlines[0].names
    return chunks


def _fit_local(client: Client, estimator: Any, data: dict[str, Data]) -> _LocalFits:
    model = type(estimator)(**estimator.get_params(deep=False))
    chunks = _load(client, estimator, model, None, data)
    model._settings = model._checked_settings(model.get_params(), model.n_features_in_)
    model._scales = estimated_scales(client, chunks, model.normalize)
    model._settings.window(int(chunks.starts[-1]), model._scales.unit)
    return _LocalFits(
        model, Shards(client, chunks, Layout(resolve_metric(), "auto", model._scales, True, model.n_jobs))
    )


def _fit_among(model: Any, method: str, queries: FloatArray, store: Store) -> Any:
    local = copy.copy(model)
    vars(local).pop("feature_names_in_", None)  # The client has checked the names.
    local._store, local.n_jobs = store, threads_here(model.n_jobs)
    return getattr(local, method)(queries)
