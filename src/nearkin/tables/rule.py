"""How a table model combines its neighbours, and how held-out rows choose that."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.learn.evidence import ROWS_NEEDED, Evidence
from nearkin.learn.slopes import local_linear, within_targets
from nearkin.learn.vote import Weighting
from nearkin.search.leave_out import LeaveOut
from nearkin.search.lookup import Voters
from nearkin.search.store import Store
from nearkin.tables.encoding import Encoding, dense

_COUNTS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 55, 80, 120, 180)
_KERNELS = ("triangular", "tricube", "inverse_square", "distance", "uniform")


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
    """Queries for a store of encoded rows. ``own`` are the stored rows that the queries are, if they are any."""

    store: Store
    encoding: Encoding
    queries: Points
    own: IntArray | None
    n_jobs: int | None

    def lookup(self, k: int) -> LeaveOut:
        return LeaveOut(self.store, self.queries, k, ties=True, n_jobs=self.n_jobs, own=self.own)

    def part(self, span: slice) -> "Search":
        return self._replace(queries=self.queries[span], own=None if self.own is None else self.own[span])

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
        owners = self.encoding.owners
        sloped = np.flatnonzero(rule.ridges[owners] < np.inf)
        scales = 1 / (self.encoding.multipliers * np.sqrt(np.minimum(rule.ridges, 1e300)))[owners[sloped]]

        def coordinates(rows: IntArray) -> FloatArray:
            return dense(self.store.take_points(rows)[:, sloped]) * scales

        queries = dense(self.queries[:, sloped]) * scales
        influence, residuals = local_linear(found, means, voters.targets, coordinates, queries, self.n_jobs)
        if rule.bounded:
            influence = within_targets(found, means, influence, voters.targets)
        noise = np.add.reduceat(means * np.abs(residuals), found.starts[:-1])
        return voters, influence, noise * np.sqrt(1 + np.add.reduceat(influence**2 / voters.counts, found.starts[:-1]))


class Classes(NamedTuple):
    """The position among the classes of each stored code, and each class's number of rows."""

    of_code: IntArray
    sizes: IntArray

    def votes(self, rule: Rule, voters: Voters) -> FloatArray:
        return rule.weighting.ballot(voters._replace(targets=self.of_code[voters.targets])).probabilities(self.sizes)


def choose_rule(
    trials: Sequence[Search], classes: Classes | None, k: int | None, weights: str | None, ridges: FloatArray | None
) -> Rule:
    """The rule with the least squared error (for classes, Brier score) on the trials' rows.

    ``k`` and ``weights`` are chosen unless they are given.
    """
    others = len(trials[0].store) - 1
    counts = [k] if k else [count for count in _COUNTS if count < others] or [1]
    waves = [(trial.part(span), voters) for trial in trials for span, voters in trial.lookup(counts[-1] + 1).voters()]
    truths = np.concatenate([trial.store.take("targets", trial.own) for trial in trials if trial.own is not None])
    unit = 1.0 if classes is not None else float(np.abs(truths - truths.mean()).max()) or 1.0

    def loss(rule: Rule) -> float:
        estimates = np.concatenate([search.combine(rule, voters, classes) for search, voters in waves])
        return _squared_error(estimates, truths, classes, unit)

    @functools.cache
    def loss_at(position: int, kernel: str) -> float:
        return loss(Rule(counts[position], kernel, ridges))

    def descend(position: int, kernel: str) -> int:
        """Walk downhill in k, looking two steps ahead since the curve is noisy."""
        while True:
            around = range(max(0, position - reach), min(len(counts), position + reach + 1))
            if (best := min(around, key=lambda at: loss_at(at, kernel))) == position:
                return position
            position = best

    kernels = [weights] if weights else _KERNELS if ridges is None else _KERNELS[:2]
    reach = len(counts) if ridges is None else 1
    position = min(len(counts) - 1, 12)
    choices: list[tuple[float, int, Rule]] = []
    for kernel in kernels:
        position = descend(position, kernel)
        choices.append((loss_at(position, kernel), len(choices), Rule(counts[position], kernel, ridges)))
    least, _, rule = min(choices)
    if ridges is not None and loss(bounded := replace(rule, bounded=True)) < least:
        return bounded
    return rule


def _squared_error(estimates: FloatArray, truths: AnyArray, classes: Classes | None, unit: float) -> float:
    if classes is None:
        return float(np.mean(((estimates - truths) / unit) ** 2))
    hits = estimates[np.arange(len(truths)), classes.of_code[truths]]
    return float(np.mean(np.einsum("ij,ij->i", estimates, estimates) - 2 * hits + 1))
