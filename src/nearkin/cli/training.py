"""Choose an estimator for a method and a table, and fit it."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import polars as pl
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

import nearkin
from nearkin.base.contract import ChangesRows
from nearkin.base.conversion import span_in_seconds
from nearkin.base.fitted import fit_arguments
from nearkin.cli import terminal
from nearkin.cli.examples import Examples, read_examples
from nearkin.cli.model import Model
from nearkin.cli.options import Recipe, estimator_name
from nearkin.data import table as tables
from nearkin.data.spelling import folded
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_table
from nearkin.io.table import InputError, listed
from nearkin.storage.container import is_container

_ENCODER_SETTINGS: dict[str, dict[str, Any]] = {
    "loess": {"n_components": 6},
    "linear": {"attribute_weights": "uniform"},
}


def is_model_file(path: Path) -> bool:
    if path.suffix.lower() == ".nearkin":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_container(file)


def model_from(source: Path, targets: Sequence[str] | None, recipe: Recipe, options: ReadOptions) -> Model:
    """The model in a file, or one fitted to a table."""
    if not is_model_file(source):
        table = read_table(source, options)
        if not targets:
            raise InputError(f"{source} is a table, so --target must name one of {listed(table.cells.columns)}.")
        return train(read_examples(table, targets, recipe, options), recipe)
    if any(getattr(recipe, each.name) != getattr(Recipe(), each.name) for each in fields(Recipe)):
        raise InputError(
            f"{source} is fitted already. --method, --task, --set, --id, --ignore, --type, --group and "
            "--row-weight need a table."
        )
    model = Model.load(source)
    if targets and model.targets and folded(",".join(targets)) != folded(",".join(model.targets)):
        raise InputError(f"{source} predicts {listed(model.targets)}, not {listed(targets)}.")
    if not hasattr(model.final, "predict"):
        raise InputError(f"{source} holds a {model.name}, which does not predict the rows of a table.")
    return model


def train(examples: Examples, recipe: Recipe) -> Model:
    roles = (name and examples.table.find(name) for name in (recipe.group, recipe.row_weight))
    targets = tuple(examples.targets.columns)
    model = Model(unfitted(examples, recipe), targets, examples.id_column, examples.spellings, *roles)
    if recipe.group and not has_fit_parameter(model.final, "groups"):
        terminal.note(f"A {model.name} takes no groups, so {recipe.group!r} is only left out.")
    X, ids = training_inputs(examples, recipe), examples.row_names
    if recipe.method == "auto" and examples.id_column is not None:
        X = X.with_columns(pl.Series(examples.id_column, ids.tolist()))
        model.estimator.set_params(id_column=examples.id_column)
    with terminal.progress(f"Fitting {terminal.counted(X.height)}"), examples.table.locating():
        given = examples.extras | ({"ids": ids} if isinstance(model.final, ChangesRows) else {})
        rows = tables.read_table(X).spelled(examples.spellings) if model.takes_tables else X
        model.estimator.fit(rows, examples.y, **fit_arguments(model.estimator, given))
    for remark in getattr(model.steps[0], "notes_", []):
        terminal.note(remark)
    return model


def unfitted(examples: Examples, recipe: Recipe) -> Any:
    """A table model; or the method's estimator, behind an encoder unless the table is all numbers."""
    estimator = _estimator(recipe.method, examples.has_classes, repr(examples.targets.columns[0]))
    name, types = type(estimator).__name__, examples.column_types or None
    if recipe.method == "auto":
        return configured(estimator.set_params(column_types=types), recipe.settings)
    if (obstacle := _first_obstacle(examples, recipe)) is None:
        return configured(estimator, recipe.settings)
    if spans := time_spans(recipe.settings):
        raise InputError(f"--set {min(spans)} is a span of time, but column {obstacle}, so all columns are scaled.")
    terminal.note(f"Column {obstacle}, so all columns are encoded and scaled ahead of {name}.")
    task = "classification" if examples.has_classes else "regression"
    encoder = nearkin.TableEncoder(column_types=types, task=task, **_ENCODER_SETTINGS.get(recipe.method, {}))
    for_encoder = recipe.settings.keys() & encoder.get_params().keys() - estimator.get_params().keys()
    encoder.set_params(**{key: recipe.settings[key] for key in for_encoder})
    settings = {key: value for key, value in recipe.settings.items() if key not in for_encoder}
    return Pipeline([("encoder", encoder), ("model", configured(estimator, settings))])


def training_inputs(examples: Examples, recipe: Recipe) -> pl.DataFrame:
    is_plain = recipe.method != "auto" and _first_obstacle(examples, recipe) is None
    return examples.features.cast({pl.selectors.numeric(): pl.Float64}) if is_plain else examples.features


def regressor(recipe: Recipe, usual: str, settings: dict[str, Any]) -> Any:
    """The estimator of a command that smooths numbers. ``--set`` overrules the command's own settings."""
    if recipe.task == "classification" or recipe.types:
        raise InputError("This command takes numbers and gives numbers, so --task and --type do not apply.")
    if recipe.group or recipe.row_weight:
        raise InputError("--group and --row-weight are for fit, predict, explain and evaluate.")
    estimator = _estimator(usual if recipe.method == "auto" else recipe.method, False, "the target")
    return configured(estimator, settings | recipe.settings)


def configured(estimator: Any, settings: dict[str, Any]) -> Any:
    """With the ``--set`` arguments, and a fixed seed so that a command gives the same answer each time."""
    known: Iterable[str] = estimator.get_params(deep=False)
    for name in settings:
        if name not in known:
            hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, n=1))
            raise InputError(
                f"--set: {type(estimator).__name__} has no argument {name!r}.{hint} It has {listed(known, most=30)}."
            )
    return estimator.set_params(**({"random_state": 0} if "random_state" in known else {}) | settings)


def time_spans(settings: dict[str, Any]) -> dict[str, float]:
    """The settings that are spans of time, such as bandwidth=6h, in seconds."""
    return {name: seconds for name, value in settings.items() if (seconds := span_in_seconds(value)) is not None}


def _estimator(method: str, has_classes: bool, target: str) -> BaseEstimator:
    if (name := estimator_name(method, has_classes)) is None:
        offered, held = ("numbers", "classes") if has_classes else ("classes", "numbers")
        raise InputError(f"--method {method} predicts {offered}, but {target} holds {held}.")
    return getattr(nearkin, name)()


def _first_obstacle(examples: Examples, recipe: Recipe) -> str | None:
    """What keeps a plain estimator from taking the columns as they are."""
    for column in examples.features:
        if column.dtype.is_temporal() and time_spans(recipe.settings):
            pass  # It is measured in seconds, as the span is.
        elif not column.dtype.is_numeric() or examples.column_types.get(column.name, "number") != "number":
            return f"{column.name!r} is not plain numbers"
        if column.has_nulls() and recipe.settings.get("metric") != "nan_euclidean":
            return f"{column.name!r} has missing cells"
    return None
