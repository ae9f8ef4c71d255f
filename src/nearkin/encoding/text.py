"""The coding of free text: tf-idf vectors of unit length, whose Euclidean distance orders rows as the cosine does."""

import functools
import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin.data.inference import UNSPACED
from nearkin.data.table import Column, Table
from nearkin.encoding.coding import Coding, Part
from nearkin.encoding.lexicon import Lexicon
from nearkin.encoding.main_axes import main_axes
from nearkin.encoding.supervision import LinearEffects, Supervision

_TERM = re.compile(f"[{UNSPACED}$£€¥%]|[^\\W{UNSPACED}]+")
_UNKNOWN, _EMPTY, _FIRST_TERM = range(3)
# Any two texts lie within √2 of each other, so at this length an empty text is the farthest of all.
_EMPTY_LENGTH = 1.25
# Beside other columns, terms make each query visit every row. That is cheap only in a small table.
_MOST_SPARSE_ROWS = 2000
_TOPICS, _LARGEST_SAMPLE = 8, 20_000


@dataclass(frozen=True, eq=False)
class TextCoding(Coding):
    """Terms that no stored row has share one axis, and an empty text has another.

    ``rarest`` is the weight of a term not seen at fit. ``alone`` says that the table has no other attribute.
    A term's values are its weight, then its loadings on so many ``topics``, then its slopes for the ``effects``.
    With topics, a text's direction among them stands for its terms, and the table stays dense.
    """

    kind = "text"
    keys = ("columns", "terms", "rarest", "alone", "topics", "effects")
    terms: Lexicon
    rarest: float
    alone: bool
    topics: int = 0
    effects: LinearEffects | None = None

    @classmethod
    def fit(cls, column: Column, supervision: Supervision | None, alone: bool) -> "TextCoding":
        terms, documents = _document_counts(column)
        weights = 1 + np.log((1 + len(column.values)) / (1 + documents))
        rarest = float(1 + np.log((1 + len(column.values)) / 2))
        plain = cls((column.name,), Lexicon.of(terms, documents, weights[:, None]), rarest, alone)
        if supervision is None:
            return plain
        vectors = plain.vectors(column)[:, _FIRST_TERM:]
        if (learned := supervision.linear_effects(vectors, _digests(column))) is None:
            return plain
        topics: FloatArray = np.empty((len(terms), 0))
        if not alone and len(column.values) > _MOST_SPARSE_ROWS:
            topics = main_axes(vectors[:: 1 + len(column.values) // _LARGEST_SAMPLE], _TOPICS)
        lexicon = replace(plain.terms, values=np.hstack([plain.terms.values, topics, learned[0]]))
        return replace(plain, terms=lexicon, topics=topics.shape[1], effects=learned[1])

    @property
    def parts(self) -> list[Part]:
        words = Part("topics", self.topics) if self.topics else Part("terms", _FIRST_TERM + self.terms.capacity, 1.5)
        return [words] if self.effects is None else [words, Part("effect", len(self.effects.intercepts))]

    def encode(self, table: Table, p: int) -> list[Points]:
        vectors = self.vectors(column := table.columns[self.columns[0]])
        if self.effects is None:
            return [vectors]
        products = vectors @ self._loadings
        topics, effects = products[:, : self.topics], self.effects.of(_digests(column), products[:, self.topics :])
        lengths = np.sqrt(np.einsum("ij,ij->i", topics, topics))
        return [topics / np.where(lengths > 0, lengths, 1.0)[:, None] if self.topics else vectors, effects]

    def vectors(self, column: Column) -> sparse.csr_array:
        """Each text's tf-idf weights, at length one."""
        codes, terms, counts = _term_counts(column)
        slots = self.terms.lookup(terms)
        weights = np.full(len(terms), np.nan)
        weights[slots >= 0] = self.terms.values[slots[slots >= 0], 0]
        squares = ((1 + np.log(counts.data)) * np.nan_to_num(weights, nan=self.rarest)[counts.col]) ** 2
        axes = np.where(slots >= 0, slots + _FIRST_TERM, _UNKNOWN)[counts.col]
        shape = (counts.shape[0], _FIRST_TERM + self.terms.capacity)
        block = sparse.csr_array((squares, (counts.row, axes)), shape=shape)
        totals = block @ np.ones(shape[1])
        block.data = np.sqrt(block.data / np.repeat(totals, np.diff(block.indptr)))
        empty = np.flatnonzero(totals == 0)
        block += sparse.csr_array((np.full(len(empty), _EMPTY_LENGTH), (empty, np.full(len(empty), _EMPTY))), shape)
        return block[codes]

    @property
    def feature_levels(self) -> list[int]:
        return [0] * sum(part.width for part in self.parts if part.name != "terms")

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return blocks if self.topics else blocks[1:]

    def as_query(self, block: Points) -> Points:
        """Beside other columns an empty text may match another. Alone it says nothing, like unknown words."""
        if self.alone:
            empty = block.indices == _EMPTY
            block.indices[empty], block.data[empty] = _UNKNOWN, 1.0
        return block

    def axis_names(self) -> list[str]:
        return ["(unknown words)", "(empty)", *self.terms.words()]

    def coordinate_names(self) -> list[list[str]]:
        return [[f"{self.columns[0]}={term}" for term in self.axis_names()]]

    def known(self, table: Table) -> BoolArray:
        codes, terms, counts = _term_counts(table.columns[self.columns[0]])
        return (counts.tocsr() @ (self.terms.lookup(terms) >= 0) > 0)[codes]

    def counted(self, table: Table, sign: int) -> "TextCoding":
        terms, documents = _document_counts(column := table.columns[self.columns[0]])
        effects = self.effects and self.effects.counted(_digests(column), sign)
        return replace(self, terms=self.terms.counted(terms, sign * documents), effects=effects)

    def state(self) -> dict[str, Any]:
        return super().state() | {"terms": self.terms.state(), "effects": self.effects and self.effects.export()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "TextCoding":
        terms, topics = Lexicon.restored(state["terms"]), int(state["topics"])
        effects = LinearEffects.restore(state["effects"], terms.values.shape[1] - 1 - topics)
        return cls(state["columns"], terms, state["rarest"], state["alone"], topics, effects)

    @functools.cached_property
    def _loadings(self) -> FloatArray:
        """A row for each axis. Terms that are new since the fit load on nothing."""
        return np.pad(np.nan_to_num(self.terms.values[:, 1:]), ((_FIRST_TERM, 0), (0, 0)))


def _digests(column: Column) -> AnyArray:
    codes, texts = column.labels()
    hashes = (hashlib.blake2b(text.casefold().encode(errors="surrogatepass"), digest_size=8) for text in (*texts, ""))
    return np.frombuffer(b"".join(each.digest() for each in hashes), "<u8")[codes]


def _term_counts(column: Column) -> tuple[IntArray, list[str], sparse.coo_array]:
    """Each row's distinct text, the terms, and how often each distinct text has each term. The last text is empty."""
    codes, texts = column.labels()
    documents = [_TERM.findall(text.casefold()) for text in texts]
    positions, terms = pd.factorize(np.fromiter(itertools.chain.from_iterable(documents), dtype=object))
    owners = np.repeat(np.arange(len(texts)), [len(document) for document in documents])
    counts = sparse.csr_array((np.ones(len(owners)), (owners, positions)), shape=(len(texts) + 1, len(terms)))
    return codes % (len(texts) + 1), terms.tolist(), counts.tocoo()


def _document_counts(column: Column) -> tuple[list[str], IntArray]:
    codes, terms, counts = _term_counts(column)
    repeats = np.bincount(codes, minlength=counts.shape[0])
    return terms, np.bincount(counts.col, repeats[counts.row], len(terms)).astype(np.intp)
