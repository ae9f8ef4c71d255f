"""What the eager models share: they keep a few coefficients instead of the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.estimators.validation import check_choice, check_row_weights


def weighted_rows(
    sample_weight: Data, points: FloatArray, targets: AnyArray
) -> tuple[FloatArray, AnyArray, FloatArray]:
    """The points, targets and weights of the rows whose weight is not zero."""
    weights = check_row_weights(sample_weight, len(points))
    if weights is None:
        return points, targets, np.ones(len(points))
    kept = slice(None) if weights.all() else weights > 0
    return points[kept], targets[kept], weights[kept]


def unless_auto(name: str, value: Any, check: Callable[..., Any], **options: Any) -> Any:
    """``None`` for "auto", and otherwise the checked value."""
    if isinstance(value, str):
        check_choice(f"{name}, if it is a word,", value, ["auto"])
        return None
    return check(name, value, **options)


def saved_array(state: dict[str, Any], key: str, *shape: int | None, finite: bool = True) -> FloatArray:
    """``state[key]`` as float64, if it is numeric and of this shape, in which ``None`` stands for any length."""
    values = np.asarray(state.get(key))
    fits = values.ndim == len(shape) and all(size in (None, had) for size, had in zip(shape, values.shape, strict=True))
    if not fits or values.dtype.kind not in "biuf" or (finite and not np.isfinite(values).all()):
        raise ValueError(f"The saved {key!r} must be {'finite ' * finite}numbers of shape {shape}; got {values.shape}.")
    return np.array(values, dtype=np.float64, order="C")
