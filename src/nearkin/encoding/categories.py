"""The coding of categories: which level a row has, and what that level does to the target."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import BoolArray, FloatArray, IntArray, Points
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Part
from nearkin.encoding.lexicon import Lexicon
from nearkin.encoding.supervision import Supervision

_CODE_WIDTH = 6
_MOST_SLOTS = 64
_MOST_REMEMBERED = 256
_FEWEST_LEVELS_WITH_EFFECTS = 4
_MOST_EFFECTS = 3


@dataclass(frozen=True, eq=False)
class CategoryCoding(Coding):
    """Every level is a unit vector, so that an unseen one, on an axis of its own, is equally far from them all.

    Few levels are ``one_hot``; many get a short code drawn from a digest of their label. The "effect" part sets
    levels with like targets side by side, so that rare levels borrow from each other. A missing cell is a level too.
    """

    kind = "category"
    keys = ("columns", "levels", "one_hot")
    levels: Lexicon
    one_hot: bool

    @classmethod
    def fit(
        cls, column: Column, supervision: Supervision | None, most_one_hot: int
    ) -> tuple["CategoryCoding", FloatArray]:
        """The coding, and each row's effects as they would be without the targets of its group."""
        codes, labels = _labels(column)
        counts = np.bincount(codes, minlength=len(labels))
        effects: FloatArray = np.empty((len(labels), 0))
        left_out: FloatArray = np.empty((len(codes), 0))
        if supervision is not None and _FEWEST_LEVELS_WITH_EFFECTS <= len(labels) < len(codes):
            effects, left_out = _effects(codes, len(labels), supervision)
        return cls((column.name,), Lexicon.of(labels, counts, effects), len(labels) <= most_one_hot), left_out

    @property
    def parts(self) -> list[Part]:
        effects = self.levels.values.shape[1]
        width = 1 + (min(self.levels.capacity, _MOST_SLOTS) if self.one_hot else _CODE_WIDTH)
        if not effects:
            return [Part("level", width, 1.0 if self.one_hot else 0.5, linear=self.levels.fitted <= 4)]
        return [Part("level", width, 0.6 if self.one_hot else 0.3), Part("effect", 2 * effects, 2.0, True, 0.35)]

    def encode(self, table: Table, p: int) -> list[Points]:
        column = table.columns[self.columns[0]]
        if table.rows == 1 and (slot := self._slot_of(column.values[0])) and self.levels.capacity <= _MOST_REMEMBERED:
            if p not in self._by_slot:
                self._by_slot[p] = self._blocks(np.arange(self.levels.capacity), self.levels.words(), p)
            return [block[slot - 1 : slot] for block in self._by_slot[p]]
        return self._blocks(*_labels(column), p)

    @functools.cached_property
    def _by_slot(self) -> dict[int, list[Points]]:
        """For each order p, the blocks of all levels, from which one record is encoded in microseconds."""
        return {}

    def _slot_of(self, cell: object) -> int:
        """One more than the slot of a cell that is spelled exactly as a level, or else 0."""
        label = "" if cell is None else cell
        return 1 + self.levels.slots[label] if isinstance(label, str) and label in self.levels else 0

    def _blocks(self, codes: IntArray, labels: list[str], p: int) -> list[Points]:
        slots, width = self.levels.lookup(labels), self.parts[0].width
        identities = np.zeros((len(labels), width))
        coded = slots >= (width - 1 if self.one_hot else 0)
        identities[~coded, slots[~coded] + 1] = 1
        identities[coded, 1:] = _unit(_digests(labels, coded, width - 1) - 0.5, p)
        if len(self.parts) == 1:
            return [identities[codes]]
        effects = self.effect_block(np.where(slots[:, None] >= 0, self.levels.values[slots], np.nan), p)
        # A level added since fit has no known effect: it goes opposite those that have, and so resembles none.
        added = (slots >= 0) & ~effects.any(axis=1)
        effects[added] = -_unit(_digests(labels, added, effects.shape[1]), p)
        return [identities[codes], effects[codes]]

    @property
    def feature_levels(self) -> list[int]:
        return [1 + self.levels.fitted]

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        """One code: 0 for the levels that trees have not seen."""
        if (
            table.rows == 1
            and 0 < (code := self._slot_of(table.columns[self.columns[0]].values[0])) <= self.levels.fitted
        ):
            return [np.array([[code]])]
        codes, labels = _labels(table.columns[self.columns[0]])
        slots = self.levels.lookup(labels)
        return [np.where(slots < self.levels.fitted, slots + 1, 0)[codes, None]]

    @staticmethod
    def effect_block(effects: FloatArray, p: int) -> FloatArray:
        """Effects between 0 and 1 as unit vectors, and unknown ones as the origin."""
        return np.nan_to_num(_unit(np.hstack([effects, 1 - effects]), p))

    def coordinate_names(self) -> list[list[str]]:
        names = super().coordinate_names()
        if self.one_hot:
            names[0] = [f"{self.columns[0]}={level}" for level in ["(unseen)", *self.levels.words()][: len(names[0])]]
        return names

    def known(self, table: Table) -> BoolArray:
        codes, labels = _labels(table.columns[self.columns[0]])
        return super().known(table) & (self.levels.lookup(labels) >= 0)[codes]

    def counted(self, table: Table, sign: int) -> "CategoryCoding":
        codes, labels = _labels(table.columns[self.columns[0]])
        return replace(self, levels=self.levels.counted(labels, sign * np.bincount(codes)))

    def state(self) -> dict[str, Any]:
        return super().state() | {"levels": self.levels.state()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "CategoryCoding":
        return cls(state["columns"], Lexicon.restored(state["levels"]), state["one_hot"])


def _labels(column: Column) -> tuple[IntArray, list[str]]:
    codes, labels = column.labels()
    return (codes + 1, ["", *labels]) if (codes < 0).any() else (codes, labels)


def _digests(labels: Sequence[str], wanted: BoolArray, width: int) -> FloatArray:
    """Numbers in (0, 1) that depend on the label alone."""
    texts = (labels[at].encode(errors="replace") for at in np.flatnonzero(wanted).tolist())
    digests = b"".join(hashlib.shake_128(text).digest(2 * width) for text in texts)
    return (np.frombuffer(digests, dtype="<u2").reshape(-1, width) + 0.5) / 2**16


def _unit(vectors: FloatArray, p: int) -> FloatArray:
    return vectors / np.linalg.norm(vectors, ord=p, axis=1, keepdims=True)


def _effects(codes: IntArray, levels: int, supervision: Supervision) -> tuple[FloatArray, FloatArray]:
    """The levels' mean targets, shrunk by empirical Bayes and scaled to [0, 1]: by level, and leaving out each group.

    Several classes are reduced to their main axes. Levels that differ no more than chance allows get no effects.
    """
    rows, weights, targets = len(codes), supervision.weights, sparse.csr_array(supervision.targets)
    members = sparse.csr_array((weights, (codes, np.arange(rows))), shape=(levels, rows))
    counts, mean, sums = np.maximum(members.sum(axis=1), 1e-100), weights @ targets / rows, members @ targets
    scatter = (sums.T @ (sums / counts[:, None])).toarray() - rows * np.outer(mean, mean)
    between = np.trace(scatter) / (levels - 1)
    within = max((weights @ targets**2).sum() - rows * mean @ mean - np.trace(scatter), 0) / (rows - levels)
    if between <= max(within * (1 + 2 * np.sqrt(2 / (levels - 1))), 1e-12):
        return np.empty((levels, 0)), np.empty((rows, 0))
    typical_count = (rows - counts @ counts / rows) / (levels - 1)
    prior_rows = max(within * typical_count / (between - within), 0.1)

    strengths, axes = np.linalg.eigh(scatter)
    axes = axes[:, strengths > 0.1 * strengths[-1]][:, ::-1][:, :_MOST_EFFECTS]
    own = targets @ axes - mean @ axes
    totals = members @ own
    effects = totals / (counts + prior_rows)[:, None]
    # A cell holds the rows of one group that have one level.
    cells = np.unique(supervision.groups * levels + codes, return_inverse=True)[1]
    of_cells = sparse.csr_array((weights, (cells, np.arange(rows))))
    others = counts[codes] - of_cells.sum(axis=1)[cells]
    left_out = (totals[codes] - (of_cells @ own)[cells]) / np.where(others > 1e-9, others + prior_rows, np.nan)[:, None]
    middle, span = (effects.max(axis=0) + effects.min(axis=0)) / 2, np.ptp(effects, axis=0).max()
    return (effects - middle) / span + 0.5, np.clip((left_out - middle) / span + 0.5, 0, 1)
