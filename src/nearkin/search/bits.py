"""Hamming and Jaccard distances on packed bits."""

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.bits import BIT_PANEL, scan_bits
from nearkin._compiled.search.candidates import Candidates
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Request
from nearkin.search.screen import Margin, ScreenedIndex
from nearkin.search.threads import blocks

_CELLS_AT_ONCE = 2**22


class BitScan(ScreenedIndex):
    """Counts 64 columns per instruction."""

    row_step = BIT_PANEL
    largest_block = 256

    def __init__(self, points: AnyArray, metric: Metric) -> None:
        super().__init__(points, metric)
        self._jaccard = metric.name == "jaccard"
        padding = np.zeros((-len(points) % BIT_PANEL, -(-points.shape[1] // 64)), np.uint64)
        words = np.concatenate([*(_pack(points[span]) for span in _spans(points)), padding])
        self._panels = np.ascontiguousarray(words.reshape(-1, BIT_PANEL, words.shape[1]).transpose(0, 2, 1))
        self._sizes = _sizes(words).astype(np.float32)
        self._sizes[len(points) :] = np.nan
        self.query_cost = (words.size + len(points)) / 3

    @staticmethod
    def serves(points: AnyArray, metric: Metric) -> bool:
        if metric.weights is not None or metric.name not in ("hamming", "jaccard"):
            return False
        return metric.name == "jaccard" or all(_is_binary(points[span]).all() for span in _spans(points))

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        # Under Hamming, a value other than 0 and 1 differs from every row, whatever its bit says.
        doubtful = np.zeros(len(queries)) if self._jaccard else (~_is_binary(queries)).sum(axis=1)
        return _pack(queries), Margin(np.zeros(len(queries)), doubtful + 1e-12, 2.0**-21)

    def scores(self, distances: FloatArray) -> FloatArray:
        return distances if self._jaccard else distances * self.points.shape[1]

    def collect(self, prepared: IntArray, request: Request, part: slice, found: Candidates) -> None:
        panels = self._panels[part.start // BIT_PANEL : -(-part.stop // BIT_PANEL)]
        scan_bits(self._jaccard, panels, self._sizes[part.start :], part.start, prepared, _sizes(prepared), found)


def _sizes(words: IntArray) -> IntArray:
    return np.bitwise_count(words).sum(axis=1, dtype=np.int64)


def _spans(points: AnyArray) -> list[slice]:
    return blocks(len(points), _CELLS_AT_ONCE // points.shape[1])


def _is_binary(values: AnyArray) -> AnyArray:
    return (values == 0) | (values == 1)


def _pack(values: AnyArray) -> IntArray:
    packed = np.packbits(values != 0, axis=1)
    padded = np.zeros((len(packed), -(-packed.shape[1] // 8) * 8), np.uint8)
    padded[:, : packed.shape[1]] = packed
    return padded.view(np.uint64)
