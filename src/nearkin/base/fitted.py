"""A model's fitted state: make ``fit`` all or nothing, and pass state to and from a model file."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import has_fit_parameter

from nearkin._arrays import Data, FloatArray, State
from nearkin.base.targets import Regressor, TargetCodec, check_same_order

Record = TypeVar("Record")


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
    """Those of the arguments that a model's ``fit`` takes, under the names by which they reach its parts."""
    if hasattr(model, "steps"):
        return {
            f"{step_name}__{name}": values
            for step_name, step in model.steps
            for name, values in fit_arguments(step, given).items()
        }
    taken = {name: values for name, values in given.items() if _takes(model, name)}
    if hasattr(model, "param_grid"):
        # A search passes its arguments on to its estimator, except for the groups, which it reads itself.
        taken |= fit_arguments(model.estimator, {name: values for name, values in given.items() if name != "groups"})
    return taken


def _takes(model: BaseEstimator, name: str) -> bool:
    """Whether ``fit`` has this parameter, and the user has not declined it with ``set_fit_request``."""
    if not (hasattr(model, "fit") and has_fit_parameter(model, name)):
        return False
    if not isinstance(model, BaseEstimator):
        return True
    # The base class's method gives the estimator's own requests, where a subclass's may give those of its parts.
    return BaseEstimator.get_metadata_routing(model).fit.requests.get(name) is not False


def to_state(record: Any, keys: Sequence[str]) -> dict[str, Any]:
    """The fields of a dataclass or named tuple, in their order, under one key each.

    The keys are explicit so that renaming a field cannot change a model file.
    """
    values = (
        record if isinstance(record, tuple) else [getattr(record, each.name) for each in dataclasses.fields(record)]
    )
    return dict(zip(keys, values, strict=True))


def from_state(kind: Callable[..., Record], state: State, keys: Sequence[str]) -> Record:
    """Rebuild what ``to_state`` gave."""
    return kind(*(state[key] for key in keys))
