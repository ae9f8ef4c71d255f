"""The coding of free text: tf-idf vectors of unit length, whose Euclidean distance orders rows as the cosine does."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import BoolArray, IntArray, Points
from nearkin.tables.columns.inference import UNSPACED
from nearkin.tables.columns.table import Column, Table
from nearkin.tables.encoding.coding import Coding, Part
from nearkin.tables.encoding.lexicon import Lexicon

_TERM = re.compile(f"[{UNSPACED}$£€¥%]|[^\\W{UNSPACED}]+")
_UNKNOWN, _EMPTY, _FIRST_TERM = range(3)
# Any two texts lie within √2 of each other, so at this length an empty text is the farthest of all.
_EMPTY_LENGTH = 1.25


@dataclass(frozen=True, eq=False)
class TextCoding(Coding):
    """Terms that no stored row has share one axis, and an empty text has another.

    ``rarest`` is the weight of a term not seen at fit. ``alone`` says that the table has no other attribute.
    """

    kind = "text"
    keys = ("columns", "terms", "rarest", "alone")
    terms: Lexicon
    rarest: float
    alone: bool

    @classmethod
    def fit(cls, column: Column, alone: bool) -> "TextCoding":
        terms, documents = _document_counts(column)
        weights = 1 + np.log((1 + len(column.values)) / (1 + documents))
        rarest = float(1 + np.log((1 + len(column.values)) / 2))
        return cls((column.name,), Lexicon.of(terms, documents, weights[:, None]), rarest, alone)

    @property
    def parts(self) -> list[Part]:
        return [Part("terms", _FIRST_TERM + self.terms.capacity, 1.5)]

    def encode(self, table: Table, p: int) -> list[Points]:
        codes, terms, counts = _term_counts(table.columns[self.columns[0]])
        slots = self.terms.lookup(terms)
        weights = np.full(len(terms), np.nan)
        weights[slots >= 0] = self.terms.values[slots[slots >= 0], 0]
        squares = ((1 + np.log(counts.data)) * np.nan_to_num(weights, nan=self.rarest)[counts.col]) ** 2
        axes = np.where(slots >= 0, slots + _FIRST_TERM, _UNKNOWN)[counts.col]
        shape = (counts.shape[0], self.parts[0].width)
        block = sparse.csr_array((squares, (counts.row, axes)), shape=shape)
        totals = block @ np.ones(shape[1])
        block.data = np.sqrt(block.data / np.repeat(totals, np.diff(block.indptr)))
        empty = np.flatnonzero(totals == 0)
        block += sparse.csr_array((np.full(len(empty), _EMPTY_LENGTH), (empty, np.full(len(empty), _EMPTY))), shape)
        return [block[codes]]

    @property
    def feature_levels(self) -> list[int]:
        return []

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        return []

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
        terms, documents = _document_counts(table.columns[self.columns[0]])
        return replace(self, terms=self.terms.counted(terms, sign * documents))

    def state(self) -> dict[str, Any]:
        return super().state() | {"terms": self.terms.state()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "TextCoding":
        return cls(state["columns"], Lexicon.restored(state["terms"]), state["rarest"], state["alone"])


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
