"""The inverted index for sparse rows, such as documents. A column is called a *term* here."""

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

# A term that occurs in at least one row of this many is *common*. It is quicker to add as a full column, which is at
# most four times the size of its *postings*, the list of the rows that hold it with their values.
_COMMON_SHARE = 8
# This many queries share a pass over the rows.
_QUERIES_TOGETHER = 8
# A *strip* is STRIP consecutive rows. This many strips have their sums in the cache at once.
_STRIPS_AT_ONCE = 128
# No product of two values this large underflows in float32, so a sum of zero means that no term is shared.
_LEAST_VALUE = 2.0**-60
# A query beyond this size is not screened.
_LARGEST_QUERY = 2.0**100


@dataclass(frozen=True)
class _RankedQueries:
    """Each query's known terms, numbered by their frequency, and its size, which counts the unknown terms too."""

    terms: Points
    sizes: FloatArray

    def __getitem__(self, which: IntArray) -> "_RankedQueries":
        return _RankedQueries(self.terms[which], self.sizes[which])


class InvertedIndex(ScreenedIndex):
    """Visits only the rows that share a term with the query.

    A screen value is ``base - 2 * shared``, except under Jaccard, where it is minus the similarity.

    - Euclidean: the base is the row's squared length, and ``shared`` is its product with the query.
    - Manhattan: the base is the row's sum, and ``shared`` is the sum of the lesser value in each term.
    - Cosine and inner product: the base is zero, and ``shared`` is the cosine or the product.
    """

    largest_block = 1024

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        rows = points.shape[0]
        self._is_manhattan = metric.name == "minkowski" and metric.p == 1
        # Under these metrics, rows that share no term with a query all lie at distance 1.
        self._is_bounded = metric.name in ("cosine", "jaccard")
        self._is_signed = bool((points.data < 0).any())
        # Values are multiplied by this power of two, which brings the largest near 2**30.
        self._unit = 2.0 ** min(30 - math.frexp(np.abs(points.data).max(initial=0))[1], 1000)
        self._most_terms = int(np.diff(points.indptr).max())
        values = self._values(points)
        self._vocabulary, places, frequencies = _distinct_terms(self._terms(points))
        self._invert(places, values, frequencies)
        sizes = np.ones(1) if metric.name == "cosine" else self._sizes(points, values)
        self._largest_size = sizes.max()
        self._bases = np.full(len(self._common) * STRIP, np.nan, np.float32)
        self._bases[:rows] = 0 if metric.name in ("cosine", "inner_product") else sizes
        self.query_cost = rows + float(np.minimum(frequencies, rows / _COMMON_SHARE) @ frequencies) / rows

    def prepare(self, queries: Points) -> tuple[_RankedQueries, Margin]:
        values, terms = self._values(queries), self._terms(queries)
        sizes, lengths = self._sizes(queries, values), np.diff(queries.indptr)
        is_too_large = ~(sizes < _LARGEST_QUERY)
        lists_every_term = len(self._vocabulary) and self._vocabulary[-1] == len(self._vocabulary) - 1
        places = terms if lists_every_term else np.asarray(np.searchsorted(self._vocabulary, terms))
        is_known = (places < len(self._vocabulary)) & ~np.repeat(is_too_large, lengths)
        is_known[is_known] = self._vocabulary[places[is_known]] == terms[is_known]
        ranked = sparse.csr_array(
            (values[is_known].astype(np.float32), self._ranks[places[is_known]], starts_of(is_known)[queries.indptr]),
            (len(sizes), max(1, len(self._vocabulary))),
        )
        ranked.sort_indices()
        prepared = _RankedQueries(ranked, np.where(is_too_large, 0, sizes))
        margin = self._margin(prepared.sizes, int(lengths.max()))
        return prepared, margin._replace(absolute=np.where(is_too_large, np.inf, margin.absolute))

    def scores(self, distances: FloatArray) -> FloatArray:
        if self.metric.name == "jaccard":
            return distances
        if self.metric.name == "cosine":
            return 2 * distances
        if self.metric.name == "sqeuclidean":
            return distances * self._unit * self._unit
        if self.metric.name == "inner_product":
            return distances * self._unit * self._unit * 2
        return distances * self._unit if self._is_manhattan else (distances * self._unit) ** 2

    def collect(self, prepared: _RankedQueries, request: Request, part: slice, found: Candidates) -> None:
        count, queries = len(prepared.sizes), as_lists(prepared.terms)
        strips, common_terms = self._common.shape[:2]
        passes = math.ceil(strips / _STRIPS_AT_ONCE)
        sums = np.zeros((min(count, _QUERIES_TOGETHER), math.ceil(strips / passes) * STRIP + STAGGER), np.float32)
        # A query's terms are sorted by falling frequency, so its rare terms follow its common ones.
        common_per_query = np.diff(starts_of(queries.members < common_terms)[queries.starts])
        first_rare_terms = queries.starts[:-1] + common_per_query
        scan_postings(
            self.metric.name == "jaccard",
            self._is_manhattan,
            self._postings,
            self._common,
            self._bases,
            queries,
            prepared.sizes,
            np.full(count, self._disjoint_rows_needed(prepared, request)),
            first_rare_terms,
            self._postings.starts[queries.members],
            sums,
            found,
        )

    def _invert(self, places: IntArray, values: FloatArray, frequencies: IntArray) -> None:
        """Number the terms by falling frequency, and store the common ones as columns and the others as postings."""
        rows = self.points.shape[0]
        by_frequency = np.argsort(-frequencies, kind="stable")
        self._ranks = np.argsort(by_frequency).astype(np.int32)
        is_common = frequencies * _COMMON_SHARE >= rows
        # Each term's postings end with a marker.
        starts = starts_of(np.where(is_common, 1, frequencies + 1)[by_frequency])
        self._postings = SparseRows(starts, np.full(starts[-1], NO_ROW, np.int32), np.empty(starts[-1], np.float32))
        self._common = aligned_empty((math.ceil(rows / STRIP), int(is_common.sum()), STRIP), np.float32)
        self._common[:] = 0
        row_starts = self.points.indptr.astype(np.int64)
        cells = SparseRows(row_starts, places.astype(np.int32, copy=False), values.astype(np.float32))
        invert(cells, self._ranks, self._common, self._postings, starts.copy())

    def _margin(self, sizes: FloatArray, most_terms: int) -> Margin:
        count = len(sizes)
        rounding = (most_terms + 8) * 2.0**-23 + self._most_terms * 2.0**-50
        if self.metric.name == "jaccard":
            # Two empty rows are at distance 0, which the screen cannot see.
            return Margin(np.ones(count), np.where(sizes > 0, 2.0**-21, 1.0), 0.0)
        if self.metric.name == "cosine":
            return Margin(np.full(count, 2.0), np.full(count, 2 * rounding), 0.0)
        if self.metric.name == "inner_product":
            # The sizes of the products sum to at most |q| |x|. Some of them may underflow.
            underflow = 2.0**-70 + 2.0**-1040 * self._unit * self._unit
            return Margin(np.zeros(count), 2 * rounding * np.sqrt(sizes * self._largest_size) + underflow, 0.0)
        # Rounding grows with the magnitudes of what is summed. They total at most 5 times the query's size plus 3 times
        # the pair's score, which gives the absolute and the relative part of the margin.
        underflow = 2.0**-80 + 2.0**-1000 * self._unit
        return Margin(sizes, 5 * rounding * sizes + underflow, min(3 * rounding, 0.5))

    def _disjoint_rows_needed(self, prepared: _RankedQueries, request: Request) -> int:
        """Decide how many rows that share no term a query must be offered. If they all tie, the first k will do."""
        is_unsigned = not self._is_signed and prepared.terms.data.min(initial=0) >= 0
        all_tie = self._is_bounded and is_unsigned and (self.metric.name == "cosine" or prepared.sizes.all())
        if not all_tie:
            return EVERY_ROW
        if request.radii.max() < 1:
            return 0
        return EVERY_ROW if request.ties else request.k

    def _values(self, matrix: Points) -> FloatArray:
        """Return the stored cells as the screen takes them."""
        if self.metric.name == "jaccard":
            return (matrix.data != 0).astype(np.float64)
        if self.metric.name != "cosine":
            return np.abs(matrix.data * self._unit) if self._is_manhattan else matrix.data * self._unit
        lengths = np.diff(matrix.indptr)
        # Dividing by the largest value first keeps the squares in range.
        largest = _by_row(np.maximum, matrix, np.abs(matrix.data))
        values = matrix.data / np.repeat(np.where(largest > 0, largest, 1), lengths)
        values /= np.repeat(np.sqrt(np.maximum(self._sizes(matrix, values), 1)), lengths)
        return np.maximum(values, _LEAST_VALUE, out=values, where=matrix.data > 0)

    def _terms(self, matrix: Points) -> Points:
        """Under Manhattan only values of the same sign overlap, so each sign of a column is a term of its own."""
        return 2 * matrix.indices.astype(np.int64) + (matrix.data < 0) if self._is_manhattan else matrix.indices

    def _sizes(self, matrix: Points, values: FloatArray) -> FloatArray:
        """Return each row's sum under Manhattan, and otherwise its squared length."""
        return _by_row(np.add, matrix, values if self._is_manhattan else values * values)


def _by_row(reduction: np.ufunc, matrix: Points, values: FloatArray) -> FloatArray:
    """Reduce a value per stored cell to one per row. An empty row gets zero."""
    result = np.zeros(matrix.shape[0])
    is_used = np.diff(matrix.indptr) > 0
    result[is_used] = reduction.reduceat(values, matrix.indptr[:-1][is_used])
    return result


def _distinct_terms(terms: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Do what ``np.unique`` does with its inverse and counts.

    If the highest term is below the number of cells, counting replaces sorting, and unused terms are listed too.
    """
    if not 0 < terms.max(initial=0) < len(terms):
        return np.unique(terms, return_inverse=True, return_counts=True)
    counts = np.bincount(terms)
    return np.arange(len(counts), dtype=terms.dtype), terms, counts
