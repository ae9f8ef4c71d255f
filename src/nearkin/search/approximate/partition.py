"""Cells by k-means, and the rows' codes within them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.codes import CODE_PANEL, CODE_TILE, CodePanels, Tile, encode, nearest_centres, pack_words
from nearkin.search.approximate.projection import Matrix, Projection
from nearkin.search.embedding import aligned_empty
from nearkin.search.threads import blocks, run

_ROWS_PER_TASK = 2048
_PANELS_PER_TASK = 2048


class Codes(NamedTuple):
    """For each row its cell, and the fields of ``CodePanels``."""

    homes: IntArray
    words: IntArray
    steps: FloatArray
    bases: FloatArray

    @classmethod
    def empty(cls, rows: int, width: int) -> "Codes":
        numbers = (np.empty(rows, np.float32) for _ in range(2))
        return cls(np.zeros(rows, np.int32), np.empty((rows, width // 8), np.int32), *numbers)

    def of_rows(self, rows: IntArray) -> "Codes":
        homes = np.where(rows < 0, np.int32(-1), self.homes[rows])
        return Codes(homes, self.words.take(rows, axis=0), self.steps[rows], self.bases[rows])

    def with_rows(self, rows: IntArray, codes: "Codes") -> "Codes":
        joined = Codes(*(each.copy() for each in self))
        for whole, part in zip(joined, codes, strict=True):
            whole[rows] = part
        return joined

    def write(self, span: slice, vectors: FloatArray, centres: FloatArray) -> None:
        """Code some rows, whose cells are set."""
        digits = np.empty(vectors.shape[1], np.int8)
        encode(vectors, centres, self.homes[span], digits, self.words[span], self.steps[span], self.bases[span])

    def in_panels(self, rows: IntArray, n_jobs: int | None) -> CodePanels:
        """The codes of ``rows``, in that order. Row -1 pads."""
        words = aligned_empty((len(rows) // CODE_PANEL, self.words.shape[1], CODE_PANEL), np.int32)

        def fill(span: slice) -> None:
            pack_words(self.words, rows[span.start * CODE_PANEL : span.stop * CODE_PANEL], words[span])

        run(fill, blocks(len(words), _PANELS_PER_TASK), n_jobs)
        return CodePanels(words, self.steps[rows], np.where(rows < 0, np.float32(np.nan), self.bases[rows]))


def new_tile(width: int, panels: int) -> Tile:
    """Room to estimate the distances to this many panels at a time."""
    offsets, terms = np.zeros((CODE_TILE, width), np.int8), np.zeros((CODE_TILE, 3), np.float32)
    return Tile(np.empty(CODE_TILE, np.int64), offsets, terms, np.empty((CODE_TILE, panels * CODE_PANEL), np.float32))


@dataclass(frozen=True, eq=False)
class Partition:
    """A row belongs to the cell whose centre is nearest its vector."""

    projection: Projection
    centres: FloatArray

    def homes(self, vectors: FloatArray, n_jobs: int | None = 1) -> IntArray:
        """The cell of each vector."""
        homes, width, coded = np.empty(len(vectors), np.int32), vectors.shape[1], self._coded_centres

        def assign(span: slice) -> None:
            origin, tile = np.zeros((1, width), np.float32), new_tile(width, len(coded.words))
            nearest_centres(vectors[span], self.centres, origin, coded, tile, homes[span])

        run(assign, blocks(len(vectors), _ROWS_PER_TASK, n_jobs), n_jobs)
        return homes

    def codes(self, points: AnyArray, n_jobs: int | None) -> Codes:
        codes = Codes.empty(len(points), self.centres.shape[1])

        def fill(span: slice) -> None:
            vectors, rest = self.projection.of_rows(points[span])
            codes.homes[span] = self.homes(vectors)
            codes.write(span, vectors, self.centres)
            codes.bases[span] += rest

        run(fill, blocks(len(points), _ROWS_PER_TASK), n_jobs)
        return codes

    @cached_property
    def remoteness(self) -> Matrix:
        """Takes queries' vectors to a number per cell, which is lower where their neighbours are likelier to lie."""
        by_product = self.projection.metric.name == "inner_product"
        return Matrix(-2 * self.centres.T, 0.0 if by_product else np.vecdot(self.centres, self.centres))

    @property
    def floor(self) -> float:
        """The least squared distance that a rise in remoteness is set against; for products, the query's length."""
        return 1.0 if self.projection.metric.name == "inner_product" else 1e-6

    def improved(
        self, sample: FloatArray, by_direction: bool, random: np.random.Generator, n_jobs: int | None
    ) -> "Partition":
        """One step of k-means. ``by_direction`` gives all the centres one length, as spherical k-means does."""
        count, homes = len(self.centres), self.homes(sample, n_jobs)
        sizes = np.bincount(homes, minlength=count)
        shares = (1 / sizes[homes]).astype(np.float32)
        centres = sparse.csc_array((shares, homes, np.arange(len(sample) + 1)), (count, len(sample))) @ sample
        # A centre with hardly any rows moves beside that of a crowded cell, to split it.
        starved, crowding = np.flatnonzero(8 * sizes * count <= len(sample)), sizes[homes] ** 2.0
        movers = random.choice(len(sample), len(starved), replace=False, p=crowding / crowding.sum())
        centres[starved] = 0.9 * centres[homes[movers]] + 0.1 * sample[movers]
        if by_direction:
            lengths = np.linalg.norm(centres, axis=1, keepdims=True)
            centres *= np.median(lengths) / np.maximum(lengths, 1e-20)
        return Partition(self.projection, centres)

    @cached_property
    def _coded_centres(self) -> CodePanels:
        count, width = self.centres.shape
        codes, rows = Codes.empty(count, width), np.arange(-(-count // CODE_PANEL) * CODE_PANEL, dtype=np.int32)
        codes.write(slice(None), self.centres, np.zeros((1, width), np.float32))
        rows[count:] = -1
        return codes.in_panels(rows, 1)
