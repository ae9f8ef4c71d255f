"""Queries so far off, as with a fill value of 3e38, that float64 gives every row the same distance.

No screen can tell such rows apart, but none need be scored either.
"""

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.search.exact import as_float64, score_lists
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, starts_of


def equidistant(queries: AnyArray, largest_cell: float, metric: Metric) -> tuple[IntArray, FloatArray] | None:
    """Which queries have one distance to all rows whose cells are at most so large, and that distance; if any do.

    Minkowski's distance never falls as a gap grows, even when rounded. So it is enough that the nearest and the
    farthest point of the cube agree.
    """
    if largest_cell == np.inf or not float(np.abs(queries).max(initial=0)) > 2.0**52 * largest_cell:
        return None
    which = np.flatnonzero(np.abs(as_float64(queries)).max(axis=1) > 2.0**52 * largest_cell)
    remote = as_float64(queries[which])
    ends = np.hstack([remote.clip(-largest_cell, largest_cell), np.copysign(largest_cell, -remote)])
    rows, distances = np.arange(2 * len(which)), np.empty((len(which), 2))
    lists = np.arange(len(which) + 1) * 2, np.full(len(which), 2), rows, distances.reshape(-1)
    score_lists(metric, ends.reshape(len(rows), -1), remote, *lists)
    agree = distances[:, 0] == distances[:, 1]
    return (which[agree], distances[agree, 0]) if agree.any() else None


def first_rows(count: int, distances: FloatArray, request: Request) -> Neighborhoods:
    """Answer a request for which all ``count`` rows tie."""
    lists, wanted = [], count if request.ties else min(request.k, count)
    for query, distance in enumerate(distances):
        rows = np.arange(0 if distance > request.radii[query] else wanted if request.filter.is_open else count)
        lists.append(rows[request.filter.admits(np.full(len(rows), query), rows)][:wanted])
        request.allowance.spend(len(lists[-1]))
    sizes = np.array([len(each) for each in lists])
    return Neighborhoods(starts_of(sizes), np.concatenate(lists), np.repeat(distances, sizes))
