"""The codings of free text and of embeddings. Both become unit vectors, whose distances order rows as cosines do."""

import functools
import hashlib
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points, State
from nearkin.base.copies import joined_labels, row_digests
from nearkin.base.held_out import fold_labels
from nearkin.data.inference import UNSPACED
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Lexicon, Part, Supervision
from nearkin.search.threads import run

_TERM = re.compile(f"[{UNSPACED}$£€¥%]|[^\\W{UNSPACED}]+")
_UNKNOWN_AXIS, _EMPTY_AXIS, _FIRST_TERM_AXIS = range(3)
# Any two texts lie within √2 of each other, so at this length an empty text is the farthest of all.
_EMPTY_LENGTH = 1.25
# When a text stands beside other columns, a coordinate for each term makes each query visit every row. A table with
# more rows than this therefore describes its texts by a few topics, which are the main axes of the tf-idf vectors.
_MOST_SPARSE_ROWS = 2000
_TOPICS = 8
_MOST_ROWS_FOR_TOPICS = 20_000
# The single coordinates of a longer vector would slow the first guess, and tell it little.
_WIDEST_FEATURE_VECTOR = 32

_MOST_EFFECTS = 100
_RIDGE_FOLDS = 5
_FEWEST_GROUPS = 50  # With fewer independent rows, a text or a vector gets no effects.
_MOST_ROWS_OF_RARE_VALUE = 10
_MOST_RIDGE_ROWS = 100_000
_RIDGE = 1.0  # On rows of length one, this is about as strong as a linear SVM's usual penalty.


@dataclass(frozen=True, eq=False)
class LinearEffects:
    """What a text or a vector does to the target, by a regression whose slopes its coding keeps.

    A regression knows its own rows too well. So each value seen at fit has ``held_out`` effects, from a regression that
    never saw it. They are listed by ascending ``digests``, and they hold while ``counts`` has such a row stored.
    """

    intercepts: FloatArray
    digests: AnyArray
    counts: AnyArray
    held_out: AnyArray

    @classmethod
    def of(cls, intercepts: FloatArray, digests: AnyArray, held_out: FloatArray) -> Self:
        distinct, firsts, counts = np.unique(digests, return_index=True, return_counts=True)
        return cls(intercepts, distinct, counts.astype(np.int32), held_out[firsts].astype(np.float32))

    def of_rows(self, digests: AnyArray, products: FloatArray) -> FloatArray:
        """The effects of rows that have these digests and these products with the slopes."""
        effects = products + self.intercepts
        rows, places = self._find(digests)
        is_stored = self.counts[places] > 0
        effects[rows[is_stored]] = self.held_out[places[is_stored]]
        return effects

    def counted(self, digests: AnyArray, sign: int) -> Self:
        """The effects once rows with these digests have been stored (+1) or removed (-1)."""
        _, places = self._find(digests)
        if not len(places):
            return self
        counts = self.counts.copy()
        np.add.at(counts, places, sign)
        return replace(self, counts=counts)

    def export(self) -> dict[str, Any]:
        """The state, without the held-out effects of removed rows."""
        is_stored = self.counts > 0
        held_out = {
            "digests": self.digests[is_stored].view(np.int64),
            "counts": self.counts[is_stored],
            "values": self.held_out[is_stored],
        }
        return {"intercepts": self.intercepts, "held_out": held_out}

    @classmethod
    def restore(cls, state: State | None, outputs: int) -> Self | None:
        if state is None:
            return None
        intercepts = np.array(state["intercepts"], np.float64)
        digests = np.array(state["held_out"]["digests"], np.int64).view(np.uint64)
        counts = np.array(state["held_out"]["counts"], np.int32)
        held_out = np.array(state["held_out"]["values"], np.float32)
        shapes = intercepts.shape, digests.shape, counts.shape, held_out.shape
        if shapes != ((outputs,), (digests.size,), (digests.size,), (digests.size, outputs)):
            raise ValueError("A column's effects do not match its slopes.")
        if not np.isfinite(held_out).all():
            raise ValueError("A column's effects are not all finite.")
        return cls(intercepts, digests, counts, held_out)

    def _find(self, digests: AnyArray) -> tuple[IntArray, IntArray]:
        """The rows whose digest was seen at fit, and the places of those digests."""
        places = np.searchsorted(self.digests, digests)
        rows = np.flatnonzero(places < len(self.digests))
        rows = rows[self.digests[places[rows]] == digests[rows]]
        return rows, places[rows]


