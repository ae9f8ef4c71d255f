"""The coding of a column of vectors, such as sentence embeddings, which are compared by cosine."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import FloatArray, Points, State
from nearkin.base.copies import row_digests
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Part
from nearkin.encoding.supervision import LinearEffects, Supervision

# Trees find little in single coordinates of longer vectors, and would be slowed by them.
_WIDEST_FOR_TREES = 32


@dataclass(frozen=True, eq=False)
class VectorCoding(Coding):
    """The "direction" is the vector at length one, or the origin if it has none. The "effect" is linear in that."""

    kind = "vector"
    keys = ("columns", "slopes", "effects")
    slopes: FloatArray
    effects: LinearEffects | None = None

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None) -> Self:
        learned = supervision and supervision.linear_effects(_directions(column.values), row_digests(column.values))
        return cls((column.name,), *(learned or (np.empty((column.values.shape[1], 0)), None)))

    @property
    def parts(self) -> list[Part]:
        width, effects = self.slopes.shape
        return [Part("direction", width, 1.5)] + [Part("effect", effects)] * (effects > 0)

    def encode(self, table: Table, p: int) -> list[Points]:
        directions = _directions(cells := self._cells(table))
        if self.effects is None:
            return [directions]
        # Unlike a matrix product, einsum rounds a row alike in every batch.
        products = np.einsum("ij,kj->ik", directions, np.ascontiguousarray(self.slopes.T))
        return [directions, self.effects.of(row_digests(cells), products)]

    @property
    def feature_levels(self) -> list[int]:
        width, effects = self.slopes.shape
        return [0] * (effects + width * (width <= _WIDEST_FOR_TREES))

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return blocks[len(self.slopes) > _WIDEST_FOR_TREES :]

    def counted(self, table: Table, sign: int) -> Self:
        return replace(self, effects=self.effects and self.effects.counted(row_digests(self._cells(table)), sign))

    def state(self) -> dict[str, Any]:
        return super().state() | {"effects": self.effects and self.effects.export()}

    @classmethod
    def restored(cls, state: State) -> Self:
        slopes = np.array(state["slopes"], np.float64)
        return cls(state["columns"], slopes, LinearEffects.restore(state["effects"], slopes.shape[1]))

    def _cells(self, table: Table) -> FloatArray:
        column, width = table.columns[self.columns[0]], len(self.slopes)
        if column.missing.all():
            return np.full((table.rows, width), np.nan)
        if (given := column.values.shape[1]) != width:
            raise ValueError(f"Column {column.name!r} holds vectors of {width} numbers; got {given}.")
        return column.values


def _directions(vectors: FloatArray) -> FloatArray:
    vectors = np.nan_to_num(vectors.astype(np.float64), copy=False)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(lengths > 0, lengths, 1.0)[:, None]
    return vectors
