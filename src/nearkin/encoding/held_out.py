"""What a model that never saw them says of the fitted rows, so that they look no surer than a query."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, State


@dataclass(frozen=True, eq=False)
class HeldOutValues:
    """A row of ``values`` for each of the ascending ``digests``, which holds while ``counts`` has such a row stored."""

    digests: AnyArray
    counts: AnyArray
    values: AnyArray

    @classmethod
    def of(cls, digests: AnyArray, values: FloatArray) -> Self:
        distinct, firsts, counts = np.unique(digests, return_index=True, return_counts=True)
        return cls(distinct, counts.astype(np.int32), values[firsts].astype(np.float32))

    @property
    def outputs(self) -> int:
        return int(self.values.shape[1])

    def or_else(self, digests: AnyArray, predict: Callable[[IntArray | slice], FloatArray]) -> FloatArray:
        """The values of fitted rows, and what ``predict`` gives for the others."""
        known, places = self._places(digests)
        known, places = known[self.counts[places] > 0], places[self.counts[places] > 0]
        if not len(known):
            return predict(slice(None))
        values, new = np.empty((len(digests), self.outputs)), np.delete(np.arange(len(digests)), known)
        values[known], values[new] = self.values[places], predict(new)
        return values

    def counted(self, digests: AnyArray, sign: int) -> Self:
        """Once rows with these digests have been stored (+1) or removed (-1)."""
        if not len(places := self._places(digests)[1]):
            return self
        counts = self.counts.copy()
        np.add.at(counts, places, sign)
        return replace(self, counts=counts)

    def emptied(self) -> Self:
        return replace(self, digests=self.digests[:0], counts=self.counts[:0], values=self.values[:0])

    def export(self) -> dict[str, Any]:
        """Without the values of removed rows."""
        stored = self.counts > 0
        digests = self.digests[stored].view(np.int64)
        return {"digests": digests, "counts": self.counts[stored], "values": self.values[stored]}

    @classmethod
    def restore(cls, state: State) -> Self:
        digests, counts = np.array(state["digests"], np.int64).view(np.uint64), np.array(state["counts"], np.int32)
        values = np.array(state["values"], np.float32)
        if not (values.ndim == 2 and digests.shape == counts.shape == values.shape[:1] and np.isfinite(values).all()):
            raise ValueError("The held-out values do not match their rows.")
        return cls(digests, counts, values)

    def _places(self, digests: AnyArray) -> tuple[IntArray, IntArray]:
        """The rows that have a fitted row's digest, and the places of those digests."""
        places = np.searchsorted(self.digests, digests)
        known = np.flatnonzero(places < len(self.digests))
        known = known[self.digests[places[known]] == digests[known]]
        return known, places[known]
