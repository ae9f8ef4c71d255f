"""Select and sort values together with their rows, without branches that depend on the data."""

import math

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element

_RUN = 16


@subroutine(inline=True)
def _partition(values: FloatArray, rows: IntArray, low: int, high: int, pivot: float, inclusive: bool) -> int:
    # Unsigned positions spare the test for a negative index.
    split = np.uint64(low)
    for i in range(np.uint64(low), np.uint64(high)):
        value, row = values[i], rows[i]
        values[i], rows[i] = values[split], rows[split]
        values[split], rows[split] = value, row
        split += np.uint64(value <= pivot if inclusive else value < pivot)
    return np.int64(split)  # type: ignore[return-value]


@subroutine()
def select(values: FloatArray, rows: IntArray, low: int, high: int, nth: int) -> None:
    """Quickselect: reorder ``[low, high)`` so that position ``nth`` holds its sorted value. No value may be NaN."""
    state = 1
    while high - low > 1:
        # Scattered samples keep sorted and periodic input from being the worst case.
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        third = (high - low) // 3
        at = low + (state * third >> 31)
        a, b, c = element(values, at), element(values, at + third), element(values, at + 2 * third)
        pivot = max(min(a, b), min(max(a, b), c))
        split = _partition(values, rows, low, high, pivot, False)
        if split == low:
            split = _partition(values, rows, low, high, pivot, True)
            if nth < split:
                return
        low, high = (low, split) if nth < split else (split, high)


@subroutine(inline=True)
def keep_at_most(values: FloatArray, rows: IntArray, low: int, high: int, limit: float, target: int) -> int:
    """Move the entries of ``[low, high)`` that do not exceed the limit down to ``target``. Returns their end."""
    end = np.uint64(target)
    for i in range(np.uint64(low), np.uint64(high)):
        value = values[i]
        values[end], rows[end] = value, rows[i]
        end += np.uint64(value <= limit)
    return np.int64(end)  # type: ignore[return-value]


@subroutine(inline=True)
def _precedes(value: float, row: int, other_value: float, other_row: int) -> bool:
    return (value < other_value) | ((value == other_value) & (row < other_row))


@subroutine(inline=True)
def _sort(
    values: FloatArray, rows: IntArray, low: int, high: int, spare_values: FloatArray, spare_rows: IntArray
) -> None:
    """Order ``[low, high)`` by (value, row): insertion within short runs, then merges."""
    for i in range(low + 1, high):
        value, row = element(values, i), element(rows, i)
        slot, first = i, i - (i - low) % _RUN
        while slot > first and _precedes(value, row, element(values, slot - 1), element(rows, slot - 1)):
            values[slot], rows[slot] = element(values, slot - 1), element(rows, slot - 1)
            slot -= 1
        values[slot], rows[slot] = value, row
    run = _RUN
    while run < high - low:
        for first in range(low, high - run, 2 * run):
            for i in range(run):
                spare_values[i], spare_rows[i] = element(values, first + i), element(rows, first + i)
            left, right, end, slot = 0, first + run, min(first + 2 * run, high), first
            while left < run:
                at = min(right, end - 1)
                value, row = element(values, at), element(rows, at)
                left_value, left_row = element(spare_values, left), element(spare_rows, left)
                from_right = (right < end) & _precedes(value, row, left_value, left_row)
                values[slot] = value if from_right else left_value
                rows[slot] = row if from_right else left_row
                left, right, slot = left + 1 - from_right, right + from_right, slot + 1
        run *= 2


@subroutine()
def cut_list(
    distances: FloatArray,
    rows: IntArray,
    low: int,
    high: int,
    first: int,
    k: int,
    ties: bool,
    radius: float,
    spare_values: FloatArray,
    spare_rows: IntArray,
) -> int:
    """Do ``keep_nearest`` for the list ``[low, high)``, and move it down to ``first``. Returns its new end."""
    if high - low > max(_RUN, k + k // 4):
        select(distances, rows, low, high, low + k - 1)
        radius = min(radius, distances[low + k - 1])
    end = keep_at_most(distances, rows, low, high, radius, first)
    _sort(distances, rows, first, end, spare_values, spare_rows)
    if end > first + k:
        last, end = end, first + k
        while ties and end < last and distances[end] == distances[end - 1] < math.inf:
            end += 1
    return end


@compiled()
def keep_nearest(
    starts: IntArray,
    counts: IntArray,
    distances: FloatArray,
    rows: IntArray,
    k: int,
    ties: bool,
    radii: FloatArray,
    spare_values: FloatArray,
    spare_rows: IntArray,
    new_starts: IntArray,
) -> None:
    """Cut each query's list to its radius and its k nearest, order it by (distance, row), and close the gaps.

    With ``ties``, rows at exactly the k-th distance stay, if it is finite. The spares are as long as the longest list.
    """
    end = new_starts[0] = 0
    for q in range(len(counts)):
        low, high = starts[q], starts[q] + counts[q]
        end = cut_list(distances, rows, low, high, end, k, ties, radii[q], spare_values, spare_rows)
        new_starts[q + 1] = end


@compiled()
def scatter_lists(
    starts: IntArray,
    distances: FloatArray,
    rows: IntArray,
    targets: IntArray,
    all_distances: FloatArray,
    all_rows: IntArray,
) -> None:
    """Copy list q to the position ``targets[q]`` of the long arrays."""
    for q in range(len(targets)):
        shift = targets[q] - starts[q]
        for entry in range(starts[q], starts[q + 1]):
            slot = np.uint64(entry + shift)
            all_distances[slot], all_rows[slot] = element(distances, entry), element(rows, entry)
