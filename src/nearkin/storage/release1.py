"""What the first release stored.

``upgrade`` lifts its state to format 2. Its pickles held raw attributes, and objects of classes that no longer exist,
which load as the stand-ins in ``old_names``. ``state_of`` first turns those into the state that its model files hold.
A user may have changed a parameter after ``fit``, so for a pickle the settings come from the fitted objects.
"""

from typing import Any

from nearkin._arrays import State

# The RBF kernels in the order of their codes, which start at 1.
_KERNELS = "linear thin_plate_spline cubic quintic multiquadric inverse_multiquadric inverse_quadratic gaussian"
_NUMBER_KEYS = "origin unit bent centre scale deviation marks_missing order"
_CODINGS = {
    "NumberCoding": ("number", _NUMBER_KEYS),
    "DateCoding": ("date", f"{_NUMBER_KEYS} cycles"),
    "PlaceCoding": ("place", "axes centre scale marks_missing"),
    "CategoryCoding": ("category", "levels one_hot"),
    "TextCoding": ("text", "terms rarest alone"),
}


def upgrade(name: str, parameters: State, state: State) -> State:
    """Format 2 added groups, spellings, the choice of index, and the settings that a model was fitted with."""
    state = dict(state)
    defaults = _fitted_settings(name, parameters, state)
    is_lazy = "ids" in state and "next_id" in state and name != "CaseBase"
    if is_lazy:
        defaults |= {"weights": None, "groups": None, "targets": None}
        defaults["index"] = {"algorithm": parameters.get("algorithm", "auto")}
    if name in ("TableClassifier", "TableRegressor"):
        defaults |= {"class_weight": None, "frame_index": None, "notes": []}
    if name == "TableClassifier":
        # It had one output, and now has an entry for each.
        state["targets"] = state["targets"][:, None]
        state["classes"] = [state["classes"]]
        state["declared"] = [state["declared"]]
    if "schema" in state:
        state["schema"] = {**state["schema"], "spellings": {}}
    if "encoding" in state:
        codings = [{"topics": 0, "effects": None, **each} for each in state["encoding"]["codings"]]
        state["encoding"] = {**state["encoding"], "codings": codings, "scorer": None}
    if name == "CaseBase":
        state["attributes"] = [{**each, "spelling": None} for each in state["attributes"]]
    return defaults | state


def _fitted_settings(name: str, parameters: State, state: State) -> dict[str, Any]:
    """The settings that format 1 left in the parameters."""
    if name in ("LoessRegressor", "LoessClassifier"):
        settings = {key: parameters[key] for key in ("n_neighbors", "bandwidth", "kernel", "degree")}
        settings["span"] = state["span"]
        settings["robust_iterations"] = parameters.get("robust_iterations", 0)
        settings["tolerance"] = parameters["tolerance"] if parameters.get("surface") == "interpolate" else None
        settings["alpha"] = parameters.get("alpha", 0.0)
        return {"settings": settings}
    keys = {
        "LeastSquaresRegressor": ["degree", "interactions"],
        "RBFNetworkRegressor": ["normalize"],
        "RBFNetworkClassifier": ["normalize"],
        "RBFInterpolant": ["kernel", "degree", "n_neighbors"],
    }
    return {key: parameters[key] for key in keys.get(name, [])}


def state_of(name: str, old: State) -> State | None:
    """The state in a pickle's attributes. It is ``None`` for a model that was not fitted, or that has no state."""
    if "_store" in old:
        return _table(old["_store"]) if name.startswith("Table") else _lazy(old)
    if "_fitted" in old:
        schema, encoding, projection = old["_fitted"]
        return {"schema": vars(schema), "encoding": _encoding(encoding), "projection": vars(projection)}
    # Each of the other models is known by the attribute that held its fit.
    converters = {"_fit": _least_squares, "_units": _network, "_model": _interpolant, "_cases": _cases}
    for attribute, convert in converters.items():
        if attribute in old:
            return convert(old)
    return None


def _picked(record: object, keys: str) -> dict[str, Any]:
    """Some of a stand-in's attributes, whose names ``keys`` separates by spaces."""
    return {key: vars(record)[key] for key in keys.split()}


