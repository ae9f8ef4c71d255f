"""Checks, explanations and weights for the eager models, which keep a few coefficients instead of the rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray
from nearkin._errors import RowError
from nearkin.base.explanation import Explanation, target_columns
from nearkin.base.validation import check_choice, check_row_weights

MOST_EXPLAINED = 20_000_000


def check_answers(values: FloatArray, what: str = "prediction") -> FloatArray:
    """``values``, which have a row for each query, if all are finite."""
    if not (finite := np.isfinite(values)).all():
        row = int(np.argwhere(~finite)[0, 0])
        raise RowError(f"The {what} for ", row, None, " cannot be represented in float64. Rescale X or y.")
    return values


def check_coefficients(*arrays: FloatArray) -> None:
    """Refuse a fit whose coefficients have overflowed."""
    if not all(np.isfinite(each).all() for each in arrays):
        raise ValueError("The model's coefficients cannot be represented in float64. Rescale y.")


def check_finite_distances(points: FloatArray) -> FloatArray:
    """``points``, if the distances between them are finite."""
    # Each column's range is slow to find, so it is looked at only if some value is huge.
    is_huge = max(float(points.max()), -float(points.min())) > 1e300
    if is_huge and math.isinf(2 * math.hypot(*np.ptp(points / 2, axis=0))):
        raise ValueError("The distances between the rows of X cannot be represented in float64. Rescale X.")
    return points


def check_explained(queries: int, terms: int) -> None:
    """Refuse an explanation that would not fit in memory, before any of it is computed."""
    if queries * terms > MOST_EXPLAINED:
        raise ValueError(
            f"Explaining {queries:,} queries by {terms:,} terms each passes the limit of {MOST_EXPLAINED:,} entries. "
            "Explain fewer queries at a time."
        )


@np.errstate(over="ignore", invalid="ignore")
def explain_sum(
    predictions: AnyArray,
    *,
    constants: FloatArray,
    ids: AnyArray,
    values: FloatArray,
    weights: FloatArray,
    note: str,
    distances: FloatArray | None = None,
    terms: Sequence[str] | None = None,
    counts: AnyArray | None = None,
) -> Explanation:
    """Explain predictions that are a constant plus a sum of value x weight. The constant comes first, with id -1.

    ``values`` is (queries, terms); ``ids`` and ``distances`` broadcast to that, ``weights`` to (queries, terms,
    outputs), and ``constants`` to (queries, outputs). With ``counts``, each query has only that many of the terms.
    """
    queries, count = values.shape
    outputs = weights.shape[-1]

    def with_constant_first(first: Any, rest: AnyArray, *shape: int) -> AnyArray:
        """A column of the explanation, with the constant's entry before each query's others."""
        table = np.empty((queries, 1 + count, *shape), dtype=rest.dtype)
        table[:, 0], table[:, 1:] = first, rest
        return table.reshape(-1, *shape)

    columns = {"query": np.arange(queries).repeat(1 + count), "id": with_constant_first(-1, ids)}
    if terms is not None:
        columns["term"] = with_constant_first("1", np.array(terms, dtype=object))
    if distances is not None:
        columns["distance"] = with_constant_first(np.nan, distances)
    columns["value"] = with_constant_first(1.0, values)
    all_weights = with_constant_first(constants, weights, outputs)
    columns |= target_columns(all_weights, "weight")
    contributions = all_weights * columns["value"][:, None]
    check_answers(contributions.reshape(queries, -1), "explanation")
    columns |= target_columns(contributions, "contribution")
    if counts is not None:
        is_listed = (np.arange(1 + count) <= counts[:, None]).ravel()
        columns = {name: column[is_listed] for name, column in columns.items()}
    shown = [name for name in columns if name != "id" or terms is None]
    return Explanation(columns, predictions, shown=shown, note=note)


def weights_or_ones(sample_weight: Data, rows: int) -> FloatArray:
    """The checked row weights, or ones."""
    weights = check_row_weights(sample_weight, rows)
    return np.ones(rows) if weights is None else weights


def complete_by_refits(
    model: Any, predictions: FloatArray, unsure: BoolArray, points: FloatArray, targets: FloatArray, weights: FloatArray
) -> FloatArray:
    """Return the leave-one-out ``predictions`` in the targets' shape.

    Where the closed form is ``unsure``, because rounding may have spoiled it, they are overwritten by a real refit.
    """
    for row in np.flatnonzero(unsure):
        others = np.where(np.arange(len(points)) == row, 0.0, weights)
        predictions[row] = clone(model).fit(points, targets, others).predict(points[[row]])[0]
    return predictions.reshape(targets.shape)


def weighted_rows(
    sample_weight: Data, points: FloatArray, targets: AnyArray
) -> tuple[FloatArray, AnyArray, FloatArray]:
    """The points, targets and weights of the rows whose weight is not zero."""
    weights = weights_or_ones(sample_weight, len(points))
    kept = slice(None) if weights.all() else weights > 0
    return points[kept], targets[kept], weights[kept]


def unless_auto(name: str, value: Any, check: Callable[..., Any], **options: Any) -> Any:
    """``None`` for "auto", and otherwise the checked value."""
    if isinstance(value, str):
        check_choice(f"{name}, if it is a word,", value, ["auto"])
        return None
    return check(name, value, **options)
