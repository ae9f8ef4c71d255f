"""Helpers for a model's fitted state: make ``fit`` all or nothing, and check the arrays that a model file holds."""

import contextlib
from collections.abc import Iterator

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import has_fit_parameter

from nearkin._arrays import Data, FloatArray, State
from nearkin.base.targets import Regressor, TargetCodec, check_same_order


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


@contextlib.contextmanager
def fitting(model: object, X: Data, y: Data) -> Iterator[None]:
    """The body of a ``fit``, which is all or nothing. A regressor remembers how its targets are written."""
    with all_or_nothing(model):
        check_same_order(X, y)
        if isinstance(model, Regressor):
            model._target_form = TargetCodec.of(y).form
        yield


def saved_array(state: State, key: str, *shape: int | None, finite: bool = True) -> FloatArray:
    """``state[key]`` as float64, if it is numeric and of this shape, in which ``None`` stands for any length."""
    values = np.asarray(state.get(key))
    fits = values.ndim == len(shape) and all(size in (None, had) for size, had in zip(shape, values.shape, strict=True))
    if not fits or values.dtype.kind not in "biuf" or (finite and not np.isfinite(values).all()):
        wanted = "finite numbers" if finite else "numbers"
        raise ValueError(f"The saved {key!r} must be {wanted} of shape {shape}; got {values.shape}.")
    return np.array(values, dtype=np.float64, order="C")


def fit_arguments(model: BaseEstimator, given: dict[str, Data]) -> dict[str, Data]:
    """Those of the arguments that a model's ``fit`` takes, by the names under which they reach its parts."""
    if hasattr(model, "steps"):
        return {f"{name}__{key}": it for name, step in model.steps for key, it in fit_arguments(step, given).items()}
    inner = fit_arguments(model.estimator, given) if hasattr(model, "param_grid") else {}
    own = {key: it for key, it in given.items() if hasattr(model, "fit") and has_fit_parameter(model, key)}
    return own | {key: it for key, it in inner.items() if key.endswith("sample_weight")}
