"""The result of a search, and the request that it answers."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.selection import keep_nearest, scatter_lists
from nearkin.search.threads import run


class RowFilter(NamedTuple):
    """Row r may answer query q if ``allowed[r]``, and ``groups[r]`` is not ``skipped[q]``.

    An empty array stands for its default: all rows are allowed, a row's group is its number, and nothing is skipped.
    No row is in the group -1.
    """

    allowed: BoolArray = np.empty(0, dtype=bool)
    groups: IntArray = np.empty(0, dtype=np.int64)
    skipped: IntArray = np.empty(0, dtype=np.int64)

    @property
    def is_open(self) -> bool:
        return not (len(self.allowed) or len(self.skipped))

    def of_queries(self, queries: slice | AnyArray) -> "RowFilter":
        return self._replace(skipped=np.ascontiguousarray(self.skipped[queries])) if len(self.skipped) else self

    def of_rows(self, span: slice) -> "RowFilter":
        """For a run of the rows that is numbered from 0."""
        skipped = self.skipped if len(self.groups) else self.skipped - span.start
        return RowFilter(self.allowed[span], self.groups[span], skipped)

    def of_chosen_rows(self, rows: IntArray) -> "RowFilter":
        """For any of the rows, numbered from 0."""
        if self.is_open:
            return self
        allowed = self.allowed[rows] if len(self.allowed) else self.allowed
        return RowFilter(allowed, self.groups[rows] if len(self.groups) else rows, self.skipped)

    def admits(self, queries: IntArray, rows: IntArray) -> BoolArray:
        """For pairs of a query and a row. Compiled screens ask ``candidates.admits`` instead."""
        admitted = self.allowed[rows] if len(self.allowed) else np.ones(len(rows), dtype=bool)
        if len(self.skipped):
            admitted &= (self.groups[rows] if len(self.groups) else rows) != self.skipped[queries]
        return admitted


EVERY_ROW = 2**60
Numbers = TypeVar("Numbers", float, FloatArray)


class TooCrowded(Exception):
    """The queries have more neighbours between them than their request allows. Ask again with fewer."""


@dataclass
class Allowance:
    """How many more neighbours the tasks of one request may return."""

    left: float = math.inf

    def check(self, entries: int) -> None:
        if entries > self.left:
            raise TooCrowded

    def spend(self, entries: int) -> None:
        self.check(entries)
        self.left -= entries


@dataclass(frozen=True)
class Request:
    """The ``k`` nearest rows that pass the filter, within each query's radius; with ``ties``, also those at exactly
    the k-th distance."""

    radii: FloatArray
    k: int = EVERY_ROW
    ties: bool = False
    allowance: Allowance = field(default_factory=Allowance)
    filter: RowFilter = field(default_factory=RowFilter)

    @classmethod
    def of(cls, queries: int, k: int | None = None, radius: float | FloatArray = math.inf, ties: bool = False) -> Self:
        return cls(np.full(queries, radius, dtype=np.float64), EVERY_ROW if k is None else int(k), ties)

    def part(self, queries: slice | AnyArray) -> Self:
        return replace(self, radii=self.radii[queries], filter=self.filter.of_queries(queries))


@dataclass(frozen=True)
class Neighborhoods:
    """Query q's neighbours are ``rows[starts[q]:starts[q + 1]]``, ordered by (distance, row).

    Distances beyond the range of float64 come multiplied by ``2**exponent``, to those callers that ask for it.
    """

    starts: IntArray
    rows: IntArray
    distances: FloatArray
    exponent: int = 0

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def entries(self) -> int:
        return len(self.rows)

    @property
    def sizes(self) -> IntArray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def queries(self) -> IntArray:
        """The query of each entry."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def as_matrices(self) -> tuple[FloatArray, IntArray]:
        """Distances and rows, each of shape (queries, k), when every query has k neighbours."""
        return self.distances.reshape(len(self), -1), self.rows.reshape(len(self), -1)

    def in_own_unit(self, distance: float) -> float:
        """A true distance, to compare with these."""
        return times_power_of_two(distance, self.exponent)

    def unscaled(self, *, saturate: bool = False) -> "Neighborhoods":
        """With the true distances. Those that float64 cannot hold are refused, or else become infinity or zero."""
        if not self.exponent:
            return self
        distances = times_power_of_two(self.distances, -self.exponent)
        if (is_lost := ((distances == 0) | (distances == np.inf)) & (distances != self.distances)).any():
            digits = math.log10(self.distances[is_lost.argmax()]) - self.exponent * math.log10(2)
            message = f"A distance of about 1e{digits:.0f} lies beyond the range of float64."
            if not saturate:
                raise ValueError(f"{message} Rescale X, or the metric's weights.")
            warnings.warn(f"{message} It is given as inf or 0; the rows and their order are right.", RuntimeWarning, 2)
        return Neighborhoods(self.starts, self.rows, distances)

    def kth_distances(self, k: int) -> FloatArray:
        """Each query's distance to its k-th neighbour; infinite where it has fewer."""
        result = np.full(len(self), np.inf)
        enough = self.sizes >= k
        result[enough] = self.distances[self.starts[:-1][enough] + k - 1]
        return result

    def where(self, keep: BoolArray) -> "Neighborhoods":
        """Only the entries marked in ``keep``."""
        return Neighborhoods(starts_of(keep)[self.starts], self.rows[keep], self.distances[keep])

    def of_queries(self, queries: IntArray) -> "Neighborhoods":
        """Only the lists of these queries, in their order."""
        sizes = self.sizes[queries]
        entries = ranges(self.starts[queries], sizes)
        return Neighborhoods(starts_of(sizes), self.rows[entries], self.distances[entries])

    def passing(self, row_filter: RowFilter) -> "Neighborhoods":
        return self if row_filter.is_open else self.where(row_filter.admits(self.queries, self.rows))

    def with_rows(self, rows: IntArray) -> "Neighborhoods":
        return Neighborhoods(self.starts, rows, self.distances)

    def cut(self, request: Request) -> "Neighborhoods":
        """What the request keeps of these lists, which need not be in order."""
        return nearest_of(self.starts, self.sizes, self.rows.astype(np.int64), self.distances.copy(), request)


def times_power_of_two(values: Numbers, exponent: int) -> Numbers:
    """Silently infinite, or zero, beyond the range of float64."""
    if not exponent:
        return values
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(values, exponent)


def starts_of(sizes: AnyArray) -> IntArray:
    """Where each list starts, and the last one ends, when lists of these sizes lie end to end."""
    starts = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def ranges(firsts: IntArray, sizes: IntArray) -> IntArray:
    """The ranges that start at ``firsts``, end to end."""
    starts = starts_of(sizes)
    return np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])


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
    """Join the answers for some of the queries each. A query in several pieces gets their lists end to end."""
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

    run(place, range(len(pieces)), n_jobs if starts[-1] > 100_000 else 1)
    return whole


def merge(parts: Sequence[Neighborhoods], request: Request) -> Neighborhoods:
    """Answer a request from its answers over disjoint sets of rows."""
    if len(parts) == 1:
        return parts[0]
    joined = assemble([(slice(None), part) for part in parts], len(parts[0]))
    return nearest_of(joined.starts, joined.sizes, joined.rows, joined.distances, request)
