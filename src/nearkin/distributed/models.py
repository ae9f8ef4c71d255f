"""Each estimator as it runs on the client: its own code throughout, but for how it reaches the rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.distributed import Client
from sklearn.base import clone

from nearkin._arrays import Data, FloatArray
from nearkin.distributed.chunks import load_chunks
from nearkin.distributed.cluster import submit, threads_here
from nearkin.distributed.estimates import estimated_metric, estimated_scales, given_metric
from nearkin.distributed.shards import Shards
from nearkin.estimators.base.validation import check_points
from nearkin.estimators.loess.base import LocalEstimator
from nearkin.estimators.loess.classifier import LoessClassifier
from nearkin.estimators.neighbors.base import NeighborsBase
from nearkin.estimators.neighbors.nearest import KNeighborsMixin
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Store

_MOST_EXPLAINED = 5_000_000


def fit_over_shards(
    client: Client, estimator: NeighborsBase | LocalEstimator, tuning_queries: Data = None, **data: Data
) -> Any:
    """The steps of ``Shardable``, for a clone whose store is the shards."""
    model = clone(estimator)
    model._check_settings()
    is_local = isinstance(model, LocalEstimator)
    metric = resolve_metric() if is_local else given_metric(model)
    wanted = data if model.__sklearn_tags__().target_tags.required else {"X": data["X"]}
    chunks = load_chunks(client, clone(model).set_params(**{} if is_local else {"algorithm": "auto"}), metric, **wanted)
    model.n_features_in_ = chunks.outlines[0].batch.points.shape[1]
    vars(model).update(chunks.outlines[0].seen)
    scales = estimated_scales(client, chunks, model.normalize) if is_local else None
    choice = IndexChoice() if is_local else model._index_choice
    metric = metric or estimated_metric(client, chunks, model)
    if tuning_queries is not None:
        if not isinstance(model, KNeighborsMixin):
            raise ValueError(f"tuning_queries needs an estimator with a recall, which {type(model).__name__} lacks.")
        choice = model._choice_for(tuning_queries, Store(chunks.outlines[0].batch, metric, choice))
    model._adopt(shards := Shards(client, chunks, metric, choice, scales))
    if is_local:
        shards.build_index(model.n_jobs)
    return model


def local_fits(model: LocalEstimator, method: str, X: Data, return_std: bool = False, among: Data = None) -> Any:
    """LOESS. For each wave of queries, a worker is brought their neighbours, and fits on those as on all the rows."""
    if return_std:
        raise ValueError("Standard errors need a fit at every stored row, which Sharded does not make.")
    queries, asked = check_points(model, X, reset=False), model._lookup(X, among)
    shards = asked.store
    assert isinstance(shards, Shards)
    k = min(model.n_neighbors or 0, len(shards))
    if method == "explain" and len(queries) * k > _MOST_EXPLAINED:
        raise ValueError(f"Sharded explains at most {_MOST_EXPLAINED // k:,} queries at once with {k} neighbours.")
    lookup, answers = replace(asked, k=k, ties=True), []
    for span, found in [(slice(None), lookup.all())] if method == "explain" else lookup.rows():
        rows = found.rows
        if shards.has_weightless_rows:  # A neighbourhood without weight is taken again from the rows that have it.
            weighted = np.flatnonzero(shards.column("weights"))
            rows = np.concatenate([rows, weighted[lookup.part(span).among(weighted).all().rows]])
        fit = partial(_fit_among, clone(model).set_params(n_neighbors=k), method, queries[span])
        answers.append(submit(shards.client, fit, shards.gathered(np.unique(rows))))
    results = shards.client.gather(answers)
    return results[0] if len(results) == 1 else np.concatenate(results)


def check_shardable(estimator: Any) -> None:
    """Refuse, before any work, what shards cannot answer as one machine does."""
    if not isinstance(estimator, NeighborsBase | LocalEstimator) or hasattr(estimator, "transform"):
        raise ValueError(
            "Sharded serves nearkin's NearestNeighbors and its k-NN, radius, Shepard and LOESS estimators; got "
            f"{type(estimator).__module__}.{type(estimator).__name__}. For many queries, use predict_partitions."
        )
    settings = estimator.get_params(deep=False)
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


def _fit_among(model: LocalEstimator, method: str, queries: FloatArray, store: Store) -> Any:
    local = clone(model).set_params(n_jobs=threads_here(model.n_jobs))
    local._adopt(store)
    return getattr(local, method)(queries)
