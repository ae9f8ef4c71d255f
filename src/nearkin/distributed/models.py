"""Each estimator as it runs on the client: its own code throughout, but for how it reaches the rows."""

from dataclasses import replace
from functools import partial

import numpy as np
from dask.distributed import Client
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.utils import get_tags

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin._errors import RowError
from nearkin.base.contract import Shardable, TunesRecall
from nearkin.base.explanation import Explanation
from nearkin.distributed.chunks import load_chunks
from nearkin.distributed.cluster import submit, threads_here
from nearkin.distributed.estimates import estimated_metric, estimated_scales, given_metric
from nearkin.distributed.shards import Shards
from nearkin.store.snapshot import Store

_MOST_EXPLAINED = 5_000_000


def shardable_clone(estimator: BaseEstimator) -> Shardable:
    """Refuse, before any work, what shards cannot answer as one machine does."""
    is_served = isinstance(estimator, Shardable) and not hasattr(estimator, "transform")
    if not (
        is_served and (is_classifier(estimator) or is_regressor(estimator) or hasattr(estimator, "radius_neighbors"))
    ):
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


def fit_over_shards(client: Client, model: Shardable, tuning_queries: Data, **data: Data) -> Shards:
    """Make the shards, and give them to the model as its store."""
    if tuning_queries is not None and not isinstance(model, TunesRecall):
        raise ValueError(f"tuning_queries needs an estimator with a recall, which {type(model).__name__} lacks.")
    plan, checker = model._sharding(), clone(model)
    metric, choice = given_metric(plan), plan.choice
    wanted = data if get_tags(model).target_tags.required else {name: data[name] for name in ("X", "ids")}
    chunks = load_chunks(
        client, checker.set_params(algorithm="auto") if choice.is_in_place else checker, metric, **wanted
    )
    vars(model).update(chunks.outlines[0].seen)
    scales = None if plan.local_rows is None else estimated_scales(client, chunks, plan.normalize)
    metric = metric or estimated_metric(client, chunks, plan)
    if tuning_queries is not None and isinstance(model, TunesRecall):
        choice = model._choice_for(tuning_queries, Store(chunks.outlines[0].batch, metric, choice))
    model._adopt(shards := Shards(client, chunks, metric, choice, scales))
    if plan.local_rows is not None:
        shards.build_index(checker.n_jobs)
    return shards


def local_fits(
    model: Shardable, method: str, X: Data, return_std: bool = False, among: Data = None
) -> AnyArray | Explanation:
    """LOESS. For each wave of queries, a worker is brought their neighbours, and fits on those as on all the rows."""
    if return_std:
        raise ValueError("Standard errors need a fit at every stored row, which Sharded does not make.")
    queries, asked = model._check_points(X, reset=False), model._lookup(X, among)
    shards = asked.store
    assert isinstance(shards, Shards)
    k = min(model._sharding().local_rows or 0, len(shards))
    if method == "explain" and len(queries) * k > _MOST_EXPLAINED:
        raise ValueError(f"Sharded explains at most {_MOST_EXPLAINED // k:,} queries at once with {k} neighbours.")
    lookup, answers = replace(asked, k=k, ties=True), []
    for span, found in [(slice(0, None), lookup.all())] if method == "explain" else lookup.rows():
        rows = found.rows
        if shards.has_weightless_rows:  # A neighbourhood without weight is taken again from the rows that have it.
            weighted = np.flatnonzero(shards.column("weights"))
            rows = np.concatenate([rows, weighted[lookup.part(span).among(weighted).all().rows]])
        fit = partial(_fit_among, clone(model).set_params(n_neighbors=k), method, queries[span], span.start)
        answers.append(submit(shards.client, fit, shards.gathered(np.unique(rows))))
    results = shards.client.gather(answers)
    return results[0] if len(results) == 1 else np.concatenate(results)


def _fit_among(
    model: BaseEstimator, method: str, queries: FloatArray, first: int, store: Store
) -> AnyArray | Explanation:
    local = clone(model).set_params(n_jobs=threads_here(model.n_jobs))
    local._adopt(store)
    try:
        return getattr(local, method)(queries)
    except RowError as error:
        raise error.renumbered(first + error.row) from None
