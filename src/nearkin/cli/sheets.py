"""Helpers for the commands that do not yet take a ``Table``."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from nearkin._arrays import AnyArray
from nearkin.cli import terminal
from nearkin.cli.conditions import Term
from nearkin.cli.examples import _column_type, typed_ids
from nearkin.cli.options import Recipe
from nearkin.data.inference import CELL_KINDS
from nearkin.data.spelling import Spelling
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet, first_true, matching_columns, quoted
from nearkin.io.values import Interpreter, as_text, kind_of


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


def _filled_texts(table: Sheet, name: str, need: str) -> pl.Series:
    texts = as_text(table.cells[name]).str.strip_chars()
    if (absent := texts.fill_null("") == "").any():
        raise InputError(f"{table.place(first_true(absent), name)} is empty, but every row needs {need}.")
    return texts


def conditions(
    given: list[Term], values: Sheet, spellings: Mapping[str, Spelling], options: ReadOptions
) -> dict[str, Any]:
    """``--where`` as the estimators take it. Values of one column are alternatives, and its thresholds make a range."""
    where: dict[str, Any] = {}
    for term in given:
        name, value = read_term("--where", term, values, spellings, options)
        if name in where and isinstance(where[name], list) != (term.sign == "="):
            raise InputError(f"--where takes values or a range for {name!r}, not both.")
        if term.sign == "=":
            where[name] = [*where.get(name, []), value]
        else:
            low, high = where.get(name, (None, None))
            where[name] = (value, high) if term.sign == ">=" else (low, value)
    return where


def read_term(
    flag: str, term: Term, values: Sheet, spellings: Mapping[str, Spelling], options: ReadOptions
) -> tuple[str, Any]:
    """A term's column, and its value read as a cell of that column."""
    name, interpreter = values.find(term.column), Interpreter(options)
    interpreter.fitted[name] = spelling = spellings.get(name, Spelling())
    cell = Sheet(flag, pl.DataFrame({name: [term.value]}), pl.Series([None]))
    kind = kind_of(values.cells[name].dtype) if spelling.kind is None else spelling.kind
    return name, interpreter.read(cell, name, kind)[0]


def beside(cells: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """The input's columns as they came, then the results, numbered where the input has taken their names."""
    taken = {*cells.columns, *results.columns}
    renamed = {}
    for name in results.columns:
        if name in cells.columns:
            renamed[name] = next(new for count in range(2, len(taken) + 3) if (new := f"{name}_{count}") not in taken)
            terminal.note(f"The input has a column {name!r}, so the new one is called {renamed[name]!r}.")
    return cells.hstack(results.rename(renamed))
