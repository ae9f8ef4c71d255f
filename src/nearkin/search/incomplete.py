"""The index for ``nan_euclidean``."""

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

_FEWEST_ROWS = 256


class IncompleteScan(ScreenedIndex):
    """Screens by the mean squared gap, which is the squared distance over the width.

    The Euclidean margin holds: over any columns, the root mean square of a query is at most its length.
    """

    row_step = PANEL
    smallest_block = 16
    largest_block = 256

    @staticmethod
    def serves(points: AnyArray, metric: Metric) -> bool:
        return metric.name == "nan_euclidean" and len(points) >= _FEWEST_ROWS and points.shape[1] < 2**19

    def __init__(self, points: AnyArray, metric: Metric, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        missing, width = np.isnan(points), points.shape[1]
        # Any value of its column may stand in a missing cell while the centre and the scale are chosen.
        stand_ins = np.nan_to_num(points[missing.argmin(axis=0), np.arange(width)])
        filled = np.where(missing, stand_ins, points)
        embedding = embed(filled, Metric("minkowski"), n_jobs)
        assert embedding is not None
        self._embedding, self._rows = embedding, scattered_rows(len(points))
        present = (~missing[self._rows] & (self._rows >= 0)[:, None]).reshape(-1, PANEL, width).transpose(0, 2, 1)
        self._panels = aligned_empty((len(present), width, 2, PANEL), np.float32)
        self._panels[:, :, 0] = np.where(present, embedding.pack(filled, self._rows, PANEL, np.float32, n_jobs), 0)
        self._panels[:, :, 1] = np.where(present, np.float32(-1), np.float32(0))
        self.query_cost = 3 * scan_cost(len(points), width)

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        missing = np.isnan(queries)
        vectors, norms = self._embedding.queries(np.where(missing, self._embedding.centre, queries), np.float32)
        vectors[missing] = np.nan
        return vectors, self._embedding.margin(norms, np.float32)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances) / self._embedding.width

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        first, end = part.start // PANEL, -(-part.stop // PANEL)
        rows, spill = self._rows[first * PANEL : end * PANEL], np.empty(PANEL, np.float32)
        scan_incomplete(self._panels[first:end], rows, np.ascontiguousarray(prepared), spill, found)
