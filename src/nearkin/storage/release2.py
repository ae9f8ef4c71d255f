"""Turn the state of format 2 into that of format 3."""

import numpy as np

from nearkin._arrays import State

# The texts that are now read as missing cells. In an old model they may be levels, and must stay so.
_MARKS = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
_MARKS |= {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}


def upgrade(name: str, parameters: State, state: State) -> State:
    """The state of a model of the public class ``name``, in format 3."""
    state = _with_todays_schema(state)
    if "ids" in state and "index" in state:
        state = _with_id_history(state)
    if "goal" in state.get("index", ()):
        state = _with_index_to_train(state)
    if name == "NearestNeighbors":
        state = {**state, "metadata": None}
    if name in ("TableClassifier", "TableRegressor"):
        state = _table_model(state)
    elif name == "TableOutlierDetector":
        state = _outlier_detector_to_refit(state)
    elif name == "KrigingRegressor":
        state = _kriging_of_all_values_as_they_are(state)
    elif name == "RBFInterpolant":
        state = _interpolant_with_scales(state)
    elif "encoding" in state:
        state = _encoding_with_folds(state)
    return state


def _with_index_to_train(state: State) -> State:
    """The approximate index of format 2 could fall short of its recall. Today's is trained as the file is loaded."""
    goal = {**state["index"]["goal"], "is_trained": False, "changes_left": 0, "cells": None}
    return {**state, "index": {**state["index"], "goal": goal}}


def _with_id_history(state: State) -> State:
    """Format 2 did not record where the ids came from. They are taken to have been positions if they still are."""
    ids = np.asarray(state["ids"])
    are_positions = ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids)))
    return {**state, "id_history": {"were_positions_at_fit": are_positions, "has_changed": False}}


def _table_model(state: State) -> State:
    """A plain vote is kept as it was. Local planes and trees' scores as coordinates are gone, and so is the say that a
    column of weight 0 had. A model with any of those gets no predictor, so that it is fitted again to its stored rows.
    """
    encoding, rule = state["encoding"], state["rule"]
    kept = {key: value for key, value in state.items() if key not in ("encoding", "rule", "calibration")}
    further = {} if state["frame_index"] is None else {"index": state["frame_index"]}
    if rule["ridges"] is not None or encoding["scorer"] is not None or not np.all(encoding["multipliers"]):
        return kept | {"predictor": None, "column_types": _column_types(encoding), "further_columns": further}

    old = state["calibration"]
    predictor = {
        "encoding": _encoding_with_folds(state)["encoding"],
        "first_guess": None,
        "k": rule["k"],
        "weights": rule["weights"],
        # The names have moved: the old "bias" was the power of the class frequencies, and "sharpness" that of the vote.
        "calibration": {"sharpness": old["bias"], "trust": old["sharpness"], "smoothing": old["smoothing"]},
        "classes": [],
        "importances": None,
        "has_wild_rows": False,
        "class_weight": state["class_weight"],
    }
    further["folds"] = np.full(len(state["ids"]), -1, np.int8)
    no_record = {key: np.asarray(values)[:0] for key, values in state["record"].items()}
    added = {"added_record": no_record, "backtest": no_record, "time_column": None, "target_name": None}
    return kept | added | {"predictor": predictor, "further_columns": further, "leaking_columns": []}


def _column_types(encoding: State) -> State:
    """The ordered categories and the pairs of coordinates, which a new fit must be told."""
    orders = {each["columns"][0]: each["order"] for each in encoding["codings"] if each.get("order")}
    places = [tuple(each["columns"]) for each in encoding["codings"] if each["kind"] == "place"]
    return {"orders": orders, "places": places}


def _outlier_detector_to_refit(state: State) -> State:
    """The score has been replaced, so the detector is fitted again to its stored rows, copies included."""
    stored_rows = _stored_row_of_each_fitted_row(state)
    old = state["rows"]
    cells = {name: np.asarray(values)[stored_rows] for name, values in old["cells"].items()}
    return {
        "rows": {**old, "cells": cells, "ids": np.asarray(old["ids"])[stored_rows]},
        "column_types": _column_types(state["encoding"]),
        "n_neighbors": state["n_neighbors"],
        "scores": None,
    }


def _stored_row_of_each_fitted_row(state: State) -> list[int]:
    """Format 2 stored each distinct row once, in order, with a count. A copy is known by having its row's score.

    If two different rows with copies had the very same score, the order may be off, but every row is still there.
    """
    copies = np.asarray(state["copies"], np.int64).tolist()
    unplaced_copies: dict[float, list[int]] = {}
    stored_rows, next_row = [], 0
    for score in np.asarray(state["scores"]).tolist():
        if unplaced_copies.get(score):
            stored_rows.append(unplaced_copies[score].pop())
        elif next_row < len(copies):
            stored_rows.append(next_row)
            unplaced_copies.setdefault(score, []).extend([next_row] * (copies[next_row] - 1))
            next_row += 1
    left_over = [row for rows in unplaced_copies.values() for row in rows]
    return stored_rows + left_over


def _encoding_with_folds(state: State) -> State:
    """An encoding now lists the columns that have no say, and a category may have effects for each fold."""
    codings = [{**each, "folds": 0} for each in state["encoding"]["codings"]]
    return {**state, "encoding": {**state["encoding"], "codings": codings, "unused": ()}}


def _with_todays_schema(state: State) -> State:
    """Format 3 lists the columns that are stored, and has a spelling for every column that is used."""
    if isinstance(state.get("rows"), dict) and "schema" in state["rows"]:
        return {**state, "rows": _with_todays_schema(state["rows"])}
    if "schema" not in state:
        return state
    schema = state["schema"]
    kinds, spellings = schema["kinds"], dict(schema["spellings"])
    # Release 1 kept no spellings. It read a workbook's times of day as dates, and took errors such as #REF! for levels.
    for name in kinds.keys() - spellings.keys():
        if kinds[name] == "date":
            spellings[name] = {"epoch": "1899-12-31"}
        elif kinds[name] in ("category", "ordered", "text"):
            cells = set(state["cells"][name]) if "cells" in state else _MARKS
            spellings[name] = {"not_na": sorted(_MARKS & cells)}
    kept = [name for name, kind in kinds.items() if kind != "ignore" and name != schema["id_column"]]
    return {**state, "schema": {**schema, "spellings": spellings, "kept": kept}}


def _kriging_of_all_values_as_they_are(state: State) -> State:
    """Format 2 took no logarithms, set no outlier apart, widened no variance, and had no anisotropy on the globe."""
    return {**state, "log_shift": None, "outliers": (), "widening": None, "centre": (0.0, 0.0)}


def _interpolant_with_scales(state: State) -> State:
    """The oldest interpolants scaled neither their columns nor their values, and kept no training rows."""
    outputs = len(state["coefficients" if "coefficients" in state else "values"][0])
    return {"scales": [1.0] * len(state["sites"][0]), "value_units": [1.0] * outputs, "rows": None, **state}
