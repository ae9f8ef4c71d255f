"""The coding of categories: which level a row has, and what that level does to the target."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import BoolArray, FloatArray, IntArray, Points, State
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Lexicon, Part, Supervision

_HASHED_WIDTH = 6  # A category that is not one-hot gets this many coordinates.
_MOST_ONE_HOT_SLOTS = 64  # Levels that are added beyond this many are hashed into the same coordinates.
_MOST_CACHED_LEVELS = 256
_FEWEST_LEVELS_WITH_EFFECTS = 4
_MOST_EFFECTS = 3


@dataclass(frozen=True, eq=False)
class CategoryCoding(Coding):
    """Every level is a unit vector. An unseen level has an axis of its own, so it is equally far from them all.

    A few levels are ``one_hot``, and many get a short vector from a hash of their label. A missing cell is a level too.

    The "effect" part puts levels with similar targets side by side, so that rare levels borrow from each other. A
    level's values are its effects, followed by its effects without the rows of each of so many ``folds``.
    """

    kind = "category"
    keys = ("columns", "levels", "one_hot", "folds")
    levels: Lexicon
    one_hot: bool
    folds: int = 0

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None, most_one_hot: int) -> Self:
        codes, labels = _labels(column)
        counts = np.bincount(codes, minlength=len(labels))
        effects: FloatArray = np.empty((len(labels), 0))
        folds = 0
        if supervision is not None and _FEWEST_LEVELS_WITH_EFFECTS <= len(labels) < len(codes):
            effects, folds = _level_effects(codes, len(labels), supervision), supervision.fold_count
        return cls((column.name,), Lexicon.of(labels, counts, effects), len(labels) <= most_one_hot, folds)

    @functools.cached_property
    def parts(self) -> list[Part]:
        width = 1 + (min(self.levels.capacity, _MOST_ONE_HOT_SLOTS) if self.one_hot else _HASHED_WIDTH)
        if not self._effect_count:
            return [Part("level", width, prior=1.0 if self.one_hot else 0.5)]
        level = Part("level", width, prior=0.6 if self.one_hot else 0.3)
        return [level, Part("effect", 2 * self._effect_count, prior=2.0, size=0.35)]

    def encode(self, table: Table, p: int) -> list[Points]:
        slot = self._slot_of_single_row(table)
        if slot is not None and self.levels.capacity <= _MOST_CACHED_LEVELS:
            if p not in self._cached_blocks:
                self._cached_blocks[p] = self._blocks_of_labels(self.levels.words(), p)
            return [block[slot : slot + 1] for block in self._cached_blocks[p]]
        codes, labels = _labels(table.columns[self.columns[0]])
        return [block[codes] for block in self._blocks_of_labels(labels, p)]

    def encode_left_out(self, table: Table, p: int, folds: IntArray) -> list[Points]:
        """As ``encode``, with the effects that each row's level has without the row's fold. -1 is no fold."""
        blocks = self.encode(table, p)
        if self._effect_count:
            codes, labels = _labels(table.columns[self.columns[0]])
            slots = self.levels.lookup(labels)[codes]
            rows = np.flatnonzero((slots >= 0) & (slots < self.levels.fitted) & (folds >= 0))
            by_fold = self.levels.values.reshape(self.levels.capacity, 1 + self.folds, -1)[:, 1:]
            blocks[1] = blocks[1].copy()
            blocks[1][rows] = _effect_vectors(by_fold[slots[rows], folds[rows]], p)
        return blocks

    @property
    def feature_levels(self) -> list[int]:
        return [1 + self.levels.fitted]

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        """One code for each row: 1 more than its level's slot, or 0 for a level that was not seen at fit."""
        slot = self._slot_of_single_row(table)
        if slot is not None:
            return [np.array([[slot + 1 if slot < self.levels.fitted else 0]])]
        codes, labels = _labels(table.columns[self.columns[0]])
        slots = self.levels.lookup(labels)
        return [np.where(slots < self.levels.fitted, slots + 1, 0)[codes, None]]

    def coordinate_names(self) -> list[list[str]]:
        names = super().coordinate_names()
        if self.one_hot:
            levels = ["(unseen)", *self.levels.words()][: len(names[0])]
            names[0] = [f"{self.columns[0]}={level}" for level in levels]
        return names

    def known(self, table: Table) -> BoolArray:
        codes, labels = _labels(table.columns[self.columns[0]])
        return super().known(table) & (self.levels.lookup(labels) >= 0)[codes]

    def counted(self, table: Table, sign: int) -> Self:
        codes, labels = _labels(table.columns[self.columns[0]])
        return replace(self, levels=self.levels.counted(labels, sign * np.bincount(codes)))

    def export(self) -> dict[str, Any]:
        return super().export() | {"levels": self.levels.export()}

    @classmethod
    def restore(cls, state: State) -> Self:
        levels = Lexicon.restore(state["levels"])
        if state["folds"] < 0 or levels.values.shape[1] % (1 + state["folds"]):
            raise ValueError("The effects of a column's levels do not match their folds.")
        return cls(state["columns"], levels, state["one_hot"], state["folds"])

    @property
    def _effect_count(self) -> int:
        return int(self.levels.values.shape[1]) // (1 + self.folds)

    @functools.cached_property
    def _cached_blocks(self) -> dict[int, list[Points]]:
        """For each order p, the blocks of all levels, from which a single row is encoded in microseconds."""
        return {}

    def _slot_of_single_row(self, table: Table) -> int | None:
        """A fast path for a table of one row: the slot of its cell, if that is spelled exactly as a level."""
        if table.rows != 1:
            return None
        cell = table.columns[self.columns[0]].values[0]
        label = "" if cell is None else cell
        return self.levels.slots[label] if label in self.levels else None

    def _blocks_of_labels(self, labels: list[str], p: int) -> list[Points]:
        slots, width = self.levels.lookup(labels), self.parts[0].width
        # An unseen level has the slot -1, so it is never hashed, and lands on axis 0.
        first_hashed_slot = width - 1 if self.one_hot else 0
        is_hashed = slots >= first_hashed_slot
        identities = np.zeros((len(labels), width))
        identities[~is_hashed, slots[~is_hashed] + 1] = 1
        identities[is_hashed, 1:] = _unit_vectors(_hashes(labels, is_hashed, width - 1) - 0.5, p)
        if not self._effect_count:
            return [identities]
        learned = self.levels.values[slots, : self._effect_count]
        effects = _effect_vectors(np.where(slots[:, None] >= 0, learned, np.nan), p)
        # A level added since fit has no known effect. It lies opposite the levels that have one, so it resembles none.
        is_added = (slots >= 0) & ~effects.any(axis=1)
        effects[is_added] = -_unit_vectors(_hashes(labels, is_added, effects.shape[1]), p)
        return [identities, effects]


