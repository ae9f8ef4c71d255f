"""Each row's targets, weight, id and group: checked for a store, exported, and restored."""

import hashlib
import math
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import column_or_1d

from nearkin._arrays import AnyArray, Data, IntArray, State
from nearkin._errors import RowError
from nearkin.base.validation import check_ids, check_labels, check_row_weights, check_targets
from nearkin.store.labels import Labels, distinct
from nearkin.store.snapshot import Store

Columns = tuple[dict[str, AnyArray], tuple[Labels, ...]]


def checked_columns(
    model: BaseEstimator, rows: int, y: Data, sample_weight: Data, ids: Data, groups: Data, store: Store | None = None
) -> Columns:
    """The columns and labels of a ``Batch`` that starts a store, or joins one."""
    columns, labels = _targets(model, y, rows, store)
    weights = check_row_weights(sample_weight, rows, allow_all_zero=True)
    columns["weights"] = np.broadcast_to(1.0, rows) if weights is None else weights
    if ids is not None:
        columns["ids"] = given = check_ids(ids, rows)
        if store is not None and (taken := store.rows_of(given) >= 0).any():
            raise ValueError(f"The id {given.tolist()[taken.argmax()]!r} is already stored. Remove that row first.")
    if groups is not None:
        if store is not None and not store.has_groups:
            raise ValueError("The stored rows have no groups. Give groups to fit first.")
        columns["groups"] = group_codes(groups, rows)
    elif store is not None and store.has_groups:
        names = columns.get("ids", store.next_id + np.arange(rows)).tolist()
        columns["groups"] = np.array([_digest(("row", name)) for name in names])
    return columns, labels


def group_codes(groups: Data, rows: int) -> IntArray:
    """A non-negative integer for each label that depends on nothing else, so that later rows join their groups."""
    given = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    given = given[:, 0] if given.shape == (rows, 1) else given
    if given.shape != (rows,):
        raise ValueError(f"groups has shape {given.shape}, but X has {rows} rows: expected ({rows},).")
    if given.dtype.kind in "iu" and given.min() >= 0 and given.max() < 2**62:
        return given.astype(np.int64)
    from pandas import isna

    if (missing := isna(given)).any():
        raise RowError("", missing.argmax(), None, " has no group.")
    names, which = distinct(given.astype("M8[us]") if given.dtype.kind == "M" else given)
    return np.array([_digest(name) for name in names.tolist()])[which]


def export_columns(store: Store) -> dict[str, Any]:
    weights, names = store.column("weights"), store.segments[0].columns
    state = {
        "ids": store.column("ids"),
        "next_id": store.next_id,
        "weights": None if (weights == 1).all() else weights,
        "groups": store.column("groups") if store.has_groups else None,
        "targets": store.column("targets") if "targets" in names else None,
        "index": store.export_choice(),
    }
    if store.labels:
        everyone = np.arange(len(store))
        state["targets"] = np.column_stack([store.classes_of(everyone, at) for at in range(len(store.labels))])
        state["classes"] = [labels.classes for labels in store.labels]
        state["declared"] = [labels.declared[labels.codes_in_use] for labels in store.labels]
    return state


def restored_columns(model: BaseEstimator, state: State, rows: int) -> Columns:
    y = np.squeeze(state["targets"], 1) if len(state.get("classes", ())) == 1 else state["targets"]
    columns, labels = checked_columns(model, rows, y, state["weights"], state["ids"], state["groups"])
    if not labels:
        return columns, labels
    codes, restored = np.array(state["targets"], dtype=np.int64), []
    if codes.shape != (rows, len(state["classes"])):
        raise ValueError("There must be one label per row and output.")
    for column, classes, declared in zip(codes.T, state["classes"], state["declared"], strict=True):
        if not (0 <= column.min() <= column.max() < len(classes) and np.shape(classes) == np.shape(declared)):
            raise ValueError("A label lies outside the classes.")
        restored.append(
            Labels(np.array(classes), np.bincount(column, minlength=len(classes)), np.array(declared, bool))
        )
    return columns | {"targets": codes.reshape(columns["targets"].shape)}, tuple(restored)


def _targets(model: BaseEstimator, y: Data, rows: int, store: Store | None) -> Columns:
    """Numbers as they are shaped, or codes of shape (rows, outputs). A model of one output gets the shape (rows,)."""
    tags = get_tags(model)
    if tags.estimator_type not in ("classifier", "regressor"):
        return {}, ()
    has_classes, has_outputs = tags.estimator_type == "classifier", tags.target_tags.multi_output
    given = (check_labels if has_classes else check_targets)(model, y, rows)
    if given.ndim == 2 and (not has_outputs or (has_classes and given.shape[1] == 1)):
        given = column_or_1d(given, warn=True)
    shape = given.reshape(rows, -1).shape[1:] if has_classes and has_outputs else given.shape[1:]
    if store is not None and math.prod(shape) != math.prod(shape := store.target_shape):
        raise ValueError(f"y has {given.size // rows} outputs, but the model has {math.prod(shape)}.")
    if not has_classes:
        return {"targets": given.reshape(rows, *shape)}, ()
    outputs = given.reshape(rows, -1).T
    known = [Labels.none(each) for each in outputs] if store is None else store.labels
    codes, labels = zip(*map(Labels.with_rows, known, outputs), strict=True)
    return {"targets": np.column_stack(codes).reshape(rows, *shape)}, labels


def _digest(name: object) -> int:
    """Whole numbers stand for themselves. Other labels have 62 bits of their hash."""
    if isinstance(name, int | float | np.integer) and 0 <= name < 2**62 and name % 1 == 0:
        return int(name)
    text = str(int(name) if isinstance(name, float) and name % 1 == 0 else name)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()) >> 2
