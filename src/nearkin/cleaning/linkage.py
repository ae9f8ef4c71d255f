"""Group near copies: list likely pairs in n log n time, and keep those that chance cannot explain."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.base.copies import first_copies, row_digests
from nearkin.cleaning.likeness import Likeness, NumberLikeness, WordLikeness
from nearkin.data.table import Column
from nearkin.search.metric import Metric
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

# Up to this many rows, every pair is compared.
_FEW_ROWS = 400
# In so few dimensions, a KD-tree finds a row's neighbours in logarithmic time.
_DIMENSIONS = 4
_NEIGHBORS = 3
_MOST_LEFT_OUT_IN_TURN = 10
_RANDOM_VIEWS = 16
# A bound on the share of the accepted pairs that match by chance.
_FALSE_PAIRS = 0.1


def duplicate_groups(columns: list[Column], most_differences: int | None, n_jobs: int | None) -> IntArray:
    """A label for each row of some clean columns, none of them empty, which near copies share."""
    firsts, place = first_copies(row_digests(np.column_stack([column.distinct[0] for column in columns])))
    columns = [column.take(firsts) for column in columns]
    likenesses: list[Likeness] = [(WordLikeness if each.is_text else NumberLikeness)(each) for each in columns]
    # The columns that tell most rows apart go first, and leave few pairs for the others.
    likenesses.sort(key=lambda each: -each.entropy)
    rows = len(firsts)
    listed = [np.triu_indices(rows, 1)] if rows <= _FEW_ROWS else _likely_pairs(likenesses, rows, n_jobs)
    matches = [_matching(likenesses, *pairs) for pairs in listed]
    these, those, evidence = (np.concatenate(each) for each in zip(*matches, strict=True))
    kept = np.unique(these * rows + those, return_index=True)[1]
    if most_differences is not None:
        differences = sum(each.distinct[0][these[kept]] != each.distinct[0][those[kept]] for each in columns)
        kept = kept[differences <= most_differences]
    is_folded = np.all([each.codes[these[kept]] == each.codes[those[kept]] for each in likenesses], axis=0)
    kept = kept[is_folded | _beyond_chance(evidence[kept], rows)]
    links = sparse.coo_array((np.ones(len(kept)), (these[kept], those[kept])), shape=(rows, rows))
    return np.asarray(connected_components(links, directed=False)[1][place])


def _likely_pairs(likenesses: list[Likeness], rows: int, n_jobs: int | None) -> Iterator[tuple[IntArray, IntArray]]:
    """Each row and its nearest in several views of the table. A view that leaves out what differs brings two together.

    The columns left out still break ties.
    """
    random = np.random.default_rng(0)
    ranks = np.column_stack([np.append(rank, -0.5)[each.codes] for each in likenesses for rank in each.ranks])
    for view in np.unique(list(_views(likenesses, rows, random)), axis=0):
        axes = random.normal(size=(len(view), min(_DIMENSIONS, len(view))))
        points = ranks @ (axes * np.where(view, 1, 0.01 / rows)[:, None])
        store: Store = Store(Batch(points, {}), Metric("minkowski"))
        found = replace(Lookup.of_stored(store, n_jobs), k=_NEIGHBORS).all()
        yield np.minimum(found.queries, found.rows), np.maximum(found.queries, found.rows)


def _views(likenesses: list[Likeness], rows: int, random: np.random.Generator) -> Iterator[BoolArray]:
    """Masks of the ranks: all, all but each column's, and random sets just large enough to tell the rows apart."""
    owners = np.repeat(np.arange(len(likenesses)), [len(each.ranks) for each in likenesses])
    entropies = np.array([each.entropy for each in likenesses])
    for left_out in range(-1, min(len(likenesses), _MOST_LEFT_OUT_IN_TURN)):
        yield owners % _MOST_LEFT_OUT_IN_TURN != left_out
    for wanted in np.linspace(0.9, 2, _RANDOM_VIEWS) * math.log(rows):
        order = random.permutation(len(owners))
        order = order[~pd.Index(owners[order]).duplicated()]
        yield np.isin(np.arange(len(owners)), order[: np.searchsorted(np.cumsum(entropies[owners[order]]), wanted) + 1])


def _matching(likenesses: list[Likeness], these: IntArray, those: IntArray) -> tuple[IntArray, IntArray, FloatArray]:
    """The pairs that match in every column, and their evidence."""
    evidence = np.zeros(len(these))
    for likeness in likenesses:
        evidence = evidence + likeness.evidence(these, those)
        matches = evidence > -np.inf
        these, those, evidence = these[matches], those[matches], evidence[matches]
    # Few pairs can match by a rare kind of slip. A row's slips may share a cause, so only its rarest counts.
    shares = [each.slip_shares(these, those) for each in likenesses]
    return these, those, evidence - np.log(np.minimum(2 * len(likenesses) * np.min(shares, axis=0), 1))


def _beyond_chance(evidence: FloatArray, rows: int) -> BoolArray:
    """Benjamini and Hochberg's rule over all pairs of rows. A short table can prove less, and is asked for less."""
    ranked, share = np.sort(evidence)[::-1], max(_FALSE_PAIRS, min(1.0, 10 / rows))
    needed = np.log(max(2, rows * (rows - 1) / 2) / (share * np.arange(1, len(ranked) + 1)))
    return evidence >= ranked[ranked >= np.maximum(needed, 1)].min(initial=np.inf)
