"""One model, and more queries than a machine holds."""

import copy
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data
from nearkin.distributed.chunks import row_blocks, with_whole_rows
from nearkin.distributed.sharded import Sharded


def predict_partitions(model: BaseEstimator, X: Data, method: str = "predict") -> da.Array | dd.Series | dd.DataFrame:
    """Apply a fitted model to each chunk of a Dask collection, lazily.

    Each worker receives the model once, and builds its index once. One row is predicted at once, to learn the
    result's shape and to report columns that do not fit.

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
    empty = _empty_answer(model, method, X)
    if isinstance(X, da.Array):
        axes = "ikl"[: empty.ndim]
        widths = dict(zip(axes[1:], empty.shape[1:], strict=True))
        operands = with_whole_rows(X), "ij", shared, None, method, None, _Empty(empty), None
        return da.blockwise(_of_block, axes, *operands, new_axes=widths, concatenate=True, meta=empty)
    is_by_class = method.endswith("proba") and hasattr(model, "classes_")
    template = _Empty(empty, model.classes_ if is_by_class else None)
    meta = _of_partition(X._meta, None, method, template)
    return X.map_partitions(_of_partition, shared, method, template, meta=meta, enforce_metadata=False)


class _Empty:
    """The answer for no rows, and the names of its columns."""

    def __init__(self, answer: AnyArray, columns: AnyArray | None = None) -> None:
        self.answer, self.columns = answer, columns


def _empty_answer(model: BaseEstimator, method: str, X: Data) -> AnyArray:
    for block in row_blocks(X):
        if (row := dask.delayed(_first_row)(block).compute()).shape[0]:
            answer = getattr(model, method)(row)
            if isinstance(answer, list | tuple) or np.ndim(answer) not in (1, 2, 3):
                raise ValueError(f"{method} must give one array, with a row for each query.")
            return np.asarray(answer)[:0]
    raise ValueError("X has no rows; at least one is needed.")


def _first_row(block: Data) -> Data:
    return block.iloc[:1] if hasattr(block, "iloc") else block[:1]


def _of_block(block: Data, model: BaseEstimator, method: str, empty: _Empty) -> AnyArray:
    return np.asarray(getattr(model, method)(block)) if block.shape[0] else empty.answer


def _of_partition(frame: pd.DataFrame, model: BaseEstimator, method: str, empty: _Empty) -> pd.Series | pd.DataFrame:
    answer = _of_block(frame, model, method, empty)
    if answer.ndim == 1:
        return pd.Series(answer, frame.index, name="prediction")
    return pd.DataFrame(answer.reshape(len(answer), int(np.prod(answer.shape[1:]))), frame.index, empty.columns)
