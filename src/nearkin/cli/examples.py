"""A table's rows as examples: the columns to compare, the targets and the ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from nearkin._arrays import AnyArray, Data
from nearkin.cli import terminal
from nearkin.cli.options import Recipe
from nearkin.data.inference import CELL_KINDS, MOST_NUMBERED_CLASSES, holds_classes
from nearkin.data.spelling import Spelling
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet, first_true, listed, matching_columns, quoted
from nearkin.io.values import Interpreter, as_text, kind_of

_PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"


@dataclass(frozen=True)
class Examples:
    """Without an id column, ``row_names`` count the table's rows from 0, including those that were set aside."""

    table: Sheet
    features: pl.DataFrame
    column_types: dict[str, Any]
    targets: pl.DataFrame
    has_classes: bool
    id_column: str | None
    row_names: AnyArray
    spellings: dict[str, Spelling]
    # What ``fit`` takes for each row besides: ``groups`` and ``sample_weight``.
    extras: dict[str, AnyArray]

    @property
    def y(self) -> Data:
        return as_y(self.targets)


def read_examples(table: Sheet, names: Sequence[str], recipe: Recipe, options: ReadOptions) -> Examples:
    table = table.flattened()
    interpreter, names = Interpreter(options), find_columns(table, names)
    id_column, group, weight = (
        name and table.find(name) for name in (recipe.id_column, recipe.group, recipe.row_weight)
    )
    for role, name in zip(("id", "group", "row weight"), (id_column, group, weight), strict=True):
        if name in names:
            raise InputError(f"{name!r} cannot be both the target and the {role}.")
    if len(names := list(dict.fromkeys(names))) == 1:
        target, has_classes = _targets(table, names[0], recipe, interpreter)
        targets = target.to_frame()
    elif recipe.task == "classification":
        raise InputError("Several targets must all be numbers. For classes, fit a model to each.")
    else:
        targets, has_classes = read_numbers(table, names, interpreter), False
    known = rows_with_targets(table, targets)
    table = table.filter(known)
    features, types = read_features(table, recipe, interpreter, without=[*names, id_column, group, weight])
    ids = read_ids(table, id_column) if id_column else np.flatnonzero(known)
    extras = read_extras(table, group, weight, interpreter)
    return Examples(
        table, features, types, targets.filter(known), has_classes, id_column, ids, interpreter.spellings, extras
    )


def followed_by(first: Examples, table: Sheet, recipe: Recipe, options: ReadOptions) -> Examples:
    """The examples, and after them the rows of a second table, read as the first was."""
    interpreter = Interpreter(options)
    found = {name: table.find(name) for name in (*first.targets.columns, *first.features.columns)}
    interpreter.fitted |= {found[name]: each for name, each in first.spellings.items() if name in found}

    def like(column: pl.Series) -> pl.Series:
        return interpreter.read(table, found[column.name], kind_of(column.dtype)).alias(column.name)

    if first.has_classes:
        targets = read_labels(table, found[name := first.targets.columns[0]], interpreter).to_frame(name)
    else:
        targets = pl.DataFrame(list(map(like, first.targets)))
    table = table.filter(known := rows_with_targets(table, targets))
    extras = read_extras(table, recipe.group, recipe.row_weight, interpreter)
    names = read_ids(table, table.find(first.id_column)) if first.id_column else np.flatnonzero(known)
    return replace(
        first,
        features=pl.concat([first.features, pl.DataFrame(list(map(like, first.features)))], how="vertical_relaxed"),
        targets=pl.concat([first.targets, targets.filter(known)], how="vertical_relaxed"),
        row_names=np.array([*first.row_names.tolist(), *(f"test {name}" for name in names)], dtype=object),
        extras={key: np.concatenate([values, extras[key]]) for key, values in first.extras.items()},
    )


def as_y(targets: pl.DataFrame) -> Data:
    """Targets as the estimators take them."""
    if targets.width > 1:
        return targets.to_numpy()
    return targets.to_series() if targets.dtypes[0].is_temporal() else targets.to_series().to_numpy()


def read_numbers(table: Sheet, names: Sequence[str], interpreter: Interpreter) -> pl.DataFrame:
    """Several targets."""
    columns = [interpreter.read(table, name) for name in names]
    if other := next((each.name for each in columns if not each.dtype.is_numeric()), None):
        raise InputError(f"Several targets must all be numbers, but {other!r} is not. Give it a model of its own.")
    return pl.DataFrame(columns).cast(pl.Float64)


def read_extras(
    table: Sheet, group: str | None, row_weight: str | None, interpreter: Interpreter
) -> dict[str, AnyArray]:
    """The ``groups`` and ``sample_weight`` in the columns that are named."""
    extras = {}
    if group:
        texts = _filled_texts(table, table.find(group), "a group")
        # Each cell's own spelling decides its type, so that a later table's rows join the same groups.
        pairs = zip(texts, texts.str.contains(_PLAIN_INTEGER), strict=True)
        extras["groups"] = np.array([int(text) if is_whole else text for text, is_whole in pairs], dtype=object)
    if row_weight:
        weights = interpreter.read(table, name := table.find(row_weight), "number")
        if (is_bad := (weights < 0).fill_null(True)).any():
            raise InputError(f"{table.place(first_true(is_bad), name)}: a row's weight must be a number, 0 or more.")
        extras["sample_weight"] = weights.cast(pl.Float64).to_numpy()
    return extras


