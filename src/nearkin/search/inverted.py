"""The inverted index for sparse rows, such as documents."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.sparse import NO_ROW, STAGGER, STRIP, SparseRows, invert, scan_postings
from nearkin.search.embedding import aligned_empty
from nearkin.search.metric import Metric, as_lists
from nearkin.search.neighborhoods import EVERY_ROW, Request, starts_of
from nearkin.search.screen import Margin, ScreenedIndex

# A term in at least one row of eight is quicker as a full column, and at most four times the size of its postings.
_COMMON_SHARE = 8
_QUERIES_TOGETHER = 8
_STRIPS_PER_RUN = 128
# No product of two values underflows in float32, so a zero sum means that no term is shared.
_LEAST_VALUE = 2.0**-60
_FARTHEST_QUERY = 2.0**100


@dataclass(frozen=True)
class _RankedQueries:
    """Each query's known terms, numbered by frequency, and its size, which counts unknown terms too."""

    terms: Points
    sizes: FloatArray

    def __getitem__(self, which: IntArray) -> "_RankedQueries":
        return _RankedQueries(self.terms[which], self.sizes[which])


class InvertedIndex(ScreenedIndex):
    """Visits only the rows that share a term with the query.

    Screen values are ``base - 2 * shared``: the row's squared length and its product with the query (Euclidean), or its
    sum and their common part (Manhattan), or zero and their cosine or product.
    Jaccard's is minus the similarity.
    """

    largest_block = 1024

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        rows = points.shape[0]
        self._overlap = metric.name == "minkowski" and metric.p == 1
        self._by_angle = metric.name in ("cosine", "jaccard")
        self._unit = 2.0 ** min(30 - math.frexp(np.abs(points.data).max(initial=0))[1], 1000)
        self._is_signed = bool((points.data < 0).any())
        self._longest = int(np.diff(points.indptr).max())
        values, terms = self._values(points), self._terms(points)
        self._vocabulary, known, frequencies = _distinct_terms(terms)
        by_frequency = np.argsort(-frequencies, kind="stable")
        self._ranks = np.argsort(by_frequency).astype(np.int32)
        is_common, strips = frequencies * _COMMON_SHARE >= rows, -(-rows // STRIP)
        starts = starts_of(np.where(is_common, 1, frequencies + 1)[by_frequency])
        self._postings = SparseRows(starts, np.full(starts[-1], NO_ROW, np.int32), np.empty(starts[-1], np.float32))
        self._common = aligned_empty((strips, int(is_common.sum()), STRIP), np.float32)
        self._common[:] = 0
        cells = SparseRows(
            points.indptr.astype(np.int64), known.astype(np.int32, copy=False), values.astype(np.float32)
        )
        invert(cells, self._ranks, self._common, self._postings, starts.copy())
        self._bases = np.full(strips * STRIP, np.nan, np.float32)
        sizes = np.ones(1) if metric.name == "cosine" else self._sizes(points, values)
        self._bases[:rows], self._largest = 0 if metric.name in ("cosine", "inner_product") else sizes, sizes.max()
        self.query_cost = rows + float(np.minimum(frequencies, rows / _COMMON_SHARE) @ frequencies) / rows

    def _values(self, matrix: Points) -> FloatArray:
        if self.metric.name == "jaccard":
            return (matrix.data != 0).astype(np.float64)
        if self.metric.name != "cosine":
            return np.abs(matrix.data * self._unit) if self._overlap else matrix.data * self._unit
        lengths, largest = np.diff(matrix.indptr), _by_row(np.maximum, matrix, np.abs(matrix.data))
        values = matrix.data / np.repeat(np.where(largest > 0, largest, 1), lengths)
        values /= np.repeat(np.sqrt(np.maximum(self._sizes(matrix, values), 1)), lengths)
        return np.maximum(values, _LEAST_VALUE, out=values, where=matrix.data > 0)

    def _terms(self, matrix: Points) -> Points:
        """Under Manhattan only values of one sign have a common part, so each sign is a term of its own."""
        return 2 * matrix.indices.astype(np.int64) + (matrix.data < 0) if self._overlap else matrix.indices

    def _sizes(self, matrix: Points, values: FloatArray) -> FloatArray:
        return _by_row(np.add, matrix, values if self._overlap else values * values)

    def prepare(self, queries: Points) -> tuple[_RankedQueries, Margin]:
        values, terms = self._values(queries), self._terms(queries)
        sizes, lengths = self._sizes(queries, values), np.diff(queries.indptr)
        far = ~(sizes < _FARTHEST_QUERY)
        is_whole = len(self._vocabulary) == self._vocabulary[-1:].sum() + 1
        places = terms if is_whole else np.asarray(np.searchsorted(self._vocabulary, terms))
        known = (places < len(self._vocabulary)) & ~np.repeat(far, lengths)
        known[known] = self._vocabulary[places[known]] == terms[known]
        ranked = sparse.csr_array(
            (values[known].astype(np.float32), self._ranks[places[known]], starts_of(known)[queries.indptr]),
            (len(sizes), max(1, len(self._vocabulary))),
        )
        ranked.sort_indices()
        prepared = _RankedQueries(ranked, np.where(far, 0, sizes))
        rounding = (lengths.max() + 8) * 2.0**-23 + self._longest * 2.0**-50
        if self.metric.name == "jaccard":  # Two empty rows are at distance 0, which the screen cannot see.
            return prepared, Margin(np.ones(len(sizes)), np.where(sizes > 0, 2.0**-21, 1.0), 0.0)
        if self.metric.name == "cosine":
            return prepared, Margin(np.full(len(sizes), 2.0), np.full(len(sizes), 2 * rounding), 0.0)
        if self.metric.name == "inner_product":  # Its terms' sizes sum to at most |q| |x|. Some may underflow.
            absolute = 2 * rounding * np.sqrt(sizes * self._largest) + 2.0**-70 + 2.0**-1040 * self._unit * self._unit
            return prepared, Margin(np.zeros(len(sizes)), np.where(far, np.inf, absolute), 0.0)
        # As in the scan: the terms' sizes sum to at most 5 |q| + 3 S, in the units of the score S.
        absolute = np.where(far, np.inf, 5 * rounding * sizes + 2.0**-80 + 2.0**-1000 * self._unit)
        return prepared, Margin(prepared.sizes, absolute, min(3 * rounding, 0.5))

    def scores(self, distances: FloatArray) -> FloatArray:
        if self._by_angle:
            return distances * (2 if self.metric.name == "cosine" else 1)
        if self.metric.name in ("sqeuclidean", "inner_product"):
            return distances * self._unit * self._unit * (1 if self.metric.name == "sqeuclidean" else 2)
        return distances * self._unit if self._overlap else (distances * self._unit) ** 2

    def collect(self, prepared: _RankedQueries, request: Request, part: slice, found: Candidates) -> None:
        # Rows that share nothing with a query are all at distance 1, so without ties the first k of them suffice.
        unsigned = not self._is_signed and prepared.terms.data.min(initial=0) >= 0
        alike = self._by_angle and unsigned and (self.metric.name == "cosine" or prepared.sizes.all())
        disjoint = 0 if request.radii.max() < 1 else EVERY_ROW if request.ties else request.k
        count, queries, strips = len(prepared.sizes), as_lists(prepared.terms), len(self._common)
        run = -(-strips // -(-strips // _STRIPS_PER_RUN))
        scan_postings(
            self.metric.name == "jaccard",
            self._overlap,
            self._postings,
            self._common,
            self._bases,
            queries,
            prepared.sizes,
            np.full(count, disjoint if alike else EVERY_ROW),
            queries.starts[:-1] + np.diff(starts_of(queries.members < self._common.shape[1])[queries.starts]),
            self._postings.starts[queries.members],
            np.zeros((min(count, _QUERIES_TOGETHER), run * STRIP + STAGGER), np.float32),
            found,
        )


def _by_row(reduction: np.ufunc, matrix: Points, values: FloatArray) -> FloatArray:
    """Reduce a value per stored cell to one per row, which is zero for an empty row."""
    result, is_used = np.zeros(matrix.shape[0]), np.diff(matrix.indptr) > 0
    result[is_used] = reduction.reduceat(values, matrix.indptr[:-1][is_used])
    return result


def _distinct_terms(terms: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """As ``np.unique`` with its inverse and counts. Where the terms are few enough, all up to the last are listed."""
    if not 0 < terms.max(initial=0) < len(terms):
        return np.unique(terms, return_inverse=True, return_counts=True)
    counts = np.bincount(terms)
    return np.arange(len(counts), dtype=terms.dtype), terms, counts
