"""Choose the estimator for a method and a table, and fit it."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

import nearkin
from nearkin._errors import InputError, listed
from nearkin.base.contract import ChangesRows
from nearkin.base.conversion import span_in_seconds
from nearkin.base.fitted import fit_arguments
from nearkin.cli import terminal
from nearkin.cli.model import Model, StoredRows, as_numbers, is_model_file
from nearkin.cli.options import Recipe, estimator_name
from nearkin.cli.training_data import Examples, named_columns, read_examples
from nearkin.data.spelling import folded
from nearkin.data.table import Column
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_file

_ENCODER_SETTINGS: dict[str, dict[str, Any]] = {
    # The number of terms in a local polynomial grows with the square of the number of coordinates.
    "loess": {"n_components": 6},
    # Least squares gives every column its own coefficient, so learning their weights would change nothing.
    "linear": {"attribute_weights": "uniform"},
}


def model_from(source: Path, targets: Sequence[str] | None, recipe: Recipe, options: ReadOptions) -> Model:
    """The model in a file, or one that is fitted now to a table."""
    if not is_model_file(source):
        table = read_file(source, options)
        if not targets:
            raise InputError(f"{source} is a table, so --target must name one of {listed(table.columns)}.")
        return train(read_examples(table, targets, recipe), recipe)
    # With a model file, --exposure only names a column of the new rows.
    if replace(recipe, exposure=None) != Recipe():
        raise InputError(
            f"{source} is fitted already. Options such as --method, --set and --ignore need a training table."
        )
    model = Model.load(source)
    known = model.roles.targets
    if targets and known and folded(",".join(targets)) != folded(",".join(known)):
        raise InputError(f"{source} predicts {listed(known)}, not {listed(targets)}.")
    if not hasattr(model.final, "predict"):
        raise InputError(f"{source} holds a {model.name}, which does not predict the rows of a table.")
    return model


def train(examples: Examples, recipe: Recipe) -> Model:
    roles = examples.roles
    model = Model(unfitted(examples, recipe), roles, examples.spellings)
    if roles.group and not has_fit_parameter(model.final, "groups"):
        terminal.note(f"A {model.name} takes no groups, so {roles.group!r} is only left out.")
    if roles.row_weight and not has_fit_parameter(model.final, "sample_weight"):
        terminal.note(f"A {model.name} takes no weights, so {roles.row_weight!r} is only left out.")
    X = examples.features if model.takes_tables else as_numbers(examples.features)
    if recipe.method == "auto" and roles.id_column:
        # The model is given the column itself, so that conditions can name it and Python's `add` finds it too.
        X = replace(X, columns=X.columns | {roles.id_column: Column(roles.id_column, examples.ids)})
        model.estimator.set_params(id_column=roles.id_column)
    arguments: dict[str, Any] = dict(examples.row_arguments)
    is_lazy = isinstance(model.final, ChangesRows)
    if is_lazy:
        arguments["ids"] = examples.ids
    with terminal.progress(f"Fitting {terminal.counted(examples.table.rows)}"), examples.table.locating():
        model.estimator.fit(X, examples.y, **fit_arguments(model.estimator, arguments))
    for remark in getattr(model.steps[0], "notes_", []):
        terminal.note(remark)
    if is_lazy and isinstance(model.estimator, Pipeline):
        model.stored_rows = StoredRows.of(examples, model)
    return model


def unfitted(examples: Examples, recipe: Recipe) -> Any:
    """A table model, or else the method's estimator, behind an encoder unless the table is all numbers."""
    name = estimator_name(recipe.method, examples.has_classes)
    if name is None:
        offered, held = ("numbers", "classes") if examples.has_classes else ("classes", "numbers")
        advice = " If they are quantities, give --task regression." if examples.has_classes else ""
        raise InputError(
            f"--method {recipe.method} predicts {offered}, but {examples.roles.targets[0]!r} holds {held}.{advice}"
        )
    estimator = getattr(nearkin, name)()
    column_types = examples.column_types or None
    settings = _settings_from_flags(examples, recipe, estimator) | recipe.settings
    if recipe.method == "auto":
        return configured(estimator.set_params(column_types=column_types), settings)
    reason = _reason_to_encode(examples, recipe)
    if reason is None:
        return configured(estimator, settings)
    if spans := _time_spans(recipe):
        raise InputError(f"--set {spans[0]} is a span of time, but column {reason}, so all columns are scaled.")
    terminal.note(f"Column {reason}, so all columns are encoded and scaled ahead of {name}.")
    task = "classification" if examples.has_classes else "regression"
    encoder = nearkin.TableEncoder(column_types=column_types, task=task, **_ENCODER_SETTINGS.get(recipe.method, {}))
    encoder_only = encoder.get_params().keys() - estimator.get_params().keys()
    for key in settings.keys() & encoder_only:
        encoder.set_params(**{key: settings.pop(key)})
    return Pipeline([("encoder", encoder), ("model", configured(estimator, settings))])


def configured(estimator: Any, settings: dict[str, Any]) -> Any:
    """The estimator with the ``--set`` arguments, and with a fixed seed so that a command always answers alike."""
    known = estimator.get_params(deep=False)
    for name in settings:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(
                f"--set: {type(estimator).__name__} has no argument {name!r}.{hint} It has {listed(known, most=30)}."
            )
    seed = {"random_state": 0} if "random_state" in known else {}
    return estimator.set_params(**(seed | settings))


def _settings_from_flags(examples: Examples, recipe: Recipe, estimator: Any) -> dict[str, Any]:
    """The estimator's arguments for the flags that only some estimators can follow."""
    features = examples.features
    rising = named_columns(features, recipe.rising)
    falling = named_columns(features, recipe.falling)
    if both := set(rising) & set(falling):
        raise InputError(f"{min(both)!r} cannot be both --rising and --falling.")
    settings: dict[str, Any] = {}
    if rising or falling:
        settings["monotonic_cst"] = dict.fromkeys(rising, 1) | dict.fromkeys(falling, -1)
    if recipe.target_scale != "auto":
        settings["target_scale"] = recipe.target_scale
    if recipe.time_column != "auto":
        settings["time_column"] = None if recipe.time_column == "none" else features.find(recipe.time_column)

    flags = {"monotonic_cst": "--rising or --falling", "target_scale": "--target-scale", "time_column": "--time-column"}
    refused = [flags[name] for name in settings if name not in estimator.get_params()]
    if recipe.exposure and not has_fit_parameter(estimator, "exposure"):
        refused.append("--exposure")
    if refused:
        need = "a target that is a quantity" if recipe.method == "auto" else "--method auto"
        raise InputError(f"A {type(estimator).__name__} takes no {refused[0]}. That needs {need}.")
    return settings


def _reason_to_encode(examples: Examples, recipe: Recipe) -> str | None:
    """Why an estimator for arrays cannot take the columns as they are, or None if it can."""
    for name, column in examples.features.columns.items():
        kind = column.spelling.kind
        # With a setting such as bandwidth=6h, times are measured in seconds, as the setting is.
        is_measured_time = kind in ("date", "time", "duration") and bool(_time_spans(recipe))
        is_number = kind == "number" and examples.column_types.get(name, "number") == "number"
        if not (is_number or is_measured_time):
            return f"{name!r} is not plain numbers"
        if np.any(column.missing) and recipe.settings.get("metric") != "nan_euclidean":
            return f"{name!r} has missing cells"
    return None


def _time_spans(recipe: Recipe) -> list[str]:
    """The settings whose values are spans of time."""
    return [name for name, value in recipe.settings.items() if span_in_seconds(value) is not None]
