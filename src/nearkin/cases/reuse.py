"""Propose a solution to a query from the solutions of the cases most like it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.cases.adaptation import local_slopes, reuse_weights
from nearkin.cases.retrieval import ByColumn, Cases, Matches, Where
from nearkin.data.table import Column, read_column

Rule = Callable[[dict[str, Any], dict[str, Any]], Any]

_FEWEST_FOR_SLOPES = 20
_CASES_PER_SLOPE = 5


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
    asked = cases.compared({name: value for name, value in query.items() if cases[name] is not solution})
    rows = cases.passing(where)
    rows = rows[~(np.isnan(solution.positions) if is_number else solution.column.missing)[rows]]
    if not len(rows):
        raise ValueError(f"No case{'' if where is None else ' that passes the filter'} has a {solution.name!r}.")
    matches = cases.best(asked, k, rows)
    weights = reuse_weights(matches.similarity)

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
        around = cases.best(asked, max(k, _FEWEST_FOR_SLOPES, _CASES_PER_SLOPE * len(asked)), rows).rows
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
        change = cases[name].change(value)
        feature = cases[name].closeness(value) if change is None else cases[name].positions
        features.append(feature[rows])
        changes.append(1 - feature[rows] if change is None else change[rows])
    return np.column_stack(features), np.nan_to_num(np.column_stack(changes))
