"""What ``fit`` estimates from all the rows: classes, variances, covariances and scales.

The last digit of a scale can decide a tie. So a worker is brought whole columns, and runs one machine's code on them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from dask.distributed import Client

from nearkin._arrays import FloatArray, IntArray
from nearkin.base.contract import Sharding
from nearkin.distributed.chunks import Chunk, Chunks
from nearkin.distributed.cluster import fold, submit
from nearkin.loess.scales import Scales
from nearkin.search.metric import Metric, resolve_metric
from nearkin.search.threads import blocks
from nearkin.store.labels import Labels

Estimate = TypeVar("Estimate")
# A worker takes about this many cells at once, but never fewer than two columns.
_CELLS_AT_ONCE = 2**24


class _Moments(NamedTuple):
    rows: int
    mean: FloatArray
    scatter: FloatArray


def all_labels(chunks: Chunks) -> tuple[tuple[Labels, ...], list[list[IntArray]]]:
    """The labels of all the rows, and for each chunk and output the code that each of its own codes becomes."""
    recodings: list[list[IntArray]] = [[] for _ in chunks.outlines]
    outputs = []
    for parts in zip(*(outline.batch.labels for outline in chunks.outlines), strict=True):
        labels = Labels.none(parts[0].values)
        for recoding, part in zip(recodings, parts, strict=True):
            codes, labels = labels.with_rows(part.values)
            labels.counts[codes] += part.counts - 1
            recoding.append(codes)
        outputs.append(labels)
    return tuple(outputs), recodings


def given_metric(plan: Sharding) -> Metric | None:
    """The estimator's metric, or ``None`` if part of it must be estimated."""
    params = plan.metric_params or {}
    if plan.metric in ("seuclidean", "mahalanobis") and params.get("V") is None and params.get("VI") is None:
        return None
    return resolve_metric(plan.metric, plan.p, params)


def estimated_metric(client: Client, chunks: Chunks, plan: Sharding) -> Metric:
    resolve = partial(resolve_metric, plan.metric, plan.p, plan.metric_params)
    template = chunks.outlines[0].batch.points
    if not isinstance(template, np.ndarray) or chunks.starts[-1] < 2:
        return resolve(template)  # It refuses, and says what to give instead.
    if plan.metric == "seuclidean":
        parts = _by_columns(client, chunks, resolve)
        return replace(parts[0], weights=np.concatenate([part.weights for part in parts]))
    if len(_column_groups(chunks)) == 1:
        return _by_columns(client, chunks, resolve)[0]
    # Covariances cannot be had from a few columns at a time. Merged moments give them up to rounding.
    origin = submit(client, _cells, chunks.futures[0], slice(0, 1), slice(None))
    moments = fold(client, _merged, [submit(client, _moments, chunk, origin) for chunk in chunks.futures]).result()
    params = {**(plan.metric_params or {}), "V": moments.scatter / (moments.rows - 1)}
    return resolve_metric("mahalanobis", params=params)


def estimated_scales(client: Client, chunks: Chunks, normalize: bool) -> Scales:
    if normalize and chunks.outlines[0].batch.points.shape[1] > 1:
        parts = _by_columns(client, chunks, partial(Scales.of, normalize=True))
        centres, divisors = zip(*((part.centre, part.divisor) for part in parts), strict=True)
        return Scales(np.concatenate(centres), np.concatenate(divisors), 1.0)
    # This scale is a power of two and rounds nothing, so a sample will do.
    step = 1 + int(chunks.starts[-1]) // 1000
    spans = [slice(-int(first) % step, None, step) for first in chunks.starts[:-1]]
    cells = [submit(client, _cells, *each, slice(None)) for each in zip(chunks.futures, spans, strict=True)]
    return submit(client, partial(_of_stacked, partial(Scales.of, normalize=False)), cells).result()


def _column_groups(chunks: Chunks) -> list[slice]:
    """NumPy sums a lone column in another order than one among others, hence groups of at least two."""
    width = chunks.outlines[0].batch.points.shape[1]
    wanted = len(blocks(width, _CELLS_AT_ONCE // int(chunks.starts[-1])))
    groups = max(1, min(wanted, width // 2))
    return [slice(width * group // groups, width * (group + 1) // groups) for group in range(groups)]


def _by_columns(client: Client, chunks: Chunks, estimate: Callable[[FloatArray], Estimate]) -> list[Estimate]:
    results = []
    for columns in _column_groups(chunks):
        cells = [submit(client, _cells, chunk, slice(None), columns) for chunk in chunks.futures]
        results.append(submit(client, partial(_of_stacked, estimate), cells).result())
    return results


def _cells(chunk: Chunk, rows: slice, columns: slice) -> FloatArray:
    return np.ascontiguousarray(chunk.batch.points[rows, columns])


def _of_stacked(estimate: Callable[[FloatArray], Estimate], cells: list[FloatArray]) -> Estimate:
    return estimate(np.concatenate(cells))


def _moments(chunk: Chunk, origin: FloatArray) -> _Moments:
    """Measured from one of the rows, so that a large offset costs no digits."""
    offsets = chunk.batch.points - origin.astype(np.float64)
    mean = offsets.mean(axis=0)
    offsets -= mean
    return _Moments(len(offsets), mean, offsets.T @ offsets)


def _merged(parts: list[_Moments]) -> _Moments:
    rows = sum(part.rows for part in parts)
    mean = np.sum([part.rows * part.mean for part in parts], axis=0) / rows
    scatters = [part.scatter + part.rows * np.outer(part.mean - mean, part.mean - mean) for part in parts]
    return _Moments(rows, mean, np.sum(scatters, axis=0))
