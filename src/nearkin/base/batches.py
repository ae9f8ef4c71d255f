"""Check what comes with each row (its targets, weight, id and group), export and restore it, and find rows by id."""

import hashlib
import math
import sys
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import column_or_1d

from nearkin._arrays import AnyArray, BoolArray, Data, IntArray, State
from nearkin._errors import RowError
from nearkin.base.validation import check_count, check_ids, check_labels, check_row_weights, check_targets
from nearkin.store.labels import Labels, distinct
from nearkin.store.snapshot import IdHistory, Store, are_positions

# These are the two fields of a ``Batch`` beside its points.
Columns = tuple[dict[str, AnyArray], tuple[Labels, ...]]
AnyStore = TypeVar("AnyStore", bound=Store[Any])


def checked_columns(
    model: BaseEstimator,
    rows: int,
    y: Data,
    sample_weight: Data,
    ids: Data,
    groups: Data,
    store: Store | None = None,
    *,
    replaces: bool = False,
) -> Columns:
    """Make the columns and labels of a batch that starts a store, or joins one.

    An id that is stored already is refused, unless the batch ``replaces`` such rows.
    """
    columns, labels = _targets(model, y, rows, store)
    weights = check_row_weights(sample_weight, rows, allow_all_zero=True)
    columns["weights"] = np.broadcast_to(1.0, rows) if weights is None else weights
    if ids is not None:
        columns["ids"] = check_ids(ids, rows)
    elif replaces:
        raise ValueError("upsert needs ids, to tell which rows to replace. To store new rows only, call add.")
    if groups is not None:
        if store is not None and not store.has_groups:
            raise ValueError("The stored rows have no groups. Give groups to fit first.")
        columns["groups"] = group_codes(groups, rows)
    if store is None:
        return columns, labels
    old_rows = np.full(rows, -1) if ids is None else store.rows_of(columns["ids"])
    if ids is not None and not replaces and (old_rows >= 0).any():
        taken = columns["ids"].tolist()[(old_rows >= 0).argmax()]
        raise ValueError(f"The id {taken!r} is already stored. To replace that row, call upsert.")
    if groups is None and store.has_groups:
        # A new row is a group of its own, and a replaced row stays in its group.
        names = columns.get("ids", store.next_id + np.arange(rows)).tolist()
        columns["groups"] = np.array([_group_code(("row", name)) for name in names])
        is_stored = old_rows >= 0
        columns["groups"][is_stored] = store.take("groups", old_rows[is_stored])
    return columns, labels


def group_codes(groups: Data, rows: int) -> IntArray:
    """Give each label a non-negative integer that depends on nothing else, so that later rows join their groups."""
    given = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    if given.shape == (rows, 1):
        given = given[:, 0]
    if given.shape != (rows,):
        raise ValueError(f"groups has shape {given.shape}, but X has {rows} rows: expected ({rows},).")
    if given.dtype.kind in "iu" and given.min() >= 0 and given.max() < 2**62:
        return given.astype(np.int64)
    from pandas import isna

    if (missing := isna(given)).any():
        raise RowError("", missing.argmax(), None, " has no group.")
    names, which = distinct(given.astype("M8[us]") if given.dtype.kind == "M" else given)
    return np.array([_group_code(name) for name in names.tolist()])[which]


def export_columns(store: Store) -> dict[str, Any]:
    weights = store.column("weights")
    state = {
        "ids": store.column("ids"),
        "next_id": store.next_id,
        "id_history": store.id_history._asdict(),
        "weights": None if (weights == 1).all() else weights,
        "groups": store.column("groups") if store.has_groups else None,
        "targets": store.column("targets") if "targets" in store.segments[0].columns else None,
        "index": store.export_choice(),
    }
    if store.labels:
        # Only the classes in use are saved, so the label of a removed row leaves no trace.
        everyone = np.arange(len(store))
        state["targets"] = np.column_stack([store.classes_of(everyone, at) for at in range(len(store.labels))])
        state["classes"] = [labels.classes for labels in store.labels]
        state["declared"] = [labels.declared[labels.codes_in_use] for labels in store.labels]
    return state


def restored_columns(model: BaseEstimator, state: State, rows: int) -> Columns:
    """Check what ``export_columns`` wrote, as if a user had given it."""
    has_one_output = len(state.get("classes", ())) == 1
    y = np.squeeze(state["targets"], 1) if has_one_output else state["targets"]
    columns, labels = checked_columns(model, rows, y, state["weights"], state["ids"], state["groups"])
    if not labels:
        return columns, labels
    codes = np.array(state["targets"], dtype=np.int64)
    if codes.shape != (rows, len(state["classes"])):
        raise ValueError("There must be one label per row and output.")
    restored = []
    for column, classes, declared in zip(codes.T, state["classes"], state["declared"], strict=True):
        if not (0 <= column.min() <= column.max() < len(classes) and np.shape(classes) == np.shape(declared)):
            raise ValueError("A label lies outside the classes.")
        counts = np.bincount(column, minlength=len(classes))
        restored.append(Labels(np.array(classes), counts, np.array(declared, bool)))
    return columns | {"targets": codes.reshape(columns["targets"].shape)}, tuple(restored)


