"""What every screen collects into: for each query, the rows whose screen value does not rule them out."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.jit import subroutine
from nearkin._compiled.search.selection import keep_at_most, select
from nearkin._compiled.simd import element

# Up to this k a list stays sorted; beyond it, a reservoir is cut by quickselect when it fills.
SORTED_K = 24


class Candidates(NamedTuple):
    """Query q owns ``values`` and ``rows`` from ``starts[q]`` to ``starts[q + 1]``, of which ``counts[q]`` are in use.

    A row matters only if its value is at most ``limits[q]``, which falls to ``growth[q] * kth value + slack[q]``.
    With ``k = 0`` the limits stay as given. A list that overflows keeps its k best and counts the rest in ``dropped``.
    The last three fields are the request's ``RowFilter``.
    """

    k: int
    growth: FloatArray
    slack: FloatArray
    limits: FloatArray
    starts: IntArray
    counts: IntArray
    values: FloatArray
    rows: IntArray
    dropped: IntArray
    least_dropped: FloatArray
    allowed: BoolArray
    groups: IntArray
    skipped: IntArray


@subroutine(inline=True)
def admits(found: Candidates, q: int, row: int) -> bool:
    """Whether the filter lets a row answer a query."""
    if len(found.allowed) and not found.allowed[np.uint64(row)]:
        return False
    return not len(found.skipped) or element(found.skipped, q) != (
        element(found.groups, row) if len(found.groups) else row
    )


@subroutine(inline=True)
def _tighten(found: Candidates, q: int, kth: float) -> float:
    limit = found.limits[q] = min(found.limits[q], found.growth[q] * kth + found.slack[q])
    if found.least_dropped[q] > limit:
        found.dropped[q], found.least_dropped[q] = 0, math.inf
    return limit


@subroutine(inline=True)
def _drop(found: Candidates, q: int, count: int, least: float) -> None:
    found.dropped[q] += count
    found.least_dropped[q] = min(found.least_dropped[q], least)


@subroutine()
def _cut_reservoir(found: Candidates, q: int, final: bool) -> None:
    values, rows, k, first = found.values, found.rows, found.k, found.starts[q]
    end = first + found.counts[q]
    select(values, rows, first, end, first + k - 1)
    kth = values[first + k - 1]
    end = keep_at_most(values, rows, first + k, end, _tighten(found, q, kth), first + k)
    if not final and found.starts[q + 1] - end <= k // 2:
        _drop(found, q, end - first - k, kth)
        end = first + k
    found.counts[q] = end - first


@subroutine(inline=True)
def offer(found: Candidates, q: int, value: float, row: int) -> float:
    """Take a row whose value is within the query's limit, if the filter admits it. Returns the new limit."""
    values, rows, k, limit = found.values, found.rows, found.k, element(found.limits, q)
    if not admits(found, q, row):
        return limit
    first, full = element(found.starts, q), element(found.starts, q + 1)
    end = first + element(found.counts, q)
    if k == 0 or k > SORTED_K:
        if end == full:
            _drop(found, q, 1, value)
            return limit
        values[np.uint64(end)], rows[np.uint64(end)] = value, row
        found.counts[np.uint64(q)] += 1
        if k and end + 1 == full:
            _cut_reservoir(found, q, False)
        return element(found.limits, q)
    if end == full:
        last = element(values, end - 1)
        _drop(found, q, 1, max(value, last))
        if value >= last:
            return limit
        end -= 1
    slot = end
    while slot > first and element(values, slot - 1) > value:
        values[np.uint64(slot)], rows[np.uint64(slot)] = element(values, slot - 1), element(rows, slot - 1)
        slot -= 1
    values[np.uint64(slot)], rows[np.uint64(slot)] = value, row
    end += 1
    if end - first >= k:
        limit = _tighten(found, q, element(values, first + k - 1))
        while end > first + k and element(values, end - 1) > limit:
            end -= 1
    found.counts[np.uint64(q)] = end - first
    return limit


@subroutine(inline=True)
def settle(found: Candidates, q: int) -> float:
    """Bring a reservoir's limit up to date, and discard what lies beyond it. Returns the limit."""
    if SORTED_K < found.k <= found.counts[q]:
        _cut_reservoir(found, q, True)
    return found.limits[q]