def _lazy(old: State) -> State:
    points, columns, metric, algorithm, labels, next_id = old["_store"]
    metric = vars(metric)
    given = {"w": metric["weights"], "VI": metric["inverse_covariance"], **metric["options"]}
    params = {key: each for key, each in given.items() if each is not None}
    state = {**columns, "points": points, "next_id": next_id, "index": {"algorithm": algorithm}}
    state |= {"metric": metric | {"params": params}, "power": old.get("power_")}
    if labels is not None:
        state |= {"classes": [each.values for each in labels], "declared": [each.declared for each in labels]}
    if "_scales" in old:
        settings = vars(old["_settings"]) | {"robust_iterations": old["_settings"].passes}
        state |= vars(old["_scales"]) | {"span": settings["span"], "settings": settings}
    return state


def _table(store: Any) -> State:
    facts, columns = store.facts, store.columns
    classes = {"classes": facts.labels.values, "declared": facts.labels.declared} if facts.labels else {}
    return {
        "cells": {name.removeprefix("cells:"): cells for name, cells in columns.items() if name.startswith("cells:")},
        "ids": columns["ids"],
        "targets": columns["targets"],
        "next_id": store.next_id,
        "schema": vars(facts.schema),
        "encoding": _encoding(facts.encoding),
        "rule": vars(facts.rule),
        "record": facts.record._asdict(),
        "calibration": facts.calibration._asdict(),
        **_picked(facts, "fitted_rows changes has_new_class"),
        **classes,
    }


def _encoding(encoding: Any) -> State:
    kinds = [_CODINGS[type(each).__name__] for each in encoding.codings]
    pairs = zip(encoding.codings, kinds, strict=True)
    codings = [{"kind": kind, **_picked(each, f"columns {keys}")} for each, (kind, keys) in pairs]
    return {"codings": codings, **_picked(encoding, "multipliers p imputation compact relevance")}


def _least_squares(old: State) -> State:
    fit = old["_fit"]
    return {
        "column_exponents": fit.monomials.exponents,
        "column_shifts": fit.monomials.shifts,
        "shifted_coefficients": fit.shifted,
        "covariance_root": fit.spread,
        "n_iter": old["n_iter_"],
        "flat": old["_flat"],
        **_picked(fit, "coefficients std_errors residual_scale df rank"),
        **_picked(fit.monomials, "degree interactions"),
    }


def _network(old: State) -> State:
    layer = {"alpha": old["alpha_"], "coefficients": old["coef_"], "intercept": old["intercept_"]}
    classes = {"classes": old["_classes"], "calibration": old["_curves"]} if "_classes" in old else {}
    return _picked(old["_units"], "centers widths scales normalize") | layer | classes


def _interpolant(old: State) -> State:
    model = old["_model"]
    state = {"sites": old["centers_"], "ids": old["_ids"], "flat": old["_flat"], **vars(model.form)}
    state |= {"kernel": _KERNELS.split()[model.form.kernel.code - 1], "n_neighbors": vars(model).get("k")}
    if "k" in vars(model):  # Only a local interpolant had a number of neighbours.
        return state | {"values": model.sites.values, "smoothing_factors": model.sites.slacks}
    tail = {"tail_axes": model.axes, "tail_coefficients": model.tail}
    return state | _picked(model, "origin extent coefficients") | tail


def _cases(old: State) -> State:
    cases = old["_cases"]
    attributes = [
        {**_picked(each.column, "name values order"), "kind": each.declared, "weight": each.weight}
        | {"range": each.spread, "similarity": each.given and _similarity(each.given.kind, each.given.detail)}
        for each in cases.attributes.values()
    ]
    return {"attributes": attributes, "library": old["_library"], **_picked(cases, "id_column ids next_id")}


def _similarity(kind: str, detail: Any) -> object:
    """A local similarity in the form that a user gives it."""
    if kind == "taxonomy":
        # The pickle holds each leaf's path from the root, and the user's form is a tree of dicts.
        paths, detail = detail.values(), {}
        for path in paths:
            branch = detail
            for label in path:
                branch = branch.setdefault(label, {})
    if kind == "callable":
        return detail
    return kind if detail is None else (kind, detail)
