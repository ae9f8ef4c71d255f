"""How a table model combines its neighbours."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.learn.neighbors.evidence import ROWS_NEEDED, Evidence
from nearkin.learn.neighbors.slopes import planes, tilted_influence, within_targets
from nearkin.learn.neighbors.vote import Weighting
from nearkin.search.threads import blocks, run
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters
from nearkin.tables.encoding.vectors import Encoding, dense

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
        voters, influence, spreads = self.influence(rule, voters)
        return np.add.reduceat(influence * voters.targets, voters.found.starts[:-1]), spreads

    def influence(self, rule: Rule, voters: Voters) -> tuple[Voters, FloatArray, FloatArray | None]:
        """The voters that have a place, their influence, and for a local linear fit the spread of its residuals."""
        ballot = rule.weighting.ballot(voters)
        placed = ballot.shares > 0
        voters = Voters(
            voters.found.where(placed), voters.counts[placed], voters.weights[placed], voters.targets[placed]
        )
        found, means = voters.found, ballot.influence()[placed]
        if rule.ridges is None:
            return voters, means, None
        sloped = np.flatnonzero(rule.ridges[self.encoding.owners] < np.inf)
        parts = self.encoding.owners[sloped]
        ridges = rule.ridges[parts] * self.encoding.multipliers[parts] ** 2
        queries = dense(self.asked.points()[:, sloped])

        def fit(span: slice) -> tuple[FloatArray, FloatArray]:
            entries = slice(found.starts[span.start], found.starts[span.stop])
            starts, votes, targets = (
                found.starts[span.start : span.stop + 1] - entries.start,
                means[entries],
                voters.targets[entries],
            )
            instances = dense(self.asked.store.take_points(found.rows[entries])[:, sloped])
            fits = planes(starts, np.arange(len(votes)), instances, queries[span], votes, targets, ridges)
            influence = tilted_influence(starts, votes, fits, ridges)
            influence = within_targets(starts, votes, influence, targets) if rule.bounded else influence
            noise = np.add.reduceat(votes * np.abs(fits.residuals), starts[:-1])
            return influence, noise * np.sqrt(1 + np.add.reduceat(influence**2 / voters.counts[entries], starts[:-1]))

        spans = blocks(len(found), _ENTRIES_PER_TASK * len(found) // len(means))
        influence, spreads = map(np.concatenate, zip(*run(fit, spans, self.asked.n_jobs), strict=True))
        return voters, influence, spreads


class Classes(NamedTuple):
    """The position among the classes of each stored code, and each class's number of rows."""

    of_code: IntArray
    sizes: IntArray

    @classmethod
    def of(cls, store: Store) -> "Classes | None":
        return cls(store.labels[0].class_of_code, store.labels[0].sizes) if store.labels else None

    def votes(self, rule: Rule, voters: Voters) -> FloatArray:
        return rule.weighting.ballot(voters._replace(targets=self.of_code[voters.targets])).probabilities(self.sizes)