@dataclass(frozen=True, eq=False)
class TextCoding(Coding):
    """A text is its tf-idf vector. Terms that no stored row has share one axis, and an empty text has another.

    ``rarest`` is the weight of a term that was not seen at fit. ``alone`` says that the table has no other attribute.
    A term's values are its weight, then its loadings on so many ``topics``, then its slopes for the ``effects``.
    With topics, a text's direction among them stands for its terms, so that the table stays dense.
    """

    kind = "text"
    keys = ("columns", "terms", "rarest", "alone", "topics", "effects")
    terms: Lexicon
    rarest: float
    alone: bool
    topics: int = 0
    effects: LinearEffects | None = None

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None, alone: bool) -> Self:
        rows = len(column.values)
        terms, documents = _document_counts(column)
        weights = 1 + np.log((1 + rows) / (1 + documents))
        rarest = float(1 + np.log((1 + rows) / 2))
        plain = cls((column.name,), Lexicon.of(terms, documents, weights[:, None]), rarest, alone)
        if supervision is None:
            return plain
        vectors = plain.vectors(column)[:, _FIRST_TERM_AXIS:]
        learned = _fit_effects(vectors, _text_digests(column), supervision)
        if learned is None:
            return plain
        slopes, effects = learned
        topics: FloatArray = np.empty((len(terms), 0))
        if not alone and rows > _MOST_SPARSE_ROWS:
            topics = main_axes(vectors[:: 1 + rows // _MOST_ROWS_FOR_TOPICS], _TOPICS)
        lexicon = replace(plain.terms, values=np.hstack([plain.terms.values, topics, slopes]))
        return replace(plain, terms=lexicon, topics=topics.shape[1], effects=effects)

    @property
    def parts(self) -> list[Part]:
        if self.topics:
            words = Part("topics", self.topics)
        else:
            words = Part("terms", _FIRST_TERM_AXIS + self.terms.capacity, prior=1.5)
        return [words] if self.effects is None else [words, Part("effect", len(self.effects.intercepts))]

    def encode(self, table: Table, p: int) -> list[Points]:
        column = table.columns[self.columns[0]]
        vectors = self.vectors(column)
        if self.effects is None:
            return [vectors]
        products = vectors @ self._loadings
        effects = self.effects.of_rows(_text_digests(column), products[:, self.topics :])
        return [_directions(products[:, : self.topics]) if self.topics else vectors, effects]

    def vectors(self, column: Column) -> sparse.csr_array:
        """Each text's tf-idf weights, scaled to length one."""
        codes, terms, counts = _term_counts(column)
        slots = self.terms.lookup(terms)
        weights = np.full(len(terms), np.nan)
        weights[slots >= 0] = self.terms.values[slots[slots >= 0], 0]
        weights = np.nan_to_num(weights, nan=self.rarest)
        axes = np.where(slots >= 0, slots + _FIRST_TERM_AXIS, _UNKNOWN_AXIS)

        # The squares of a text's unknown terms add up on their shared axis, which keeps the text's length right.
        squares = ((1 + np.log(counts.data)) * weights[counts.col]) ** 2
        shape = (counts.shape[0], _FIRST_TERM_AXIS + self.terms.capacity)
        block = sparse.csr_array((squares, (counts.row, axes[counts.col])), shape=shape)
        totals = block @ np.ones(shape[1])
        block.data = np.sqrt(block.data / np.repeat(totals, np.diff(block.indptr)))

        empty = np.flatnonzero(totals == 0)
        block += sparse.csr_array(
            (np.full(len(empty), _EMPTY_LENGTH), (empty, np.full(len(empty), _EMPTY_AXIS))), shape
        )
        return block[codes]

    @property
    def feature_levels(self) -> list[int]:
        return [0] * sum(part.width for part in self.parts if part.name != "terms")

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return blocks if self.topics else blocks[1:]

    def as_query(self, block: Points) -> Points:
        """Beside other columns an empty text may match another. Alone it says nothing, just like unknown words."""
        if self.alone:
            is_empty = block.indices == _EMPTY_AXIS
            block.indices[is_empty] = _UNKNOWN_AXIS
            block.data[is_empty] = 1.0
        return block

    def axis_names(self) -> list[str]:
        return ["(unknown words)", "(empty)", *self.terms.words()]

    def coordinate_names(self) -> list[list[str]]:
        return [[f"{self.columns[0]}={term}" for term in self.axis_names()]]

    def known(self, table: Table) -> BoolArray:
        codes, terms, counts = _term_counts(table.columns[self.columns[0]])
        known_terms = counts.tocsr() @ (self.terms.lookup(terms) >= 0)
        return (known_terms > 0)[codes]

    def counted(self, table: Table, sign: int) -> Self:
        column = table.columns[self.columns[0]]
        terms, documents = _document_counts(column)
        effects = None if self.effects is None else self.effects.counted(_text_digests(column), sign)
        return replace(self, terms=self.terms.counted(terms, sign * documents), effects=effects)

    def export(self) -> dict[str, Any]:
        effects = None if self.effects is None else self.effects.export()
        return super().export() | {"terms": self.terms.export(), "effects": effects}

    @classmethod
    def restore(cls, state: State) -> Self:
        terms, topics = Lexicon.restore(state["terms"]), int(state["topics"])
        effects = LinearEffects.restore(state["effects"], terms.values.shape[1] - 1 - topics)
        return cls(state["columns"], terms, state["rarest"], state["alone"], topics, effects)

    @functools.cached_property
    def _loadings(self) -> FloatArray:
        """A row of loadings and slopes for each axis. They are 0 for terms that are new since the fit."""
        return np.pad(np.nan_to_num(self.terms.values[:, 1:]), ((_FIRST_TERM_AXIS, 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class VectorCoding(Coding):
    """The "direction" part is a vector scaled to length one, or the origin. The "effect" part is linear in that."""

    kind = "vector"
    keys = ("columns", "slopes", "effects")
    slopes: FloatArray
    effects: LinearEffects | None = None

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None) -> Self:
        if supervision is not None:
            learned = _fit_effects(_directions(column.values), row_digests(column.values), supervision)
            if learned is not None:
                return cls((column.name,), *learned)
        return cls((column.name,), np.empty((column.values.shape[1], 0)))

    @property
    def parts(self) -> list[Part]:
        width, effects = self.slopes.shape
        direction = Part("direction", width, prior=1.5)
        return [direction, Part("effect", effects)] if effects else [direction]

    def encode(self, table: Table, p: int) -> list[Points]:
        vectors = self._vectors(table)
        directions = _directions(vectors)
        if self.effects is None:
            return [directions]
        # Unlike a matrix product, einsum rounds a row alike in every batch.
        products = np.einsum("ij,kj->ik", directions, np.ascontiguousarray(self.slopes.T))
        return [directions, self.effects.of_rows(row_digests(vectors), products)]

    @property
    def feature_levels(self) -> list[int]:
        width, effects = self.slopes.shape
        return [0] * (effects if width > _WIDEST_FEATURE_VECTOR else width + effects)

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return blocks[1:] if len(self.slopes) > _WIDEST_FEATURE_VECTOR else blocks

    def counted(self, table: Table, sign: int) -> Self:
        if self.effects is None:
            return self
        return replace(self, effects=self.effects.counted(row_digests(self._vectors(table)), sign))

    def export(self) -> dict[str, Any]:
        return super().export() | {"effects": None if self.effects is None else self.effects.export()}

    @classmethod
    def restore(cls, state: State) -> Self:
        slopes = np.array(state["slopes"], np.float64)
        return cls(state["columns"], slopes, LinearEffects.restore(state["effects"], slopes.shape[1]))

    def _vectors(self, table: Table) -> FloatArray:
        column, width = table.columns[self.columns[0]], len(self.slopes)
        if column.missing.all():
            return np.full((table.rows, width), np.nan)
        if column.values.shape[1] != width:
            raise ValueError(f"Column {column.name!r} holds vectors of {width} numbers; got {column.values.shape[1]}.")
        return column.values


def main_axes(points: Points, most: int) -> FloatArray:
    """The directions along which the rows extend most, as columns. Those along which nothing varies are left out."""
    _, strengths, axes = randomized_svd(points, min(most, *points.shape), random_state=0)
    count = max(1, np.count_nonzero(strengths > 1e-9 * strengths[0]))
    return np.ascontiguousarray(axes[:count].T)


def _fit_effects(
    points: Points, digests: AnyArray, supervision: Supervision
) -> tuple[FloatArray, LinearEffects] | None:
    """The slopes of a ridge regression on rows of length one, and the rest of that regression.

    Equal rows have equal ``digests``. The folds' models are averaged, so that a new row's effects are on the scale of
    the held-out ones. The result is ``None`` if there are too few rows.
    """
    from sklearn.linear_model import Ridge

    _, value_codes, counts = np.unique(digests, return_inverse=True, return_counts=True)
    # A value that many rows share is learned like a category's level, since one row has little say in its effect.
    is_rare = counts[value_codes] <= _MOST_ROWS_OF_RARE_VALUE
    # Rows that share a rare value are held out together. Every other row gets a label of its own, which joins nothing.
    own_labels = len(counts) + np.arange(len(value_codes))
    groups = joined_labels(supervision.groups, np.where(is_rare, value_codes, own_labels))
    if np.bincount(groups).max() > len(groups) / 3:  # Equal values have chained most of the groups together.
        groups = supervision.groups
    if groups.max() < _FEWEST_GROUPS or not points.shape[1]:
        return None
    folds = fold_labels(groups, _RIDGE_FOLDS, np.random.default_rng(0))
    targets, points = _dense_targets(supervision.targets), points.astype(np.float32)
    held_out = np.empty(targets.shape)

    def fit(fold: int) -> FloatArray:
        rows = np.flatnonzero(folds != fold)
        rows = rows[:: 1 + len(rows) // _MOST_RIDGE_ROWS]
        model = Ridge(_RIDGE, tol=3e-3).fit(points[rows], targets[rows], supervision.weights[rows])
        slopes = model.coef_.reshape(targets.shape[1], -1).T
        held_out[folds == fold] = points[folds == fold] @ slopes + model.intercept_
        return np.vstack([slopes, model.intercept_])

    coefficients = np.array(run(fit, range(_RIDGE_FOLDS), supervision.n_jobs), np.float64).mean(axis=0)
    return coefficients[:-1], LinearEffects.of(coefficients[-1], digests[is_rare], held_out[is_rare])


def _dense_targets(targets: Points) -> FloatArray:
    """The first outputs, or the commonest classes, scaled so that two classes differ as standardised numbers do."""
    if not sparse.issparse(targets):
        return targets[:, :_MOST_EFFECTS]
    commonest = np.argsort(-targets.sum(axis=0), kind="stable")
    count = 1 if len(commonest) == 2 else _MOST_EFFECTS
    return 2 * targets[:, np.sort(commonest[:count])].toarray()


def _directions(vectors: FloatArray) -> FloatArray:
    """The vectors at length one. A missing or zero vector becomes the origin."""
    vectors = np.nan_to_num(vectors.astype(np.float64), copy=False)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(lengths > 0, lengths, 1.0)[:, None]
    return vectors


def _text_digests(column: Column) -> AnyArray:
    """64 bits for each row, which are equal for texts that differ at most in case."""
    codes, texts = column.labels()
    encoded = (text.casefold().encode(errors="surrogatepass") for text in (*texts, ""))
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded)
    return np.frombuffer(digests, "<u8")[codes]


def _term_counts(column: Column) -> tuple[IntArray, list[str], sparse.coo_array]:
    """Each row's position among the distinct texts, the terms, and how often each of those texts has each term.

    The last text is an empty one, which stands for missing cells.
    """
    codes, texts = column.labels()
    documents = [_TERM.findall(text.casefold()) for text in texts]
    positions, terms = pd.factorize(np.fromiter(itertools.chain.from_iterable(documents), dtype=object))
    owners = np.repeat(np.arange(len(texts)), [len(document) for document in documents])
    counts = sparse.csr_array((np.ones(len(owners)), (owners, positions)), shape=(len(texts) + 1, len(terms)))
    return np.where(codes < 0, len(texts), codes), terms.tolist(), counts.tocoo()


def _document_counts(column: Column) -> tuple[list[str], IntArray]:
    """The terms, and the number of rows that have each."""
    codes, terms, counts = _term_counts(column)
    repeats = np.bincount(codes, minlength=counts.shape[0])
    return terms, np.bincount(counts.col, repeats[counts.row], len(terms)).astype(np.intp)
