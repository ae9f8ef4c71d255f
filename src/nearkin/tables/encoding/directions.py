"""The coding of a column of vectors, such as sentence embeddings, which are compared by cosine."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from nearkin._arrays import FloatArray, Points
from nearkin.tables.columns.column import Column
from nearkin.tables.columns.table import Table
from nearkin.tables.encoding.coding import Coding, Part
from nearkin.tables.encoding.supervision import Supervision

# Trees find little in single coordinates of longer vectors, and would be slowed by them.
_WIDEST_FOR_TREES = 32
_FEWEST_GROUPS = 2


@dataclass(frozen=True, eq=False)
class VectorCoding(Coding):
    """The "direction" is the vector at length one, or the origin if it has none. The "effect" is linear in that."""

    kind = "vector"
    keys: ClassVar = ("columns", "coefficients", "intercepts")
    coefficients: FloatArray
    intercepts: FloatArray

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None) -> tuple[Self, FloatArray]:
        """The coding, and each row's effects as they would be without the targets of its fold."""
        rows, width = column.values.shape
        if supervision is None or supervision.groups.max() < _FEWEST_GROUPS:
            return cls((column.name,), np.empty((width, 0)), np.empty(0)), np.empty((rows, 0))
        coefficients, intercepts, left_out = supervision.linear_effects(_directions(column.values).astype(np.float32))
        return cls((column.name,), coefficients, intercepts), left_out

    @property
    def parts(self) -> list[Part]:
        width, effects = self.coefficients.shape
        return [Part("direction", width, 1.5)] + [Part("effect", effects)] * (effects > 0)

    def encode(self, table: Table, p: int) -> list[Points]:
        column, width = table.columns[self.columns[0]], len(self.coefficients)
        if column.missing.all():
            directions = np.zeros((table.rows, width))
        elif (directions := _directions(column.values)).shape[1] != width:
            raise ValueError(f"Column {column.name!r} holds vectors of {width} numbers; got {directions.shape[1]}.")
        # Unlike a matrix product, einsum rounds a row alike in every batch.
        effects = np.einsum("ij,kj->ik", directions, np.ascontiguousarray(self.coefficients.T)) + self.intercepts
        return [directions, effects][: len(self.parts)]

    @property
    def feature_levels(self) -> list[int]:
        width, effects = self.coefficients.shape
        return [0] * (effects + width * (width <= _WIDEST_FOR_TREES))

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return blocks[len(self.coefficients) > _WIDEST_FOR_TREES :]


def _directions(vectors: FloatArray) -> FloatArray:
    vectors = np.nan_to_num(vectors.astype(np.float64), copy=False)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(lengths > 0, lengths, 1.0)[:, None]
    return vectors
