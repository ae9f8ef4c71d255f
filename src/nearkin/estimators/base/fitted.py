"""Keep a model's fitted state in step with its columns and its parameters, in fit and in model files."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nearkin._arrays import FloatArray


@contextlib.contextmanager
def all_or_nothing(model: object) -> Iterator[None]:
    """Undo a fit that fails or is interrupted.

    Validation records the new width first, and the old state must never meet queries of that width.
    """
    before = dict(vars(model))
    try:
        yield
    except BaseException:
        vars(model).clear()
        vars(model).update(before)
        raise


def check_as_fitted(model: object, unchanged: bool) -> None:
    """Refuse to export state that loading would read under other parameters than it was fitted with."""
    if not unchanged:
        raise ValueError(f"This {type(model).__name__}'s parameters have changed since fit. Fit it again to save it.")


def saved_array(state: Mapping[str, Any], key: str, *shape: int | None, finite: bool = True) -> FloatArray:
    """``state[key]`` as float64, if it is numeric and of this shape, in which ``None`` stands for any length."""
    values = np.asarray(state.get(key))
    fits = values.ndim == len(shape) and all(size in (None, had) for size, had in zip(shape, values.shape, strict=True))
    if not fits or values.dtype.kind not in "biuf" or (finite and not np.isfinite(values).all()):
        raise ValueError(f"The saved {key!r} must be {'finite ' * finite}numbers of shape {shape}; got {values.shape}.")
    return np.array(values, dtype=np.float64, order="C")
