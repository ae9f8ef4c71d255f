"""Save and load models through their ``_export`` and ``_restore`` hooks."""

import os
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline

import nearkin
from nearkin.storage.container import ModelFileError, read_container, write_container
from nearkin.storage.migration import migrate
from nearkin.storage.pickling import HasState, is_fitted, is_public
from nearkin.storage.values import Decoder, Encoder

# A model may remember how its input was written, in attributes such as `_time_forms`. The file omits the underscore.
_FORMS = ("time_forms", "target_form", "longitude_first")


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file that is safe to open and that later versions of nearkin can read.

    The file holds arrays and JSON, never code. It replaces an existing file whole or not at all.

    Parameters
    ----------
    model : estimator, CaseBase or Pipeline
        A fitted nearkin estimator, a case base, or a scikit-learn ``Pipeline`` of nearkin estimators.
    path : str or path-like
        By convention it ends in ``.nearkin``.

    Raises
    ------
    ValueError
        If the model is not fitted, is not one of nearkin's, or holds a callable.

    Examples
    --------
    >>> import tempfile
    >>> import nearkin
    >>> model = nearkin.LeastSquaresRegressor().fit([[0], [1], [2]], [1, 3, 5])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nearkin.save(model, f"{folder}/line.nearkin")
    ...     nearkin.load(f"{folder}/line.nearkin").predict([[10]]).round(6)
    array([21.])
    """
    save_with_notes(model, path, {})


def load(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Read a model that ``nearkin.save`` or the command line wrote. Nothing in the file is run or imported.

    Parameters
    ----------
    path : str or path-like
    mmap : bool, default=False
        Leave the stored vectors in the file and map them into memory, so that processes which load the same file share
        one copy. The file is checked all the same. ``nearkin.save`` may replace it while it is in use, but nothing may
        write into it.

    Returns
    -------
    estimator, CaseBase or Pipeline
        It answers as the saved model did. Search indexes are rebuilt on first use.

    Raises
    ------
    ModelFileError
        A ``ValueError``, if the file is damaged, is not a model file, or has a newer format.
    """
    return load_with_notes(path, mmap)[0]


def save_with_notes(model: object, path: str | os.PathLike[str], notes: dict[str, Any]) -> None:
    """Save, with what a front end needs to remember, such as the name of the target column."""
    name = type(model).__name__
    encoder = Encoder(_encode_model)
    entry = _encode_model(model, encoder, name)
    if entry is None:
        raise ValueError(f"Only nearkin's own estimators, CaseBase and pipelines of them can be saved; got {name}.")
    if not is_fitted(model):
        raise NotFittedError(f"This {name} is not fitted yet. Call fit before nearkin.save.")
    write_container(path, {"model": entry, "notes": encoder.encode(notes, "notes")}, encoder.arrays)


def load_with_notes(path: str | os.PathLike[str], mmap: bool = False) -> tuple[Any, dict[str, Any]]:
    document, arrays, version = read_container(path, mapped=mmap)
    decode_model = partial(_decode_model, version)
    decoder = Decoder(arrays, decode_model)
    try:
        model, notes = decode_model(document["model"], decoder), dict(decoder.decode(document["notes"]))
        if not is_fitted(model):
            raise ValueError("it has no fitted state")
    except Exception as error:  # State that no model wrote can fail a constructor or a hook in any way.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(f"{os.fspath(path)} does not hold a model that this nearkin can use: {reason}.") from error
    return model, notes


def _encode_model(model: Any, encoder: Encoder, where: str) -> dict[str, Any] | None:
    name = type(model).__name__
    if type(model) is Pipeline:
        steps = [[label, encoder.encode(step, f"Step {label!r} of {where}")] for label, step in model.steps]
        return {"class": name, "steps": steps}
    if not (isinstance(model, HasState) and is_public(type(model))):
        return None

    def named(values: dict[str, Any]) -> dict[str, Any]:
        return {key: encoder.encode(value, f"{name}'s {key}") for key, value in values.items()}

    entry: dict[str, Any] = {"class": name, "parameters": named(_parameters(model))}
    if is_fitted(model):
        names = vars(model).get("feature_names_in_")
        entry["n_features"] = encoder.encode(vars(model).get("n_features_in_"), where)
        entry["feature_names"] = None if names is None else [str(each) for each in names]
        entry["state"] = named(model._export())
        entry["forms"] = named({key: vars(model)[f"_{key}"] for key in _FORMS if f"_{key}" in vars(model)})
    return entry


def _parameters(model: object) -> dict[str, Any]:
    return dict(model.get_params(deep=False)) if hasattr(model, "get_params") else {}


def _decode_model(version: int, entry: dict[str, Any], decoder: Decoder) -> Any:
    name = entry["class"]
    if name == "Pipeline":
        return Pipeline([(label, decoder.decode(step)) for label, step in entry["steps"]])
    # A file can name the public classes that have state, and a Pipeline of them. No other name is ever looked up.
    kind = getattr(nearkin, name) if name in nearkin.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, HasState)):
        raise ValueError(f"{str(name)[:60]!r} is not one of its models")

    def named(values: dict[str, Any]) -> dict[str, Any]:
        return {key: decoder.decode(value) for key, value in values.items()}

    parameters = named(entry["parameters"])
    # A case base has no unfitted form: its state is all there is.
    model: Any = kind(**parameters) if hasattr(kind, "fit") else kind.__new__(kind)
    if "state" in entry or not hasattr(kind, "fit"):
        count, names = entry["n_features"], entry["feature_names"]
        if count is not None:
            if type(count) is not int or count < 0 or (names is not None and len(names) != count):
                raise ValueError("its count of columns is wrong")
            model.n_features_in_ = count
        if names is not None:
            model.feature_names_in_ = np.array([str(each) for each in names], dtype=object)
        forms = named(entry.get("forms", {}))
        vars(model).update({f"_{key}": forms[key] for key in _FORMS if key in forms})
        model._restore(migrate(name, parameters, named(entry["state"]), version))
    return model