def with_saved_ids(store: AnyStore, state: State) -> AnyStore:
    """Give a restored store what ``export_columns`` saved of the past of its ids."""
    next_id = max(store.next_id, check_count("next_id", state["next_id"], 0))
    history = IdHistory(*(bool(state["id_history"][name]) for name in IdHistory._fields))
    return store.replace(next_id=next_id, id_history=history)


def rows_with_ids(store: Store, ids: Data) -> IntArray:
    """Find the distinct rows that have these ids, in ascending order."""
    wanted = check_ids(ids, unique=False)
    rows = store.rows_of(wanted)
    if (rows < 0).any():
        raise ValueError(f"No stored row has the id {wanted.tolist()[rows.argmin()]!r}.")
    # np.unique takes twenty times as long as this on half a million rows.
    rows.sort()
    differs_from_previous = rows[1:] > rows[:-1]
    return np.concatenate([rows[:1], rows[1:][differs_from_previous]])


def allowed_rows(store: Store, among: Data) -> IntArray:
    """List the rows that ``among`` names, in ascending order."""
    mask = _mask_in(store, among)
    return rows_with_ids(store, among) if mask is None else np.flatnonzero(mask)


def allowed_mask(store: Store, among: Data) -> BoolArray:
    """Mark the rows that ``among`` names."""
    if (mask := _mask_in(store, among)) is None:
        mask = np.zeros(len(store), dtype=bool)
        mask[rows_with_ids(store, among)] = True
    return mask


def _mask_in(store: Store, among: Any) -> BoolArray | None:
    """Return ``among`` as a new mask of the stored rows, or ``None`` if it holds ids."""
    values, rows = np.asarray(among), len(store)
    if values.dtype != bool:
        is_like_a_mask = (
            values.shape == (rows,) and values.dtype.kind in "iuf" and ((values == 0) | (values == 1)).all()
        )
        if is_like_a_mask and len(np.unique(values)) < rows:
            raise ValueError(
                f"among has a 0 or a 1 for each of the {rows:,} stored rows, so it looks like a mask, but numbers are "
                "taken for ids. Give True and False for a mask, such as np.asarray(among, dtype=bool)."
            )
        return None
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(among, pandas.Series) and (found := _rows_by_index(store, among.index)) is not None:
        # A row that the Series does not mention is not allowed, and a label that is no longer stored is passed over.
        mask = np.zeros(rows, dtype=bool)
        mask[found[values & (found >= 0)]] = True
        return mask
    if values.shape != (rows,):
        raise ValueError(f"A mask for among needs one value for each of the {rows:,} stored rows; got {values.shape}.")
    return values.copy()


def _rows_by_index(store: Store, index: Any) -> IntArray | None:
    """Find the row of each label in a mask's index, or return ``None`` if the labels are not meant as ids."""
    is_default = type(index).__name__ == "RangeIndex" and index.name is None and (index.start, index.step) == (0, 1)
    if is_default and not store.id_history.were_positions_at_fit:
        return None
    try:
        labels = check_ids(index.to_numpy())
    except ValueError:
        # Dates, say, or labels that repeat, cannot be ids.
        return None
    rows = store.rows_of(labels)
    if not (rows >= 0).any():
        return None
    if store.id_history.has_changed or len(rows) != len(store):
        return rows
    # The mask is as long as the rows that fit was given, so its index may just be that of the caller's frame.
    if (rows < 0).any():
        return None
    if store.id_history.were_positions_at_fit and index.name is None and not are_positions(rows):
        raise ValueError(
            "The index of among holds the stored ids in another order, so it is unclear which rows it marks. Pass "
            "among.sort_index() to match it by its index, or among.to_numpy() to take it in the order of the rows."
        )
    return rows


def _targets(model: BaseEstimator, y: Data, rows: int, store: Store | None) -> Columns:
    """Check a regressor's numbers, or turn a classifier's labels into codes.

    Numbers keep their shape. Codes have the shape (rows, outputs), or (rows,) in a model that takes only one output.
    """
    tags = get_tags(model)
    if tags.estimator_type not in ("classifier", "regressor"):
        return {}, ()
    has_classes = tags.estimator_type == "classifier"
    has_outputs = tags.target_tags.multi_output
    given = check_labels(model, y, rows) if has_classes else check_targets(model, y, rows)
    if given.ndim == 2 and (not has_outputs or (has_classes and given.shape[1] == 1)):
        given = column_or_1d(given, warn=True)
    outputs = given.size // rows
    shape = (outputs,) if has_classes and has_outputs else given.shape[1:]
    if store is not None:
        shape = store.target_shape
        if outputs != math.prod(shape):
            raise ValueError(f"y has {outputs} outputs, but the model has {math.prod(shape)}.")
    if not has_classes:
        return {"targets": given.reshape(rows, *shape)}, ()
    by_output = given.reshape(rows, outputs).T
    known = [Labels.none(each) for each in by_output] if store is None else store.labels
    codes, labels = zip(*map(Labels.with_rows, known, by_output), strict=True)
    return {"targets": np.column_stack(codes).reshape(rows, *shape)}, labels


def _group_code(name: object) -> int:
    """A whole number stands for itself. Any other label gets 62 bits of its hash."""
    if isinstance(name, int | float | np.integer) and 0 <= name < 2**62 and name % 1 == 0:
        return int(name)
    text = str(int(name) if isinstance(name, float) and name % 1 == 0 else name)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()) >> 2
