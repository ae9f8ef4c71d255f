"""The index for ``nan_euclidean``, which measures two rows on the columns that both have."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.incomplete import scan_incomplete
from nearkin._compiled.search.scan import PANEL
from nearkin.search.embedding import aligned_empty, embed
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Request
from nearkin.search.scan import scan_cost, scattered_rows
from nearkin.search.screen import Margin, ScreenedIndex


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
        # Each column of a panel is followed by its mask, which is -1 for a cell that is present.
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
