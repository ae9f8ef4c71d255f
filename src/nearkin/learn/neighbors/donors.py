"""For each missing cell, the nearest rows that have a value in its column."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.store.lookup import Lookup

_MOST_SHARED = 256


def nearest_donors(
    asked: Lookup, wanted: BoolArray, present: BoolArray, k: int
) -> Iterator[tuple[int, IntArray, FloatArray, IntArray]]:
    """Yield a column, some queries that want it, and their donors' distances and rows, of shape (queries, k or fewer).

    ``wanted`` marks the queries' cells, and ``present`` those of the stored rows. One longer list for each query serves
    most of its cells; the rest are searched for among the rows that have their column.
    """
    counts = present.sum(axis=0)
    share = np.quantile(counts[wanted.any(axis=0)], 0.25) / len(present)
    length = min(len(present), max(k, min(int((k + 2 * k**0.5 + 2) / share), _MOST_SHARED)))
    unserved = wanted.copy()
    for span, found in replace(asked, k=length).rows():
        distances, rows = found.as_matrices()
        for column in np.flatnonzero(wanted[span].any(axis=0)):
            queries, needed = np.flatnonzero(wanted[span, column]), min(k, counts[column])
            gives = present[:, column][rows[queries]]
            is_served = gives.sum(axis=1) >= needed
            if is_served.any():
                queries, gives = queries[is_served], gives[is_served]
                taken = gives & (gives.cumsum(axis=1) <= needed)
                unserved[span.start + queries, column] = False
                near = (each[queries][taken].reshape(-1, needed) for each in (distances, rows))
                yield int(column), span.start + queries, next(near), next(near)
    for column in np.flatnonzero(unserved.any(axis=0)):
        queries, donors = np.flatnonzero(unserved[:, column]), np.flatnonzero(present[:, column])
        for span, found in replace(asked.part(queries).among(donors), k=min(k, len(donors))).rows():
            distances, rows = found.as_matrices()
            yield int(column), queries[span], distances, donors[rows]
