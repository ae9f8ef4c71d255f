"""Split a file's table into what ``fit`` takes: the columns to compare, the targets, the ids and the weights."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, BoolArray, Data
from nearkin._errors import InputError, listed, quoted
from nearkin.base.batches import group_codes
from nearkin.cli import terminal
from nearkin.cli.options import Recipe
from nearkin.data.inference import CELL_KINDS, MOST_NUMBERED_CLASSES, holds_classes
from nearkin.data.reader import Reader
from nearkin.data.spelling import Spelling
from nearkin.data.table import Column, Table

# An integer of this form fits in 64 bits, and prints again exactly as it was typed.
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_TIME_KINDS = ("date", "time", "duration")


@dataclass(frozen=True)
class Roles:
    """The columns that have another use than to compare rows by."""

    targets: tuple[str, ...] = ()
    id_column: str | None = None
    group: str | None = None
    row_weight: str | None = None
    exposure: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.targets, *self._others().values()]

    def found_in(self, table: Table) -> Self:
        """The same roles under the table's own spelling of their columns."""
        targets = tuple(dict.fromkeys(named_columns(table, self.targets)))
        others = {role: table.find(name) for role, name in self._others().items()}
        for role, name in others.items():
            if name in targets:
                raise InputError(f"{name!r} cannot be both the target and the {role.replace('_', ' ')}.")
        return type(self)(targets, **others)

    def _others(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if role != "targets" and name is not None}


@dataclass(frozen=True)
class Examples:
    """The rows that have a target, with their cells read as numbers, dates or words."""

    # The training file's rows before parsing, from which messages take their row numbers.
    table: Table
    roles: Roles
    features: Table
    # These are the types that a model must not infer for itself.
    column_types: dict[str, Any]
    targets: list[Column]
    has_classes: bool
    # Without an id column, these count the table's rows from 0, including those that have no target.
    ids: AnyArray
    # These are the further arguments of ``fit`` that have a value for each row, such as ``sample_weight``.
    row_arguments: dict[str, AnyArray]

    @property
    def y(self) -> Data:
        return as_y(self.targets)

    @property
    def spellings(self) -> dict[str, Spelling]:
        return {column.name: column.spelling for column in (*self.features.columns.values(), *self.targets)}


def read_examples(table: Table, targets: Sequence[str], recipe: Recipe) -> Examples:
    roles = Roles(tuple(targets), recipe.id_column, recipe.group, recipe.row_weight, recipe.exposure).found_in(table)
    if len(roles.targets) == 1:
        target, has_classes = _read_target(table, roles.targets[0], recipe)
        target_columns = [target]
    elif recipe.task == "classification":
        raise InputError("Several targets must all be numbers. For classes, fit a model to each.")
    else:
        target_columns, has_classes = read_several_targets(Reader(table), roles.targets), False
    has_target = rows_with_targets(table, target_columns)
    table = table.take(has_target)
    features, column_types = feature_columns(table, recipe.ignore, recipe.types, without=roles.names)
    return Examples(
        table=table,
        roles=roles,
        features=features,
        column_types=column_types,
        targets=[column.take(has_target) for column in target_columns],
        has_classes=has_classes,
        ids=row_ids(table, roles.id_column) if roles.id_column else np.flatnonzero(has_target),
        row_arguments=row_arguments(table, roles),
    )


def with_test_rows(examples: Examples, table: Table) -> Examples:
    """The examples, and after them the rows of a second table, which is read as the first was."""
    names = [*examples.spellings, *examples.roles.names]
    table = table.matched(list(dict.fromkeys(names)), required=names)
    if examples.has_classes:
        known = pd.unique(examples.targets[0].values).tolist()
        targets = [read_known_labels(Reader(table, examples.spellings), examples.roles.targets[0], known)]
    else:
        targets = list(read_like(table, examples.spellings, examples.roles.targets).columns.values())
    has_target = rows_with_targets(table, targets)
    table = table.take(has_target)
    features = read_like(table, examples.spellings, examples.features.columns)
    ids = row_ids(table, examples.roles.id_column) if examples.roles.id_column else np.flatnonzero(has_target)
    arguments = row_arguments(table, examples.roles)
    return replace(
        examples,
        features=stacked_tables(examples.features, features),
        targets=[stacked(old, new.take(has_target)) for old, new in zip(examples.targets, targets, strict=True)],
        ids=np.array([*examples.ids.tolist(), *(f"test {each}" for each in ids)], dtype=object),
        row_arguments={key: np.concatenate([old, arguments[key]]) for key, old in examples.row_arguments.items()},
    )


def stacked_tables(first: Table, second: Table) -> Table:
    """The rows of two tables with the same columns."""
    columns = {name: stacked(column, second.columns[name]) for name, column in first.columns.items()}
    return Table(columns, first.rows + second.rows)


