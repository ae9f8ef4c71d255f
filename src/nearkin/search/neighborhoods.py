"""What a search is asked for, and what it answers: `Request`, with its `RowFilter`, and `Neighborhoods`."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.selection import keep_nearest, scatter_lists
from nearkin.search.threads import run

# As a k, this asks for every row that is within the radius.
EVERY_ROW = 2**60
Numbers = TypeVar("Numbers", float, FloatArray)
_FEWEST_ENTRIES_FOR_THREADS = 100_000


class RowFilter(NamedTuple):
    """Row r may answer query q if ``allowed[r]`` is true and ``groups[r]`` is not ``skipped[q]``.

    An empty array stands for its default: all rows are allowed, a row's group is its number, and nothing is skipped.
    No row is in the group -1.
    """

    allowed: BoolArray = np.empty(0, dtype=bool)
    groups: IntArray = np.empty(0, dtype=np.int64)
    skipped: IntArray = np.empty(0, dtype=np.int64)

    @property
    def is_open(self) -> bool:
        """Whether every row may answer every query."""
        return not (len(self.allowed) or len(self.skipped))

    def of_queries(self, queries: slice | AnyArray) -> "RowFilter":
        return self._replace(skipped=np.ascontiguousarray(self.skipped[queries])) if len(self.skipped) else self

    def of_rows(self, span: slice) -> "RowFilter":
        """Adapt the filter to a run of the rows, which is numbered from 0."""
        skipped = self.skipped if len(self.groups) else self.skipped - span.start
        return RowFilter(self.allowed[span], self.groups[span], skipped)

    def of_chosen_rows(self, rows: IntArray) -> "RowFilter":
        """Adapt the filter to any of the rows, which are numbered from 0."""
        if self.is_open:
            return self
        allowed = self.allowed[rows] if len(self.allowed) else self.allowed
        return RowFilter(allowed, self.groups[rows] if len(self.groups) else rows, self.skipped)

    def admits(self, queries: IntArray, rows: IntArray) -> BoolArray:
        """Test pairs of a query and a row. Compiled code has its own ``admits``."""
        admitted = self.allowed[rows] if len(self.allowed) else np.ones(len(rows), dtype=bool)
        if len(self.skipped):
            admitted &= (self.groups[rows] if len(self.groups) else rows) != self.skipped[queries]
        return admitted


NO_FILTER = RowFilter()


class TooCrowded(Exception):
    """The queries have more neighbours between them than their request allows. Ask again with fewer queries."""


@dataclass(slots=True)
class Allowance:
    """How many more neighbours the tasks of one request may return. It bounds the memory that they use."""

    left: float = math.inf

    def check(self, entries: int) -> None:
        if entries > self.left:
            raise TooCrowded

    def spend(self, entries: int) -> None:
        self.check(entries)
        self.left -= entries


@dataclass(eq=False, slots=True)
class Request:
    """Asks for the ``k`` nearest rows that pass the filter and lie within each query's radius.

    With ``ties``, it also asks for any other rows at exactly the k-th distance.
    """

    radii: FloatArray
    k: int = EVERY_ROW
    ties: bool = False
    allowance: Allowance = field(default_factory=Allowance)
    filter: RowFilter = NO_FILTER

    @classmethod
    def of(cls, queries: int, k: int | None = None, radius: float | FloatArray = math.inf, ties: bool = False) -> Self:
        return cls(filled(queries, radius), EVERY_ROW if k is None else int(k), ties)

    @property
    def terms(self) -> tuple[Any, ...]:
        """The request as the arguments that compiled searches take."""
        return self.k, self.ties, self.radii, *self.filter

    def part(self, queries: slice | AnyArray) -> "Request":
        """Ask the same for some of the queries, out of the same allowance."""
        return Request(self.radii[queries], self.k, self.ties, self.allowance, self.filter.of_queries(queries))

    def with_filter(self, row_filter: RowFilter) -> "Request":
        return Request(self.radii, self.k, self.ties, self.allowance, row_filter)


@dataclass(eq=False, slots=True)
class Neighborhoods:
    """Query q's neighbours are ``rows[starts[q]:starts[q + 1]]``, ordered by distance and then by row.

    Distances beyond the range of float64 come multiplied by ``2**exponent``, but only to callers that ask for that.
    """

    starts: IntArray
    rows: IntArray
    distances: FloatArray
    exponent: int = 0

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def entries(self) -> int:
        """The number of neighbours of all the queries together."""
        return len(self.rows)

    @property
    def sizes(self) -> IntArray:
        """The number of neighbours of each query."""
        return self.starts[1:] - self.starts[:-1]

    @property
    def queries(self) -> IntArray:
        """The query of each entry."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def as_matrices(self) -> tuple[FloatArray, IntArray]:
        """Return distances and rows of shape (queries, k). Every query must have k neighbours."""
        count = len(self.starts) - 1
        return self.distances.reshape(count, -1), self.rows.reshape(count, -1)

    def padded(self, k: int) -> tuple[FloatArray, IntArray]:
        """Return distances and rows of shape (queries, k). An empty place has an infinite distance and the row -1."""
        distances, rows = np.full((len(self), k), np.inf), np.full((len(self), k), -1)
        is_filled = np.arange(k) < self.sizes[:, None]
        distances[is_filled], rows[is_filled] = self.distances, self.rows
        return distances, rows

    def in_own_unit(self, distance: float) -> float:
        """Scale a true distance so that it can be compared with these."""
        return times_power_of_two(distance, self.exponent)

    def unscaled(self, *, saturate: bool = False) -> "Neighborhoods":
        """Give the true distances. One beyond float64 is refused or, with ``saturate``, becomes infinity or zero."""
        if not self.exponent:
            return self
        distances = times_power_of_two(self.distances, -self.exponent)
        is_lost = ((distances == 0) | (distances == np.inf)) & (distances != self.distances)
        if is_lost.any():
            digits = math.log10(self.distances[is_lost.argmax()]) - self.exponent * math.log10(2)
            message = f"A distance of about 1e{digits:.0f} lies beyond the range of float64."
            if not saturate:
                raise ValueError(f"{message} Rescale X, or the metric's weights.")
            warnings.warn(f"{message} It is given as inf or 0; the rows and their order are right.", RuntimeWarning, 2)
        return Neighborhoods(self.starts, self.rows, distances)

    def kth_distances(self, k: int) -> FloatArray:
        """Return each query's distance to its k-th neighbour, which is infinite if it has fewer."""
        result = np.full(len(self), np.inf)
        enough = self.sizes >= k
        result[enough] = self.distances[self.starts[:-1][enough] + k - 1]
        return result

    def where(self, keep: BoolArray) -> "Neighborhoods":
        """Keep only the marked entries."""
        return Neighborhoods(starts_of(keep)[self.starts], self.rows[keep], self.distances[keep])

    def of_queries(self, queries: IntArray) -> "Neighborhoods":
        """Keep only the lists of these queries, in the given order."""
        sizes = self.sizes[queries]
        entries = ranges(self.starts[queries], sizes)
        return Neighborhoods(starts_of(sizes), self.rows[entries], self.distances[entries])

    def passing(self, row_filter: RowFilter) -> "Neighborhoods":
        return self if row_filter.is_open else self.where(row_filter.admits(self.queries, self.rows))

    def with_rows(self, rows: IntArray) -> "Neighborhoods":
        """Give the same entries other row numbers."""
        return Neighborhoods(self.starts, rows, self.distances)

    def cut(self, request: Request) -> "Neighborhoods":
        """Keep what the request asks for. The lists need not be in order."""
        return nearest_of(self.starts, self.sizes, self.rows.astype(np.int64), self.distances.copy(), request)


