"""Propose a solution to a query from the solutions of the cases most like it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.cases.retrieval import ByColumn, Cases, Matches
from nearkin.data.conditions import Where
from nearkin.data.table import Column, read_column

Rule = Callable[[dict[str, Any], dict[str, Any]], Any]

# The slopes that adapt a solution are fitted to at least this many cases, and this many for each attribute asked for.
_FEWEST_FOR_SLOPES = 20
_CASES_PER_SLOPE = 5
# The ridges run from no adaptation at all to so little shrinkage that an exactly linear relation is kept.
_RIDGES = np.array([np.inf, *np.logspace(1.5, -3, 10), 1e-6, 1e-12])
_ROUNDING_NOISE = 1e-8


@dataclass(frozen=True)
class Proposal:
    """An answer, and the cases, weights and adapted solutions that make it."""

    answer: Any
    matches: Matches
    weights: FloatArray
    adapted: AnyArray


def propose(cases: Cases, query: ByColumn, target: Hashable, k: int, where: Where, adapt: bool | Rule) -> Proposal:
    """The weighted mean of the ``k`` best cases' adapted solutions, or their weighted vote if these are not numbers."""
    solution = cases[target]
    is_number = solution.kind == "number"
    asked = cases.usable_query({name: value for name, value in query.items() if cases[name] is not solution})
    is_unsolved = np.isnan(solution.positions) if is_number else solution.column.missing
    rows = cases.rows_where(where)
    rows = rows[~is_unsolved[rows]]
    if not len(rows):
        raise ValueError(f"No case{'' if where is None else ' that passes the filter'} has a {solution.name!r}.")
    matches = cases.most_similar(asked, k, rows)
    weights = _inverse_distance_weights(matches.similarity)

    adapted = solution.column.take(matches.rows)
    if callable(adapt):
        adapted = read_column(solution.name, [adapt(dict(query), cases.case(row)) for row in matches.rows])
        if adapted.missing.any():
            raise ValueError(f"adapt gave no solution for case {cases.ids[matches.rows[adapted.missing]][0]}.")
    if not is_number:
        codes, cells = adapted.distinct
        # Codes count up from the best case, which therefore wins a tied vote.
        return Proposal(cells[np.bincount(codes, weights).round(12).argmax()], matches, weights, adapted.values)
    spelling = solution.column.spelling
    values = adapted.spelled(spelling).numbers()
    if adapt and not callable(adapt):
        around = cases.most_similar(asked, max(k, _FEWEST_FOR_SLOPES, _CASES_PER_SLOPE * len(asked)), rows).rows
        features, changes = _differences(cases, asked, around)
        values = values + changes[:k] @ local_slopes(features, solution.positions[around])
    if spelling.kind in ("time", "duration"):
        times = Column(solution.name, np.append(values, weights @ values), spelling=spelling).shown()
        return Proposal(times[-1], matches, weights, times[:-1])
    return Proposal(float(weights @ values), matches, weights, values)


def _differences(cases: Cases, asked: Mapping[str, object], rows: IntArray) -> tuple[FloatArray, FloatArray]:
    """Each attribute as a number for some cases, and the change in it that would meet the query.

    An attribute without an order counts by its similarity to the query, which should be 1.
    """
    features, changes = [], []
    for name, value in asked.items():
        change = cases[name].shortfalls(value)
        feature = cases[name].similarities(value) if change is None else cases[name].positions
        features.append(feature[rows])
        changes.append(1 - feature[rows] if change is None else change[rows])
    return np.column_stack(features), np.nan_to_num(np.column_stack(changes))


def _inverse_distance_weights(similarity: FloatArray) -> FloatArray:
    """Weights in proportion to 1 / (1 - similarity). Perfect matches share all of the weight."""
    distance = 1 - similarity
    weights = (distance == 0).astype(float) if (distance == 0).any() else 1 / distance
    return weights / weights.sum()


def local_slopes(features: FloatArray, solutions: FloatArray) -> FloatArray:
    """The change in solution per unit of each feature among some cases. A NaN feature counts as the average.

    The ridge penalty is the one with the least leave-one-out error, so slopes that the cases do not bear out vanish.
    """
    slopes = np.zeros(features.shape[1])
    if len(features) < 3:
        return slopes
    present = ~np.isnan(features)
    means = np.nansum(features / np.maximum(present.sum(axis=0), 1), axis=0)
    varies = np.fmax.reduce(features) > np.fmin.reduce(features)
    centred = np.where(present, features - means, 0)[:, varies]
    # Each feature is scaled to length 1, in two steps so that no square overflows.
    sizes = np.abs(centred).max(axis=0)
    sizes *= np.linalg.norm(centred / sizes, axis=0)
    left, singular, right = np.linalg.svd(centred / sizes, full_matrices=False)
    # Attributes that move together leave directions made of rounding noise, which a small ridge would blow up.
    is_real = singular > _ROUNDING_NOISE * singular.max(initial=0)
    left, singular, right = left[:, is_real], singular[is_real], right[is_real]
    deviations = solutions - solutions.mean()
    ridge = _RIDGES[_leave_one_out_errors(left, singular, deviations).argmin()]
    slopes[varies] = right.T @ (singular / (singular**2 + ridge) * (left.T @ deviations)) / sizes
    return slopes


def _leave_one_out_errors(left: FloatArray, singular: FloatArray, deviations: FloatArray) -> FloatArray:
    """The summed absolute leave-one-out error for each ridge, which is each residual over one minus its leverage.

    Both are computed as the plain fit's part plus the ridge's. The plain fit passes exactly through a case that alone
    has some trait. We set its parts to zero there, since their rounding errors would swamp those of a small ridge.
    """
    explained = left.T @ deviations
    one_minus_leverage = 1 - 1 / len(left) - (left**2).sum(axis=1)
    residuals = deviations - left @ explained
    is_alone = one_minus_leverage < _ROUNDING_NOISE
    one_minus_leverage[is_alone] = residuals[is_alone] = 0
    shrinkage = 1 / (1 + singular**2 / _RIDGES[:, None])
    errors = (residuals + (shrinkage * explained) @ left.T) / (one_minus_leverage + shrinkage @ (left**2).T)
    return np.asarray(np.abs(errors).sum(axis=1))