def read_features(
    table: Sheet, recipe: Recipe, interpreter: Interpreter, without: Iterable[str | None]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The columns that are not left out, and the types that the models must not infer for themselves."""
    left_out = {*without, *find_columns(table, recipe.ignore)}
    types = {table.find(name): _column_type(given) for name, given in recipe.types.items()}
    names = [name for name in table.cells.columns if name not in left_out]
    if not names:
        raise InputError(f"{table.source} has no column left to compare rows by.")
    kinds = {name: CELL_KINDS["ordered" if isinstance(given, list) else given] for name, given in types.items()}
    features = pl.DataFrame([interpreter.read(table, name, kinds.get(name)) for name in names])
    types = dict.fromkeys(interpreter.codes, "category") | types
    return features, {name: types[name] for name in names if name in types}


def find_columns(table: Sheet, names: Iterable[str]) -> list[str]:
    """The columns that some names mean. One that is no column's may list several, with commas."""
    parts = ([name] if matching_columns(name, table.cells.columns) else name.split(",") for name in names)
    return [table.find(name) for part in parts for name in part]


def rows_with_targets(table: Sheet, targets: pl.DataFrame) -> pl.Series:
    known = pl.repeat(True, targets.height, eager=True)
    for column in targets:
        if not (known := known & column.is_not_null()).any():
            cause = "is empty" if column.is_null().all() else "is empty wherever the other targets are given"
            raise InputError(f"{table.source}, column {column.name!r} {cause}.")
        if missing := column.null_count():
            terminal.note(
                f"{table.source}: set aside {terminal.counted(missing)} without {column.name!r}, "
                f"first row {table.rows[first_true(column.is_null())]}."
            )
    return known


def read_labels(table: Sheet, name: str, interpreter: Interpreter) -> pl.Series:
    """Class labels that print as they were typed: integers where all are plainly so, and otherwise text."""
    if table.cells[name].dtype == pl.Boolean:
        return table.cells[name]
    labels = interpreter.read(table, name, "text").cast(pl.String)
    digits = labels.str.replace(r"[.,]0$", "")
    return digits.cast(pl.Int64) if digits.str.contains(_PLAIN_INTEGER).all() else labels


def read_ids(table: Sheet, name: str, like: AnyArray | None = None) -> AnyArray:
    """A unique id for each row. Ids are taken as typed, so NA is an id like any other."""
    texts = _filled_texts(table, name, "an id")
    if (repeated := ~texts.is_first_distinct()).any():
        position = first_true(repeated)
        raise InputError(
            f"{table.place(position, name)}: the id {quoted(texts[position])} is also in row "
            f"{table.rows[first_true(texts == texts[position])]}."
        )
    return typed_ids(texts.to_list(), like)


def typed_ids(texts: Sequence[str], like: AnyArray | None = None) -> AnyArray:
    """Integers where all are plainly so, and otherwise text. An id that is among ``like`` keeps its type there."""
    series = pl.Series(texts, dtype=pl.String)
    plain = series.str.contains(_PLAIN_INTEGER)
    if plain.all() and (like is None or like.dtype.kind in "iu"):
        return series.cast(pl.Int64).to_numpy()
    stored = {} if like is None else {str(each): each for each in like.tolist()}
    return np.array([stored.get(text, text) for text in texts], dtype=object)


def _filled_texts(table: Sheet, name: str, need: str) -> pl.Series:
    texts = as_text(table.cells[name]).str.strip_chars()
    if (absent := texts.fill_null("") == "").any():
        raise InputError(f"{table.place(first_true(absent), name)} is empty, but every row needs {need}.")
    return texts


def _column_type(given: str) -> Any:
    if "<" in given:
        return [level.strip() for level in given.split("<")]
    if given not in CELL_KINDS:
        raise InputError(f"--type takes one of {listed(CELL_KINDS)}, or levels as low<mid<high; got {given!r}.")
    return given


def _targets(table: Sheet, name: str, recipe: Recipe, interpreter: Interpreter) -> tuple[pl.Series, bool]:
    """The target column, and whether it holds classes."""
    given = {table.find(column): kind for column, kind in recipe.types.items()}.get(name)
    task = (
        recipe.task
        if recipe.task != "auto" or not given
        else "regression"
        if given in ("number", "date")
        else "classification"
    )
    if task == "classification":
        return read_labels(table, name, interpreter), True
    values = interpreter.read(table, name) if task == "auto" else interpreter.read_quantity(table, name)
    if values.dtype.is_temporal():
        return values, False
    if not values.dtype.is_numeric() and task == "auto":
        return read_labels(table, name, interpreter), True
    distinct, numbers = values.drop_nulls().n_unique(), values.cast(pl.Float64)
    if task == "regression" or recipe.method == "linear" or not (numbers == numbers.round()).all():
        return numbers, False
    if distinct and holds_classes(numbers):
        terminal.note(f"Taking the {distinct} whole numbers of {name!r} as classes; --task regression overrules that.")
        return values.cast(pl.Int64), True
    if 2 * distinct <= values.count() and distinct <= 5 * MOST_NUMBERED_CLASSES:
        terminal.note(f"Taking {name!r} as a quantity; --task classification overrules that.")
    return numbers, False
