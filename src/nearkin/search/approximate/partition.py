"""Divide the vectors into cells by k-means, and code each row within its cell."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.codes import REST, TERMS, Matrix, encode, nearest_centres
from nearkin.search.approximate.projection import Projection, padded, rounded_matrix
from nearkin.search.threads import blocks, run

_ROWS_PER_TASK = 2048


class Codes(NamedTuple):
    """Each row's cell, which is -1 if the row has no code yet, and its record of terms and digits."""

    cells: IntArray
    records: FloatArray

    @classmethod
    def empty(cls, rows: int, width: int) -> "Codes":
        return cls(np.full(rows, -1, np.int32), np.zeros((rows, record_length(width)), np.float32))

    def of_rows(self, rows: IntArray) -> "Codes":
        """Copy the codes of some rows. Row -1 gets none."""
        codes = Codes(self.cells[rows], self.records.take(rows, axis=0))
        codes.cells[rows < 0] = -1
        codes.records[rows < 0] = 0
        return codes


def record_length(width: int) -> int:
    """Count the 32-bit words of a record, each of which holds a term or eight digits."""
    return TERMS + width // 8


@dataclass(frozen=True, eq=False)
class Partition:
    """A row belongs to the cell whose centre is nearest its vector."""

    projection: Projection
    centres: FloatArray

    @cached_property
    def matrix(self) -> Matrix:
        return rounded_matrix(self.centres.T)

    @cached_property
    def centre_squares(self) -> FloatArray:
        """The squared length of each centre. Those that pad the matrix have NaN, and so are nearest to nothing."""
        squares = np.full(padded(len(self.centres)), np.nan, np.float32)
        squares[: len(self.centres)] = np.vecdot(self.centres, self.centres)
        return squares

    @cached_property
    def order_starts(self) -> FloatArray:
        """A query walks the cells by rising ``order_starts - 2 * query.centre``: by distance, or else by product."""
        return self.centre_squares * np.float32(0) if self.projection.is_product else self.centre_squares

    def cells_of(self, vectors: FloatArray, n_jobs: int | None = 1) -> IntArray:
        cells = np.zeros(len(vectors), np.int32)
        matrix, squares = self.matrix, self.centre_squares

        def assign(span: slice) -> None:
            nearest_centres(vectors[span], matrix, squares, cells[span])

        run(assign, blocks(len(vectors), _ROWS_PER_TASK, n_jobs), n_jobs)
        return cells

    def write_codes(self, points: AnyArray, rows: IntArray, codes: Codes, n_jobs: int | None) -> None:
        """Code some ascending rows of ``points``, into the same rows of ``codes``."""
        width = self.centres.shape[1]

        def write(span: slice) -> None:
            some = rows[span]
            is_a_run = some[-1] - some[0] == len(some) - 1
            projected = self.projection.of_rows(points[some[0] : some[-1] + 1] if is_a_run else points[some])
            cells, records = self.cells_of(projected.vectors), Codes.empty(len(some), width).records
            extras, digits = self.projection.extras(projected), np.empty(width, np.float32)
            encode(projected.vectors, self.centres, cells, extras, digits, records, records.view(np.int8))
            records[:, REST] = np.sqrt(projected.rest_squares)
            codes.cells[some], codes.records[some] = cells, records

        run(write, blocks(len(rows), _ROWS_PER_TASK, n_jobs, _ROWS_PER_TASK // 8), n_jobs)

    def improved(
        self, sample: FloatArray, is_spherical: bool, random: np.random.Generator, n_jobs: int | None
    ) -> "Partition":
        """Take one step of k-means. The spherical kind gives all the centres one length."""
        count, cells = len(self.centres), self.cells_of(sample, n_jobs)
        sizes = np.bincount(cells, minlength=count)
        shares = (1 / sizes[cells]).astype(np.float32)
        centres = sparse.csc_array((shares, cells, np.arange(len(sample) + 1)), (count, len(sample))) @ sample
        # A centre with under an eighth of the usual rows moves beside that of a crowded cell, to split it.
        starved = np.flatnonzero(8 * sizes * count <= len(sample))
        crowding = sizes[cells] ** 2.0
        guides = random.choice(len(sample), len(starved), replace=False, p=crowding / crowding.sum())
        centres[starved] = 0.9 * centres[cells[guides]] + 0.1 * sample[guides]
        if is_spherical:
            lengths = np.linalg.norm(centres, axis=1, keepdims=True)
            centres *= np.median(lengths) / np.maximum(lengths, 1e-20)
        return Partition(self.projection, centres)