def stacked(first: Column, second: Column) -> Column:
    """The cells of two columns that were read alike."""
    return replace(first, values=np.concatenate([first.values, second.values]), written=None)


# The columns to compare


def named_columns(table: Table, names: Iterable[str]) -> list[str]:
    """The columns that some names mean. A name that matches no column is split at its commas."""
    lists = ([name] if table.has(name) else name.split(",") for name in names)
    return [table.find(name) for each in lists for name in each]


def feature_columns(
    table: Table, ignore: Iterable[str], types: Mapping[str, str], without: Iterable[str | None] = ()
) -> tuple[Table, dict[str, Any]]:
    """Read the columns that are not left out, as ``--type`` says. Also return the ``column_types`` for a model."""
    left_out = {*without, *named_columns(table, ignore)}
    names = [name for name in table.columns if name not in left_out]
    if not names:
        raise InputError(f"{table.name} has no column left to compare rows by.")
    column_types = {table.find(name): _column_type(word) for name, word in types.items()}
    kinds = {name: CELL_KINDS["ordered" if isinstance(each, list) else each] for name, each in column_types.items()}
    reader = Reader(table)
    features = replace(table, columns={name: reader.read(name, kinds.get(name)) for name in names})
    column_types = dict.fromkeys(reader.numbered_categories, "category") | column_types
    return features.spelled(reader.spellings), {name: column_types[name] for name in names if name in column_types}


def read_like(table: Table, spellings: Mapping[str, Spelling], names: Iterable[str]) -> Table:
    """Read some columns of a later table as those of the same names were read at first."""
    reader = Reader(table, like=spellings)
    # A time of day or a duration is asked for as a number, and the reader then finds its kind among the spellings.
    kinds = {name: "number" if each.kind in ("time", "duration") else each.kind for name, each in spellings.items()}
    return replace(table, columns={name: reader.read(name, kinds[name]) for name in names})


def _column_type(word: str) -> str | list[str]:
    if "<" in word:
        return [level.strip() for level in word.split("<")]
    if word not in CELL_KINDS:
        raise InputError(f"--type takes one of {listed(CELL_KINDS)}, or levels as low<mid<high; got {word!r}.")
    return word


# Targets


def as_y(targets: Sequence[Column]) -> Data:
    """Targets as the estimators take them."""
    if len(targets) > 1:
        return np.column_stack([column.values for column in targets])
    target = targets[0]
    # Labels are read as objects, since some may be missing. Those that remain may all be integers or truth values.
    return pd.Series(target.native(), name=target.name).infer_objects()


def rows_with_targets(table: Table, targets: Sequence[Column]) -> BoolArray:
    """Mark the rows that have every target, with a note on the others."""
    has_target = np.ones(table.rows, bool)
    for column in targets:
        has_target &= ~column.missing
        if not has_target.any():
            cause = "is empty" if column.missing.all() else "is empty wherever the other targets are given"
            raise InputError(f"{table.name}, column {column.name!r} {cause}.")
        if column.missing.any():
            terminal.note(
                f"{table.name}: set aside {terminal.counted(int(column.missing.sum()))} without {column.name!r}, "
                f"first row {table.row_number(int(column.missing.argmax()))}."
            )
    return has_target


def read_several_targets(reader: Reader, names: Sequence[str]) -> list[Column]:
    columns = [reader.read(name) for name in names]
    for column in columns:
        if column.spelling.kind != "number":
            raise InputError(
                f"Several targets must all be numbers, but {column.name!r} is not. Give it a model of its own."
            )
    return [_as_floats(column) for column in columns]


def _read_labels(table: Table, name: str) -> Column:
    """Class labels that print as they were typed: integers if all are plainly so, and otherwise text."""
    if table[name].values.dtype == bool:
        return table[name]
    labels = Reader(table).read(name, "text")
    codes, texts = labels.labels()
    # A program that has met an empty cell may have saved the class 1 as 1.0.
    digits = [re.sub(r"[.,]0$", "", text) for text in texts]
    cells = list(map(int, digits)) if all(map(_PLAIN_INTEGER.fullmatch, digits)) else texts
    return Column(labels.name, np.array([*cells, None], dtype=object)[codes], spelling=labels.spelling)


def read_known_labels(reader: Reader, name: str, classes: Sequence[Any]) -> Column:
    """A later table's labels, in the type of the known classes. A class keeps its spelling, so Yes joins yes."""
    if isinstance(classes[0], str):
        labels = reader.read(name, "text")
        return Column.of_distinct(name, *labels.labels(), spelling=labels.spelling).among(set(classes), adding=True)[0]
    labels = reader.read(name, "boolean" if isinstance(classes[0], bool) else "number")
    kind = type(classes[0])
    cells = [None if cell is None or cell != cell else cell for cell in labels.values.tolist()]
    # A number that the type cannot hold, such as 1.5 among integers, is left for the model to refuse.
    cells = [kind(cell) if cell is not None and kind(cell) == cell else cell for cell in cells]
    return Column(name, np.array(cells, dtype=object))