def _labels(column: Column) -> tuple[IntArray, list[str]]:
    """Each row's position among the column's labels, where a missing cell has the empty label."""
    codes, labels = column.labels()
    if (codes < 0).any():
        return codes + 1, ["", *labels]
    return codes, labels


def _hashes(labels: Sequence[str], wanted: BoolArray, width: int) -> FloatArray:
    """For each wanted label, ``width`` numbers between 0 and 1 that depend on the label alone."""
    texts = (labels[at].encode(errors="replace") for at in np.flatnonzero(wanted).tolist())
    digests = b"".join(hashlib.shake_128(text).digest(2 * width) for text in texts)
    return (np.frombuffer(digests, dtype="<u2").reshape(-1, width) + 0.5) / 2**16


def _unit_vectors(vectors: FloatArray, p: int) -> FloatArray:
    return vectors / np.linalg.norm(vectors, ord=p, axis=1, keepdims=True)


def _effect_vectors(effects: FloatArray, p: int) -> FloatArray:
    """Effects between 0 and 1 become unit vectors, and unknown ones become the origin."""
    return np.nan_to_num(_unit_vectors(np.hstack([effects, 1 - effects]), p))


def _level_effects(codes: IntArray, levels: int, supervision: Supervision) -> FloatArray:
    """The levels' mean targets, shrunk by empirical Bayes and scaled to lie between 0 and 1.

    The columns hold the effects from all rows, and then those without each fold. Several classes are reduced to their
    main axes. If the levels differ no more than chance allows, there are no columns.
    """
    rows, weights, targets = len(codes), supervision.weights, sparse.csr_array(supervision.targets)
    members = sparse.csr_array((weights, (codes, np.arange(rows))), shape=(levels, rows))
    sizes = np.maximum(members.sum(axis=1), 1e-100)
    mean = weights @ targets / rows
    sums = members @ targets

    # A one-way analysis of variance says whether the levels differ, and how many rows the prior is worth.
    scatter = (sums.T @ (sums / sizes[:, None])).toarray() - rows * np.outer(mean, mean)
    total_squares = (weights @ targets**2).sum() - rows * mean @ mean
    between = np.trace(scatter) / (levels - 1)
    within = max(total_squares - np.trace(scatter), 0) / (rows - levels)
    # By chance alone, between / within is about 1, with a standard deviation of about sqrt(2 / (levels - 1)).
    largest_chance_ratio = 1 + 2 * np.sqrt(2 / (levels - 1))
    if between <= max(within * largest_chance_ratio, 1e-12):
        return np.empty((levels, 0))
    typical_size = (rows - sizes @ sizes / rows) / (levels - 1)
    prior_rows = max(within * typical_size / (between - within), 0.1)

    strengths, axes = np.linalg.eigh(scatter)
    axes = axes[:, strengths > 0.1 * strengths[-1]][:, ::-1][:, :_MOST_EFFECTS]
    projected = targets @ axes - mean @ axes
    effects = [members @ projected / (sizes + prior_rows)[:, None]]
    for fold in range(supervision.fold_count):
        is_kept = supervision.folds != fold
        kept_sizes = members @ is_kept.astype(np.float64)
        divisors = np.where(kept_sizes > 0, kept_sizes + prior_rows, np.nan)
        effects.append(members @ (projected * is_kept[:, None]) / divisors[:, None])
    middle = (effects[0].max(axis=0) + effects[0].min(axis=0)) / 2
    span = np.ptp(effects[0], axis=0).max()
    return np.hstack([np.clip((each - middle) / span + 0.5, 0, 1) for each in effects])
