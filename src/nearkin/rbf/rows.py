"""Training rows without repeats, in an order that depends only on their values and the seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.linear.solver import Block, row_blocks
from nearkin.rbf.sites import differs_from_previous, sort_rows


@dataclass(frozen=True)
class Rows:
    """Weighted rows of the caller's arrays, which are never copied whole.

    They are ordered by priority, weight / a uniform draw, so that the first few are a fair sample of the weight.
    """

    all_points: FloatArray
    all_targets: AnyArray
    encode: Callable[[AnyArray], FloatArray]  # Turns rows of ``all_targets`` into numbers of about unit size.
    positions: IntArray
    weights: FloatArray
    priorities: FloatArray

    @classmethod
    def as_given(
        cls, points: FloatArray, targets: AnyArray, weights: FloatArray, encode: Callable[[AnyArray], FloatArray]
    ) -> "Rows":
        """Every row in the caller's order, which suits streaming but not sampling."""
        return cls(points, targets, encode, np.arange(len(points)), weights, weights)

    @classmethod
    def distinct(
        cls,
        points: FloatArray,
        targets: AnyArray,
        weights: FloatArray,
        encode: Callable[[AnyArray], FloatArray],
        random: np.random.Generator,
    ) -> tuple["Rows", "Rows"]:
        """The distinct (point, target) pairs, and the distinct points, each with the weight of all its copies."""
        order, new_point = sort_rows(points, targets)

        def merge(firsts: BoolArray) -> Rows:
            totals = np.add.reduceat(weights[order], np.flatnonzero(firsts))
            priorities = totals / (1 - random.random(len(totals)))
            ranks = np.argsort(-priorities)
            return cls(points, targets, encode, order[firsts][ranks], totals[ranks], priorities[ranks])

        return merge(new_point | differs_from_previous(targets, order)), merge(new_point)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: slice | BoolArray) -> "Rows":
        weights, priorities = self.weights[which], self.priorities[which]
        return replace(self, positions=self.positions[which], weights=weights, priorities=priorities)

    @property
    def points(self) -> FloatArray:
        return self.all_points[self.positions].astype(np.float64, copy=False)

    @property
    def targets(self) -> FloatArray:
        return self.encode(self.all_targets[self.positions])

    def sample(self, count: int) -> "Rows":
        """The first rows, weighted to stand for all: Duffield, Lund and Thorup's priority sampling."""
        if count >= len(self):
            return self
        return replace(self[:count], weights=np.maximum(self.weights[:count], self.priorities[count]))

    def stream(self, features: Callable[[FloatArray], FloatArray], width: int) -> Iterator[Block]:
        """Blocks of features, targets and weights, sized for work on ``width`` numbers a row."""
        for rows in row_blocks(len(self), max(width, self.all_points.shape[1])):
            part = self[rows]
            yield features(part.points), part.targets, part.weights
