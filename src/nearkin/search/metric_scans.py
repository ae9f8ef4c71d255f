"""The indexes for metrics that are no norm: Hamming's and Jaccard's on rows of bits, and ``nan_euclidean``."""

import math

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.metric_scans import BIT_PANEL, scan_bits, scan_incomplete
from nearkin._compiled.search.scan import PANEL
from nearkin.search.embedding import aligned_empty, embed
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Request
from nearkin.search.scan import scan_cost, scattered_rows
from nearkin.search.screen import Margin, ScreenedIndex
from nearkin.search.threads import blocks

_CELLS_AT_ONCE = 2**22


class BitScan(ScreenedIndex):
    """Packs the rows into words, and counts 64 columns with each instruction."""

    row_step = BIT_PANEL
    largest_block = 256

    def __init__(self, points: AnyArray, metric: Metric) -> None:
        super().__init__(points, metric)
        self._is_jaccard = metric.name == "jaccard"
        padding = np.zeros((-len(points) % BIT_PANEL, math.ceil(points.shape[1] / 64)), np.uint64)
        words = np.concatenate([*(_packed(points[span]) for span in _spans(points)), padding])
        self._panels = np.ascontiguousarray(words.reshape(-1, BIT_PANEL, words.shape[1]).transpose(0, 2, 1))
        self._bit_counts = _bit_counts(words).astype(np.float32)
        # A panel is BIT_PANEL rows that are scanned together. NaN keeps the last panel's padding from being found.
        self._bit_counts[len(points) :] = np.nan
        self.query_cost = (words.size + len(points)) / 3

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        # Under Hamming, a value other than 0 and 1 differs from every row, whatever its bit says. So each such cell may
        # put the count of differing bits off by 1, and the margin allows for that.
        doubtful = np.zeros(len(queries)) if self._is_jaccard else (~_is_binary(queries)).sum(axis=1)
        return _packed(queries), Margin(np.zeros(len(queries)), doubtful + 1e-12, 2.0**-21)

    def scores(self, distances: FloatArray) -> FloatArray:
        return distances if self._is_jaccard else distances * self.points.shape[1]

    def collect(self, prepared: IntArray, request: Request, part: slice, found: Candidates) -> None:
        panels = self._panels[part.start // BIT_PANEL : math.ceil(part.stop / BIT_PANEL)]
        counts = self._bit_counts[part.start :]
        scan_bits(self._is_jaccard, panels, counts, part.start, prepared, _bit_counts(prepared), found)


def are_all_binary(points: AnyArray) -> bool:
    return all(_is_binary(points[span]).all() for span in _spans(points))


def _is_binary(values: AnyArray) -> BoolArray:
    return (values == 0) | (values == 1)


def _packed(values: AnyArray) -> IntArray:
    """Pack each row into 64-bit words, with a set bit for each value that is not zero."""
    octets = np.packbits(values != 0, axis=1)
    padded = np.zeros((len(octets), 8 * math.ceil(octets.shape[1] / 8)), np.uint8)
    padded[:, : octets.shape[1]] = octets
    return padded.view(np.uint64)


def _bit_counts(words: IntArray) -> IntArray:
    return np.bitwise_count(words).sum(axis=1, dtype=np.int64)


def _spans(points: AnyArray) -> list[slice]:
    return blocks(len(points), _CELLS_AT_ONCE // points.shape[1])


class IncompleteScan(ScreenedIndex):
    """Screens by the mean squared gap over the shared columns, which is the squared distance divided by the width.

    The Euclidean margin still holds, since a query's root mean square over any columns is at most its length.
    """

    row_step = PANEL
    smallest_block = 16
    largest_block = 256

    def __init__(self, points: AnyArray, metric: Metric, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        width = points.shape[1]
        is_missing = np.isnan(points)
        # While the centre and the scale are chosen, any value of its column may stand in for a missing cell.
        stand_ins = np.nan_to_num(points[is_missing.argmin(axis=0), np.arange(width)])
        filled = np.where(is_missing, stand_ins, points)
        embedding = embed(filled, Metric("minkowski"), n_jobs)
        assert embedding is not None
        self._embedding = embedding
        self._rows = scattered_rows(len(points))
        is_present = ~is_missing[self._rows] & (self._rows >= 0)[:, None]
        is_present = is_present.reshape(-1, PANEL, width).transpose(0, 2, 1)
        # Each column of a panel is followed by its mask: -1 for a cell that is present, and 0 for a missing one. Then
        # cell + mask * query is the gap, or 0 where the cell is missing.
        self._panels = aligned_empty((len(is_present), width, 2, PANEL), np.float32)
        self._panels[:, :, 0] = np.where(is_present, embedding.pack(filled, self._rows, PANEL, np.float32, n_jobs), 0)
        self._panels[:, :, 1] = np.where(is_present, np.float32(-1), np.float32(0))
        self.query_cost = 3 * scan_cost(len(points), width)

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        is_missing = np.isnan(queries)
        vectors, norms = self._embedding.queries(np.where(is_missing, self._embedding.centre, queries), np.float32)
        vectors[is_missing] = np.nan
        return vectors, self._embedding.margin(norms, np.float32)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances) / self._embedding.width

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        first, end = part.start // PANEL, math.ceil(part.stop / PANEL)
        rows = self._rows[first * PANEL : end * PANEL]
        spill = np.empty(PANEL, np.float32)
        scan_incomplete(self._panels[first:end], rows, np.ascontiguousarray(prepared), spill, found)
