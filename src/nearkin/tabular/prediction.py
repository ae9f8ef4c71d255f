"""How a table model combines its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.encoding.vectors import Encoding, dense
from nearkin.neighbors.conformal import ROWS_NEEDED, Evidence
from nearkin.neighbors.slopes import Planes, planes, restraint, tilted_influence, within_targets
from nearkin.neighbors.vote import Weighting
from nearkin.search.threads import blocks, run
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

Result = TypeVar("Result")
_ENTRIES_PER_TASK = 2**14


@dataclass(frozen=True, eq=False)
class Rule:
    """A weighted vote or mean of k neighbours or, with ``ridges``, a local linear fit.

    ``ridges`` penalise the slopes along each part, and are infinite where there is none. A ``bounded`` fit stays
    among its neighbours' targets.
    """

    k: int
    weights: str
    ridges: FloatArray | None = None
    bounded: bool = False

    @property
    def weighting(self) -> Weighting:
        return Weighting(self.weights, self.k)


class Influence(NamedTuple):
    """The voters that have a place, with their ``votes`` in the local mean and their ``weights`` in the prediction.

    A local linear fit also has the share of its slopes that each query has ``followed`` and, for one output, the
    ``spreads`` of its residuals.
    """

    voters: Voters
    votes: FloatArray
    weights: FloatArray
    followed: FloatArray | None = None
    spreads: FloatArray | None = None

    def predictions(self) -> FloatArray:
        return np.add.reduceat((self.weights * self.voters.targets.T).T, self.voters.found.starts[:-1])


class Search(NamedTuple):
    """Encoded queries for a store of encoded rows."""

    asked: Lookup
    encoding: Encoding

    @property
    def left_out(self) -> IntArray:
        """The stored rows that the queries of a trial are."""
        return np.asarray(self.asked.left_out)

    def lookup(self, k: int) -> Lookup:
        return replace(self.asked, k=k, ties=True)

    def part(self, span: slice) -> "Search":
        return self._replace(asked=self.asked.part(span))

    def evidence(self, rule: Rule, classes: "Classes | None") -> Evidence:
        """Votes or predictions, with their spreads and remoteness."""
        pieces = []
        for span, voters in self.lookup(max(rule.k + 1, ROWS_NEEDED)).voters():
            if classes is not None:
                pieces.append(Evidence.of(voters, classes.votes(rule, voters)))
            else:
                pieces.append(Evidence.of(voters, *self.part(span).regress(rule, voters)))
        return Evidence.joined(pieces)

    def estimates(self, rule: Rule, classes: "Classes | None") -> FloatArray:
        """Votes or predictions alone, for which fewer neighbours may do."""
        waves = self.lookup(rule.k + 1).voters()
        return np.concatenate([self.part(span).combine(rule, voters, classes) for span, voters in waves])

    def combine(self, rule: Rule, voters: Voters, classes: "Classes | None") -> FloatArray:
        return self.regress(rule, voters)[0] if classes is None else classes.votes(rule, voters)

    def regress(self, rule: Rule, voters: Voters) -> tuple[FloatArray, FloatArray | None]:
        """Predictions and, for a local linear fit, the spread of its residuals."""
        if rule.ridges is None:
            return rule.weighting.ballot(voters).means(), None
        influence = self.influence(rule, voters)
        return influence.predictions(), influence.spreads

    def influence(self, rule: Rule, voters: Voters) -> Influence:
        ballot = rule.weighting.ballot(voters)
        placed = ballot.shares > 0
        voters = Voters(
            voters.found.where(placed), voters.counts[placed], voters.weights[placed], voters.targets[placed]
        )
        means = ballot.influence()[placed]
        if rule.ridges is None:
            return Influence(voters, means, means)

        def fit(lists: _Lists) -> tuple[FloatArray, FloatArray, FloatArray]:
            starts, votes = lists.starts, means[lists.entries]
            targets = voters.targets[lists.entries].reshape(len(votes), -1)[:, 0]
            fits = lists.planes(votes, targets)
            followed = restraint(starts, votes, fits, lists.ridges)
            weights = tilted_influence(starts, votes, fits.tilts, followed)
            if rule.bounded:
                followed = followed * within_targets(starts, votes, weights, targets)
                weights = tilted_influence(starts, votes, fits.tilts, followed)
            noise = np.add.reduceat(votes * np.abs(fits.residuals), starts[:-1])
            leverage = np.add.reduceat(weights**2 / voters.counts[lists.entries], starts[:-1])
            return weights, followed, noise * np.sqrt(1 + leverage)

        weights, followed, spreads = map(np.concatenate, zip(*self._by_lists(fit, rule, voters), strict=True))
        return Influence(voters, means, weights, followed, spreads if voters.targets.ndim == 1 else None)

    def adjusted(self, rule: Rule, influence: Influence) -> FloatArray:
        """Each voter's target, moved along the slopes to its query. Their mean under the votes is the prediction."""
        voters, votes, _, followed, _ = influence
        if followed is None:
            return voters.targets
        targets = voters.targets.reshape(len(votes), -1)

        def steps(lists: _Lists) -> FloatArray:
            owners = np.repeat(np.arange(len(lists.queries)), np.diff(lists.starts))
            gaps = (lists.queries[owners] - lists.instances[lists.rows]) * followed[lists.span][owners, None]
            slopes = (lists.planes(votes[lists.entries], each).slopes for each in targets[lists.entries].T)
            return np.column_stack([np.einsum("ij,ij->i", gaps, each[owners]) for each in slopes])

        return voters.targets + np.concatenate(self._by_lists(steps, rule, voters)).reshape(voters.targets.shape)

    def _by_lists(self, work: "Callable[[_Lists], Result]", rule: Rule, voters: Voters) -> list[Result]:
        assert rule.ridges is not None
        found, sloped = voters.found, np.flatnonzero(rule.ridges[self.encoding.owners] < np.inf)
        parts = self.encoding.owners[sloped]
        ridges = rule.ridges[parts] * self.encoding.multipliers[parts] ** 2
        store, queries = self.asked.store, dense(self.asked.points()[:, sloped])
        # Where most rows take part, it is quicker to pick their coordinates once.
        picked = (
            np.ascontiguousarray(dense(store.points[:, sloped]), np.float64) if found.entries > len(store) else None
        )

        def gather_and_work(span: slice) -> Result:
            entries = slice(found.starts[span.start], found.starts[span.stop])
            starts = found.starts[span.start : span.stop + 1] - entries.start
            rows = found.rows[entries]
            instances = dense(store.take_points(rows)[:, sloped]) if picked is None else picked
            rows = np.arange(len(rows)) if picked is None else rows
            return work(_Lists(span, entries, starts, rows, instances, queries[span], ridges))

        spans = blocks(len(found), _ENTRIES_PER_TASK * len(found) // found.entries)
        return run(gather_and_work, spans, self.asked.n_jobs)


class _Lists(NamedTuple):
    """A ``span`` of the queries and their ``entries``, in the coordinates along which planes slope."""

    span: slice
    entries: slice
    starts: IntArray
    rows: IntArray
    instances: FloatArray
    queries: FloatArray
    ridges: FloatArray

    def planes(self, votes: FloatArray, targets: FloatArray) -> Planes:
        return planes(self.starts, self.rows, self.instances, self.queries, votes, targets, self.ridges)


class Classes(NamedTuple):
    """The position among the classes of each stored code, and each class's number of rows."""

    of_code: IntArray
    sizes: IntArray

    @classmethod
    def of(cls, store: Store) -> "Classes | None":
        return cls(store.labels[0].class_of_code, store.labels[0].sizes) if store.labels else None

    def votes(self, rule: Rule, voters: Voters) -> FloatArray:
        return rule.weighting.ballot(voters._replace(targets=self.of_code[voters.targets])).probabilities(self.sizes)