def nearest_of(
    starts: IntArray, counts: IntArray, rows: IntArray, distances: FloatArray, request: Request
) -> Neighborhoods:
    """Answer a request from unordered lists of scored rows, which are overwritten."""
    longest = int(counts.max(initial=0))
    new_starts = np.empty(len(counts) + 1, dtype=np.int64)
    spares = np.empty(longest), np.empty(longest, dtype=np.int64)
    keep_nearest(starts, counts, distances, rows, request.k, request.ties, request.radii, *spares, new_starts)
    return Neighborhoods(new_starts, rows[: new_starts[-1]].copy(), distances[: new_starts[-1]].copy())


def assemble(
    pieces: Sequence[tuple[slice | IntArray, Neighborhoods]], queries: int, n_jobs: int | None = 1
) -> Neighborhoods:
    """Join answers that each cover some of the queries. A query in several pieces gets their lists end to end."""
    if len(pieces) == 1 and isinstance(pieces[0][0], slice) and len(pieces[0][1]) == queries:
        return pieces[0][1]
    sizes = np.zeros(queries, dtype=np.int64)
    earlier = []
    for which, piece in pieces:
        earlier.append(sizes[which].copy())
        sizes[which] = earlier[-1] + piece.sizes
    starts = starts_of(sizes)
    whole = Neighborhoods(starts, np.empty(starts[-1], dtype=np.int64), np.empty(starts[-1]))

    def place(number: int) -> None:
        which, piece = pieces[number]
        targets = starts[:-1][which] + earlier[number]
        scatter_lists(piece.starts, piece.distances, piece.rows, targets, whole.distances, whole.rows)

    run(place, range(len(pieces)), n_jobs if starts[-1] > _FEWEST_ENTRIES_FOR_THREADS else 1)
    return whole


def merge(parts: Sequence[Neighborhoods], request: Request) -> Neighborhoods:
    """Answer a request from its answers over disjoint sets of rows."""
    if len(parts) == 1:
        return parts[0]
    if len(parts[0]) == 1:
        # The lists of a single query need no interleaving.
        rows = np.concatenate([part.rows for part in parts])
        joined = Neighborhoods(np.array([0, len(rows)]), rows, np.concatenate([part.distances for part in parts]))
    else:
        joined = assemble([(slice(None), part) for part in parts], len(parts[0]))
    return nearest_of(joined.starts, joined.sizes, joined.rows, joined.distances, request)


def filled(count: int, values: float | FloatArray) -> FloatArray:
    """Do what ``np.full`` does for float64, in a third of its time for short arrays."""
    array = np.empty(count)
    array[:] = values
    return array


def times_power_of_two(values: Numbers, exponent: int) -> Numbers:
    """Multiply by ``2**exponent``. Results beyond the range of float64 silently become infinite or zero."""
    if not exponent:
        return values
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(values, exponent)


def starts_of(sizes: AnyArray) -> IntArray:
    """Find where each list starts, and where the last one ends, when lists of these sizes lie end to end."""
    starts = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def ranges(firsts: IntArray, sizes: IntArray) -> IntArray:
    """Join the ranges of integers that start at ``firsts`` and have these sizes."""
    starts = starts_of(sizes)
    return np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
