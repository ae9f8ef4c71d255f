"""Apply one fitted model to more queries than a machine can hold."""

import copy
import uuid
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray
from nearkin.distributed.chunks import row_blocks, with_whole_rows
from nearkin.distributed.sharded import Sharded


def predict_partitions(
    model: BaseEstimator, X: da.Array | dd.DataFrame, method: str = "predict"
) -> da.Array | dd.Series | dd.DataFrame:
    """Apply a fitted model to each chunk of a Dask collection, lazily.

    Each worker receives the model once, and builds its index once. The first row is predicted immediately, to learn
    the result's shape and to report columns that do not fit.

    Parameters
    ----------
    model : estimator
        Any fitted model that fits in a worker's memory, such as a table model or a scikit-learn pipeline.
    X : Dask array or data frame of shape (queries, columns)
        Chunks may be uneven, empty or of unknown length.
    method : str, default="predict"
        Any method that gives an array with a row per query, such as ``"predict_proba"`` or ``"familiarity"``.

    Returns
    -------
    Dask array, series or data frame
        An array for an array. For a frame, a series named ``prediction`` or else a frame, with the same index.

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin import ShepardRegressor
    >>> model = ShepardRegressor().fit([[0], [3]], [10, 20])
    >>> predict_partitions(model, da.arange(4, chunks=2)[:, None]).compute()
    array([10., 12., 18., 20.])
    """
    if isinstance(model, Sharded):
        raise ValueError("A Sharded model is on the workers already. Give the queries to its own predict.")
    if not dask.is_dask_collection(X):
        raise ValueError(f"X must be a Dask array or data frame; got {type(X).__name__}.")
    if not callable(getattr(model, method, None)):
        raise ValueError(f"{type(model).__name__} has no method {method!r}.")
    if hasattr(model, "__sklearn_tags__"):
        check_is_fitted(model)
    # The copy keeps a later add, remove or fit from changing a result that has not been computed yet.
    shared = dask.delayed(copy.copy(model), name=f"model-{uuid.uuid4().hex}", traverse=False)
    empty = _answer_for_no_rows(model, method, X)
    is_by_class = method.endswith("proba") and hasattr(model, "classes_")
    answerer = _BlockAnswerer(method, empty, model.classes_ if is_by_class else None)
    if isinstance(X, da.Array):
        # In Dask's index notation, i runs over the rows, j over the columns, and k and l over an answer's own axes.
        axes = "ikl"[: empty.ndim]
        new_axes = dict(zip(axes[1:], empty.shape[1:], strict=True))
        operands = with_whole_rows(X), "ij", shared, None
        return da.blockwise(answerer.of_array, axes, *operands, new_axes=new_axes, concatenate=True, meta=empty)
    meta = answerer.of_frame(X._meta, model)
    return X.map_partitions(answerer.of_frame, shared, meta=meta, enforce_metadata=False)


class _BlockAnswerer:
    """Calls a model's method on a block. Models refuse a block without rows, so that gets the answer ``empty``."""

    def __init__(self, method: str, empty: AnyArray, column_names: AnyArray | None) -> None:
        self.method = method
        self.empty = empty
        self.column_names = column_names

    def of_array(self, block: Any, model: BaseEstimator) -> AnyArray:
        if not block.shape[0]:
            return self.empty
        return np.asarray(getattr(model, self.method)(block))

    def of_frame(self, frame: pd.DataFrame, model: BaseEstimator) -> pd.Series | pd.DataFrame:
        answer = self.of_array(frame, model)
        if answer.ndim == 1:
            return pd.Series(answer, frame.index, name="prediction")
        width = int(np.prod(answer.shape[1:]))
        return pd.DataFrame(answer.reshape(len(answer), width), frame.index, self.column_names)


def _answer_for_no_rows(model: BaseEstimator, method: str, X: Any) -> AnyArray:
    """An empty array with the type and shape of the answers, which are learned by asking about the first row."""
    for block in row_blocks(X):
        row = dask.delayed(_first_row)(block).compute()
        if not row.shape[0]:
            continue
        answer = getattr(model, method)(row)
        if isinstance(answer, list | tuple) or np.ndim(answer) not in (1, 2, 3):
            raise ValueError(f"{method} must give one array, with a row for each query.")
        return np.asarray(answer)[:0]
    raise ValueError("X has no rows; at least one is needed.")


def _first_row(block: Any) -> Any:
    return block.iloc[:1] if hasattr(block, "iloc") else block[:1]
