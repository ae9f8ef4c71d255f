"""List the comparables behind a table model's answers, with the part that each one plays.

Predictions need only the comparables' sums. An explanation repeats the same steps here, and keeps every row.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.neighbors.voting import MOST_EXPLAINED
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.tabular.prediction import Predictor, Queries, Tally
from nearkin.tabular.queries import TableLookup
from nearkin.tabular.state import TableStore


class Comparables(NamedTuple):
    """An entry for each query and each stored row that votes for it. For a classifier, ``adjusted`` is only zeros."""

    queries: IntArray
    rows: IntArray
    distances: FloatArray
    weights: FloatArray
    votes: FloatArray
    adjusted: FloatArray

    @classmethod
    def joined(cls, pieces: list[Self], target_shape: tuple[int, ...]) -> Self:
        """The pieces as one, ordered by query, distance and row."""
        positions, numbers = np.empty(0, np.int64), np.empty(0)
        empty = cls(positions, positions, numbers, numbers, numbers, np.empty((0, *target_shape)))
        whole = cls(*map(np.concatenate, zip(empty, *pieces, strict=True)))
        return whole.take(np.lexsort((whole.rows, whole.distances, whole.queries)))

    def take(self, entries: IntArray) -> Self:
        return type(self)(*(values[entries] for values in self))  # type: ignore[arg-type]


def find_comparables(lookup: TableLookup) -> tuple[Comparables, FloatArray]:
    """The rows that vote, and the predictions or probabilities that they give."""
    k = lookup.store.learned.predictor.k
    estimates = np.full((len(lookup), *lookup.answer_shape), np.nan)
    pieces = []
    entries = len(lookup) * min(k, len(lookup.store))
    _check_size(lookup, entries)
    for queries, in_pool, encoded in lookup.searches():
        for span, found in replace(in_pool, k=k + 1, ties=True).rows():
            # Rows that tie for the last place come on top of the k that were counted.
            entries += max(0, found.entries - len(found) * (k + 1))
            _check_size(lookup, entries)
            piece, estimates[queries[span]] = _voting_rows(in_pool.store, encoded.take(span), found)
            rows = _in_whole_store(in_pool.store, piece.rows)
            pieces.append(piece._replace(queries=queries[span][piece.queries], rows=rows))
    return Comparables.joined(pieces, lookup.store.target_shape), estimates


def stand_ins(lookup: TableLookup, comparables: Comparables, probabilities: FloatArray) -> Iterator[Comparables]:
    """For each class that has no vote, its nearest row, which carries the probability that the class is left with."""
    has_no_vote = np.ones(probabilities.shape, bool)
    has_no_vote[comparables.queries, lookup.store.classes_of(comparables.rows)] = False
    for queries, in_pool, _ in lookup.searches(warn=False):
        classes = in_pool.store.classes_of(np.arange(len(in_pool.store)))
        for position in np.unique(classes):
            lacking = np.flatnonzero(has_no_vote[queries, position])
            if not len(lacking):
                continue
            in_class = replace(in_pool.part(lacking).among(np.flatnonzero(classes == position)), k=1)
            found = in_class.all()
            owners = queries[lacking[found.queries]]
            rows = _in_whole_store(in_pool.store, _in_whole_store(in_class.store, found.rows))
            zeros = np.zeros(len(rows))
            yield Comparables(owners, rows, found.distances, probabilities[owners, position], zeros, zeros)


def _voting_rows(store: TableStore, queries: Queries, found: Neighborhoods) -> tuple[Comparables, FloatArray]:
    """Those of the found rows that vote, and their answers. Each list must reach one row beyond the k-th."""
    predictor = store.learned.predictor
    voters = predictor.voters(store, queries, found)
    vote_weights = predictor.weighting.vote_weights(voters)
    tally = predictor.tally(store, vote_weights)
    estimates = predictor.conclude(store, queries, tally)

    votes: FloatArray = vote_weights.influence()
    weights: FloatArray
    adjusted: FloatArray
    has_place = votes > 0 if store.labels else vote_weights.shares > 0
    found, votes = found.where(has_place), votes[has_place]
    if store.labels:
        # The rows of a class divide its probability in proportion to their votes.
        cells = found.queries, store.classes_of(found.rows)
        weights, adjusted = estimates[cells] * votes / tally.observed[cells], np.zeros(len(votes))
    else:
        voted = voters.targets[has_place].reshape(len(votes), -1)
        votes, weights, adjusted = _adjusted(predictor, queries, tally, estimates, found, votes, voted)
        adjusted = adjusted.reshape(-1, *store.target_shape)
    return Comparables(found.queries, found.rows, found.distances, weights, votes, adjusted), estimates


def _adjusted(
    predictor: Predictor,
    queries: Queries,
    tally: Tally,
    estimates: FloatArray,
    found: Neighborhoods,
    votes: FloatArray,
    voted: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """A regressor's votes, the weights of the comparables' own targets, and their adjusted targets.

    ``voted`` holds each comparable's targets and then, if there is a first guess, what that guess expected of them.
    """
    owners = found.queries
    exposure = queries.exposure[owners, None]
    if predictor.first_guess is None:
        return votes, votes * exposure[:, 0], voted * exposure
    targets, expected = np.hsplit(voted, 2)
    if predictor.target_scale == "log":
        # A comparable of which more was expected says more about the ratio, so its vote grows in proportion.
        ratios = predictor.first_guess.link.expected(queries.scores)[owners] * exposure / expected
        votes = votes * (expected / tally.expected[owners])[:, 0]
        return votes, votes * ratios[:, 0], targets * ratios
    estimates = estimates.reshape(len(found), -1)
    # This is the query's guess, unless the prediction was held at zero.
    guesses = estimates / queries.exposure[:, None] - (tally.observed - tally.expected)
    adjusted = (targets + (guesses[owners] - expected)) * exposure
    return votes, _target_weights(found, votes, targets, estimates), adjusted


def _target_weights(found: Neighborhoods, votes: FloatArray, targets: FloatArray, estimates: FloatArray) -> FloatArray:
    """The weights nearest to the votes under which the comparables' own targets sum to the estimates.

    They sum to one, except where the targets are all equal, so that only scaling the votes can reach the estimate.
    """
    owners, firsts = found.queries, found.starts[:-1]
    sizes = np.maximum.reduceat(np.abs(targets), firsts)
    sizes[sizes == 0] = 1
    targets, estimates = targets / sizes[owners], estimates / sizes
    # Counting from the first target makes the deviations exactly zero if all are equal.
    deviations = targets - targets[firsts][owners]
    deviations -= np.add.reduceat(votes[:, None] * deviations, firsts)[owners]
    weights = votes
    # A step along the deviations keeps the weights' sum. The step along the targets then closes any gap that is left.
    for directions in (deviations, targets):
        gaps = estimates - np.add.reduceat(weights[:, None] * targets, firsts)
        moments = np.add.reduceat(votes[:, None, None] * directions[:, :, None] * directions[:, None, :], firsts)
        steps = np.einsum("qij,qj->qi", np.linalg.pinv(moments, 1e-12, hermitian=True), gaps)
        weights = weights + votes * np.einsum("ij,ij->i", directions, steps[owners])
    return weights


def _in_whole_store(narrowed: TableStore, rows: IntArray) -> IntArray:
    return rows if narrowed.origins is None else narrowed.origins[rows]


def _check_size(lookup: TableLookup, entries: int) -> None:
    if entries > MOST_EXPLAINED:
        raise ValueError(
            f"Explaining {len(lookup):,} queries would list more than {MOST_EXPLAINED:,} comparables. "
            "Explain fewer queries at a time."
        )
