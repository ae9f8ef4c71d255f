"""A first guess at each row's target, which joins its coordinates so that neighbours agree in what matters."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, State
from nearkin.learn.neighbors.copies import row_digests
from nearkin.tables.encoding.trees import Trees


class Features(NamedTuple):
    """For each feature, the attribute that it comes from, and the number of its codes or else 0 for a quantity."""

    owners: IntArray
    levels: IntArray


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores rows by ``trees`` over the features of the ``used`` attributes, which move the scores by ``importance``.

    Trees know their training rows too well, and those would look surer than any query. So a fitted row, and any row
    with the same features, has the score of trees that never saw it: the ``held_out`` score of its digest among the
    ascending ``digests``, for as long as ``counts`` says that such a row is stored.
    """

    trees: Trees
    used: BoolArray
    importance: FloatArray
    digests: AnyArray
    counts: AnyArray
    held_out: AnyArray

    @property
    def outputs(self) -> int:
        return int(self.held_out.shape[1])

    def scores(self, features: AnyArray) -> FloatArray:
        known, places = self._places(features)
        known, places = known[self.counts[places] > 0], places[self.counts[places] > 0]
        if not len(known):
            return self.trees.scores(features, self.outputs, None)
        scores, new = np.empty((len(features), self.outputs)), np.delete(np.arange(len(features)), known)
        scores[known], scores[new] = self.held_out[places], self.trees.scores(features[new], self.outputs, None)
        return scores

    def counted(self, features: AnyArray, sign: int) -> Self:
        """The scorer once rows with these features have been stored (+1) or removed (-1)."""
        if not len(places := self._places(features)[1]):
            return self
        counts = self.counts.copy()
        np.add.at(counts, places, sign)
        return replace(self, counts=counts)

    def forgetting(self) -> Self:
        """The scorer for which every row is new."""
        return replace(self, digests=self.digests[:0], counts=self.counts[:0], held_out=self.held_out[:0])

    def export(self) -> dict[str, Any]:
        """Without the scores of removed rows."""
        stored = self.counts > 0
        return {
            "trees": self.trees.export(),
            "used": self.used,
            "importance": self.importance,
            "digests": self.digests[stored].view(np.int64),
            "counts": self.counts[stored],
            "held_out": self.held_out[stored],
        }

    @classmethod
    def restore(cls, state: State, features: Features) -> Self:
        digests, counts = np.array(state["digests"], np.int64).view(np.uint64), np.array(state["counts"], np.int32)
        held_out, importance = np.array(state["held_out"], np.float32), np.array(state["importance"], np.float64)
        used, fits = np.array(state["used"], bool), held_out.ndim == 2 and np.isfinite(held_out).all()
        if not (fits and digests.shape == counts.shape == held_out.shape[:1] and importance.shape == used.shape):
            raise ValueError("The scores do not match the rows and columns.")
        trees = Trees.restore(state["trees"], features.levels, held_out.shape[1])
        return cls(trees, used, importance, digests, counts, held_out)

    def _places(self, features: AnyArray) -> tuple[IntArray, IntArray]:
        """The rows that have a fitted row's features, and the places of their digests."""
        digests = row_digests(features)
        places = np.searchsorted(self.digests, digests)
        known = np.flatnonzero(places < len(self.digests))
        known = known[self.digests[places[known]] == digests[known]]
        return known, places[known]