def _read_target(table: Table, name: str, recipe: Recipe) -> tuple[Column, bool]:
    """The target column, and whether it holds classes."""
    task = _stated_task(table, name, recipe)
    if task == "classification":
        return _read_labels(table, name), True
    if task == "regression":
        return _as_floats(Reader(table).read_quantity(name)), False
    column = Reader(table).read(name)
    if column.spelling.kind in _TIME_KINDS:
        return column, False
    if column.spelling.kind != "number":
        return _read_labels(table, name), True
    column = _as_floats(column)
    present = column.values[~column.missing]
    if recipe.method == "linear" or not len(present) or (present % 1).any():
        return column, False
    distinct = len(np.unique(present))
    if holds_classes(present):
        terminal.note(
            f"Taking the {distinct} whole numbers of {name!r} as classes. If they are counts or amounts, give "
            "--task regression, or --exposure COL if each was counted over its own time or size."
        )
        integers = [None if np.isnan(value) else int(value) for value in column.values]
        return replace(column, values=np.array(integers, dtype=object)), True
    could_be_classes = 2 * distinct <= len(present) and distinct <= 5 * MOST_NUMBERED_CLASSES
    if could_be_classes:
        terminal.note(f"Taking {name!r} as a quantity; --task classification overrules that.")
    return column, False


def _stated_task(table: Table, name: str, recipe: Recipe) -> str:
    """The task as far as the options tell it, and otherwise "auto"."""
    if recipe.task != "auto":
        return recipe.task
    if recipe.exposure is not None or recipe.target_scale != "auto":
        return "regression"
    types = {table.find(column): word for column, word in recipe.types.items()}
    if name not in types:
        return "auto"
    return "regression" if types[name] in ("number", "date") else "classification"


def _as_floats(column: Column) -> Column:
    return replace(column, values=column.numbers()) if column.spelling.kind == "number" else column


# Ids, groups, weights and exposures


def row_ids(table: Table, id_column: str | None, like: AnyArray | None = None) -> AnyArray:
    """A unique id for each row: its cell as typed, so that NA is an id like any other, or else its position."""
    if id_column is None:
        return np.arange(table.rows)
    texts = _filled_texts(table, id_column, "an id")
    is_repeat = pd.Index(texts).duplicated()
    if is_repeat.any():
        row = int(is_repeat.argmax())
        raise InputError(
            f"{table.place(row, table.find(id_column))}: the id {quoted(texts[row])} is also in row "
            f"{table.row_number(texts.index(texts[row]))}."
        )
    return typed_ids(texts, like)


def typed_ids(texts: Sequence[str], like: AnyArray | None = None) -> AnyArray:
    """Integers if all the texts are plainly so, and otherwise text. An id found in ``like`` keeps its type."""
    if all(map(_PLAIN_INTEGER.fullmatch, texts)) and (like is None or like.dtype.kind in "iu"):
        return np.array(list(map(int, texts)), np.int64)
    stored = {} if like is None else {str(each): each for each in like.tolist()}
    return np.array([stored.get(text, text) for text in texts], dtype=object)


def row_arguments(table: Table, roles: Roles) -> dict[str, AnyArray]:
    """The ``groups``, ``sample_weight`` and ``exposure`` of the rows, as far as the roles name columns for them."""
    arguments = {}
    if roles.group:
        # A label's code depends on that label alone, so a later table's rows join the same groups.
        texts = _filled_texts(table, roles.group, "a group")
        labels = [int(text) if _PLAIN_INTEGER.fullmatch(text) else text for text in texts]
        arguments["groups"] = group_codes(labels, table.rows)
    if roles.row_weight:
        arguments["sample_weight"] = read_amounts(table, roles.row_weight, "weight")
    if roles.exposure:
        arguments["exposure"] = read_amounts(table, roles.exposure, "exposure")
    return arguments


def read_amounts(table: Table, name: str, noun: str) -> AnyArray:
    """A column in which every cell is a number, 0 or more."""
    column = Reader(table).read(name, "number")
    amounts = column.numbers()
    is_valid = amounts >= 0
    if not is_valid.all():
        place = table.place(int(is_valid.argmin()), column.name)
        raise InputError(f"{place}: a row's {noun} must be a number, 0 or more.")
    return amounts


def _filled_texts(table: Table, name: str, need: str) -> list[str]:
    column = table[name].as_written()
    if column.missing.any():
        raise InputError(
            f"{table.place(int(column.missing.argmax()), column.name)} is empty, but every row needs {need}."
        )
    return [text.strip() for text in column.values.tolist()]
