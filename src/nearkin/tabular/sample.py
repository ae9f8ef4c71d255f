"""The rows that attribute weights are learned on: their folds, their neighbours and their differences."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._compiled.tables import add_part_scores
from nearkin.data.table import Table
from nearkin.encoding.scorer import Scorer
from nearkin.encoding.vectors import Encoding, LeftOut, dense, part_scores, scaled
from nearkin.search.choice import build_index
from nearkin.search.metric import resolve_metric
from nearkin.search.neighborhoods import Request, RowFilter

MOST_QUERIES = 3000
_FOLDS = 5
_PROBES = 200
_MOST_WIDENED = 200_000
_MOST_CLASSES = 200


@dataclass(frozen=True)
class Sample:
    """Rows in random order, with class codes or a column of standardised targets for each output.

    ``groups`` count from 0 in the order that they turn up. The weights of ``pinned`` attributes are given.
    Where there is a ``scorer``, the weights have less to do, and less is spent on them.
    """

    encoding: Encoding
    table: Table
    left_out: LeftOut
    targets: AnyArray
    groups: IntArray
    pinned: BoolArray
    scorer: Scorer | None
    n_jobs: int | None

    @property
    def classes(self) -> bool:
        return self.targets.ndim == 1

    @functools.cached_property
    def folds(self) -> list[tuple[IntArray, IntArray]]:
        """Training and held-out rows. A large sample needs only one fold for enough held-out rows."""
        rows = np.arange(self.table.rows)
        is_small = len(rows) <= max(1000, min(20 * len(self.encoding.parts), 3000))
        count = _FOLDS if is_small else 2 if len(rows) <= 4000 else 1
        count = 1 if self.scorer and len(rows) > 1000 else count
        held = [self.groups % _FOLDS == fold for fold in range(count)]
        return [(rows[~each], rows[each][:MOST_QUERIES]) for each in held if each.any()]

    def others(self, rows: IntArray) -> int:
        """The fewest of these rows that lie outside a query's group."""
        return len(rows) - int(np.bincount(self.groups[rows]).max())

    def outcomes(self, queries: IntArray, found: IntArray) -> FloatArray:
        """Whether each row of ``found`` has its query's class, or its target less the query's.

        With several outputs, the queries take them in turn.
        """
        if self.classes:
            return (self.targets[found] == self.targets[queries, None]).astype(np.float32)
        outputs = queries[:, None] % self.targets.shape[1]
        return (self.targets[found, outputs] - self.targets[queries[:, None], outputs]).astype(np.float32)

    @functools.cached_property
    def _by_order(self) -> dict[int, tuple[Points, Points]]:
        return {}

    def vectors(self, p: int) -> tuple[Points, Points]:
        """The unweighted rows as instances, and as queries that do not know their own targets."""
        if p not in self._by_order:
            plain = replace(self.encoding, p=p, multipliers=np.sign(self.encoding.multipliers), compact=True)
            instances = plain.points(self.table)
            differ = self.left_out or plain.has_text
            queries = plain.points(self.table, queries=True, left_out=self.left_out) if differ else instances
            self._by_order[p] = instances, queries
        return self._by_order[p]

    def nearest(self, multipliers: FloatArray, p: int, queries: IntArray, among: IntArray, k: int) -> IntArray:
        """The nearest others of some rows, of shape (queries, k)."""
        scales = multipliers[self.encoding.owners].astype(np.float32)
        stored, asked = (
            scaled(points[rows], scales) for points, rows in zip(self.vectors(p), (among, queries), strict=True)
        )
        if stored.size <= _MOST_WIDENED:
            # A small table is stored as float64, and a second type would compile the exact scoring again.
            stored = stored.astype(np.float64)
        index = build_index(stored, resolve_metric("minkowski", p), n_jobs=self.n_jobs)
        request = replace(
            Request.of(len(queries), k), filter=RowFilter(groups=self.groups[among], skipped=self.groups[queries])
        )
        return among[index.search(asked, request, self.n_jobs).as_matrices()[1]]

    def terms(self, p: int, queries: IntArray, found: IntArray) -> FloatArray:
        """What each part adds to the score between each query and its row of ``found``."""
        (instances, asked), owners = self.vectors(p), self.encoding.owners
        terms = np.zeros((*found.shape, len(self.encoding.parts)), np.float32)
        if self.encoding.has_text:
            pairs = asked[queries.repeat(found.shape[1])], instances[found.ravel()]
            terms[:] = part_scores(*pairs, owners, terms.shape[2], p).reshape(terms.shape)
        else:
            add_part_scores(asked[queries], instances, found, owners, p, terms)
        return terms

    def probe(self, multipliers: FloatArray | None, p: int, k: int) -> FloatArray:
        """The terms between a few rows and their k nearest others or, without multipliers, k random rows."""
        everyone = np.arange(self.table.rows)
        queries, k = everyone[:_PROBES], min(k, self.others(everyone))
        if multipliers is None:
            return self.terms(p, queries, (queries[:, None] + np.arange(1, k + 1)) % len(everyone))
        return self.terms(p, queries, self.nearest(multipliers, p, queries, everyone, k))

    def relevance(self, rows: IntArray, p: int) -> FloatArray:
        """The share of these rows' variance in the target that a parabola in each attribute explains; NaN for text."""
        plain = np.array([part.name != "terms" for part in self.encoding.parts])[self.encoding.owners]
        targets = self.targets[rows]
        outputs = targets[:, None] == np.unique(targets)[:_MOST_CLASSES] if self.classes else targets
        outputs = outputs - outputs.mean(axis=0)
        straight = _orthonormal(dense(self.vectors(p)[1][rows][:, np.flatnonzero(plain)]).astype(np.float64))
        curved = _orthonormal(straight**2 - straight * (straight**3).sum(axis=0))
        explained = ((outputs.T @ straight) ** 2 + (outputs.T @ curved) ** 2).sum(axis=0) / ((outputs**2).sum() or 1.0)
        relevance = np.full(len(self.encoding.codings), np.nan)
        np.fmax.at(relevance, self.encoding.attributes[self.encoding.owners[plain]], explained)
        return relevance

    def negligible(self, multipliers: FloatArray, p: int) -> BoolArray:
        """The parts in which even random pairs differ, all told, by little beside the distance between neighbours."""
        radius = np.median(self.probe(multipliers, p, 20)[:, -1] @ multipliers**p)
        sizes = self.probe(None, p, 20).mean(axis=(0, 1)) * multipliers**p
        order = np.argsort(sizes)
        return (np.cumsum(sizes[order]) < 0.3 * radius)[np.argsort(order)] & (multipliers < 0.1 * multipliers.max())


def _orthonormal(columns: FloatArray) -> FloatArray:
    """Each column centred and of length one, or zero if it is constant."""
    centred = columns - columns.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 1e-9, lengths, np.inf)
