"""Find the copies among a caller's rows, whatever form they come in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, Data, IntArray, Points
from nearkin.learn.neighbors.copies import leave_out_groups
from nearkin.tables.columns.inference import USED_KINDS, infer_types
from nearkin.tables.columns.table import Table, read_table


def copies_and_groups(
    X: Data, y: AnyArray | None, groups: IntArray | None = None, column_types: Mapping[Any, Any] | None = None
) -> IntArray | None:
    """``leave_out_groups`` for a table, an array or a list of documents. Copies may differ in a column of ids."""
    if y is not None and y.dtype.kind not in "biuf":
        y = pd.factorize(y.reshape(-1))[0].reshape(y.shape)
    points = _points(X, column_types)
    if y is not None and len(y) != points.shape[0]:
        raise ValueError(f"X has {points.shape[0]} rows, but y has {len(y)}.")
    return leave_out_groups(points, y, groups)


def declared_types(parameters: Mapping[str, Any]) -> dict[Any, Any]:
    """The column types among an estimator's deep parameters, its ``id_column`` included."""
    named = {key.rpartition("__")[2]: value for key, value in parameters.items()}
    ids = {} if named.get("id_column") is None else {named["id_column"]: "id"}
    return {**(named.get("column_types") or {}), **ids}


def table_codes(table: Table, kinds: Mapping[str, str]) -> Points:
    """A number for each cell of the columns in use, equal where the cells are."""
    columns: list[AnyArray] = [np.zeros(table.rows)]
    for name, column in table.columns.items():
        if kinds[name] in USED_KINDS:
            # Whole numbers would pass for levels, which repeat by chance as texts and times do not.
            is_free = kinds[name] in ("text", "date")
            columns.append(column.values if column.values.dtype.kind in "biuf" else column.distinct[0] + is_free / 2)
    return np.column_stack(columns)


def _points(X: Data, column_types: Mapping[Any, Any] | None) -> Points:
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, list | tuple | np.ndarray) and len(X) and not isinstance(X[0], Mapping):
        X = np.asarray(X, dtype=object if isinstance(X[0], str) else None).reshape(len(X), -1)
        if X.dtype.kind in "biuf":
            return X
    table = read_table(X)
    return table_codes(table, infer_types(table, column_types).kinds)
