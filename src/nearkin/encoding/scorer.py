"""A first guess at each row's target, which joins its coordinates so that neighbours agree in what matters."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, State
from nearkin.base.copies import row_digests
from nearkin.encoding.held_out import HeldOutValues
from nearkin.encoding.trees import Trees


class Features(NamedTuple):
    """For each feature, the attribute that it comes from, and the number of its codes or else 0 for a quantity."""

    owners: IntArray
    levels: IntArray


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores rows by ``trees`` over the features of the ``used`` attributes, which move the scores by ``importance``.

    Trees know their training rows too well. So a fitted row, and any with the same features, has a ``held_out`` score.
    """

    trees: Trees
    used: BoolArray
    importance: FloatArray
    held_out: HeldOutValues

    @property
    def outputs(self) -> int:
        return self.held_out.outputs

    def scores(self, features: AnyArray) -> FloatArray:
        digests = row_digests(features)
        return self.held_out.or_else(digests, lambda rows: self.trees.scores(features[rows], self.outputs, None))

    def counted(self, features: AnyArray, sign: int) -> Self:
        """The scorer once rows with these features have been stored (+1) or removed (-1)."""
        return replace(self, held_out=self.held_out.counted(row_digests(features), sign))

    def forgetting(self) -> Self:
        """The scorer for which every row is new."""
        return replace(self, held_out=self.held_out.emptied())

    def export(self) -> dict[str, Any]:
        parts = {"trees": self.trees.export(), "held_out": self.held_out.export()}
        return parts | {"used": self.used, "importance": self.importance}

    @classmethod
    def restore(cls, state: State, features: Features) -> Self:
        used, importance = np.array(state["used"], bool), np.array(state["importance"], np.float64)
        if importance.shape != used.shape:
            raise ValueError("The scores do not match the columns.")
        held_out = HeldOutValues.restore(state["held_out"])
        return cls(Trees.restore(state["trees"], features.levels, held_out.outputs), used, importance, held_out)
