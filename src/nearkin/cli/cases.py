"""Turn the words of ``similar`` into a case base's query."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import narwhals as nw
import polars as pl

import nearkin
from nearkin.cli.examples import find_columns, read_features, read_ids
from nearkin.cli.options import Recipe, literal, pairs
from nearkin.cli.output import frame_of
from nearkin.data.spelling import Spelling
from nearkin.data.table import read_table
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet
from nearkin.io.values import Interpreter, kind_of

_THRESHOLDS = {">=": "at_least", "<=": "at_most"}


class Term(NamedTuple):
    column: str
    sign: str
    value: str


class CaseQuery(NamedTuple):
    wanted: list[Term]
    conditions: list[Term]
    weights: dict[str, str]
    k: int


def terms(flag: str, given: list[str]) -> list[Term]:
    """Words such as ``a=1``, ``a>=1`` and ``a<=1``."""
    split = (pair for each in given for pair in pairs(flag, [each]).items())
    return [
        Term(name[:-1], f"{name[-1]}=", value) if name[-1] in "<>" else Term(name, "=", value) for name, value in split
    ]


def among_rows(table: Sheet, request: CaseQuery, recipe: Recipe, options: ReadOptions) -> pl.DataFrame:
    """The best rows as they were typed, after their ids and similarities."""
    id_column = recipe.id_column and table.find(recipe.id_column)
    ids = read_ids(table, id_column) if id_column else None
    # Only the columns that are asked about need to make sense.
    asked = {table.find(term.column) for term in request.wanted + request.conditions}
    hidden = set(find_columns(table, recipe.ignore))
    if clash := asked & hidden:
        raise InputError(f"Column {min(clash)!r} is both asked about and left out by --ignore.")
    interpreter = Interpreter(options)
    features, types = read_features(table, recipe, interpreter, set(table.cells.columns) - asked)
    given = {table.find(name) for name in recipe.types}
    weights = {table.find(name): literal(weight) for name, weight in request.weights.items()}
    cases = nearkin.CaseBase(
        read_table(features).spelled(
            {name: each for name, each in interpreter.spellings.items() if name not in interpreter.codes}
        ),
        weights={name: weight for name, weight in weights.items() if name in asked},
        similarities={table.find(term.column): _THRESHOLDS[term.sign] for term in request.wanted if term.sign != "="},
        column_types={name: kind for name, kind in types.items() if name in given},
    )
    found = _retrieve(cases, replace(table, cells=features), interpreter.spellings, request, options)
    rows = found["id"].to_numpy()
    hidden |= {"id"} if id_column == "id" else set()
    cells = pl.DataFrame([column.gather(rows) for column in table.cells if column.name not in hidden])
    cells = cells.rename({name: f"case_{name}" for name in ("id", "similarity") if name in cells.columns})
    return frame_of({"id": rows if ids is None else ids[rows], "similarity": found["similarity"]}).hstack(cells)


def among_saved_cases(path: Path, request: CaseQuery, recipe: Recipe, options: ReadOptions) -> pl.DataFrame:
    cases = nearkin.load(path)
    if not hasattr(cases, "retrieve"):
        raise InputError(f"{path} holds a {type(cases).__name__}. similar takes a table or a saved CaseBase.")
    if request.weights or recipe != Recipe() or any(term.sign != "=" for term in request.wanted):
        raise InputError(f"{path} has its own ids, types, weights and similarities; only a table takes them here.")
    return _polars(
        _retrieve(cases, Sheet.numbered(str(path), _polars(cases.to_frame())), cases._spellings, request, options)
    )


def _retrieve(
    cases: Any, values: Sheet, spellings: Mapping[str, Spelling], request: CaseQuery, options: ReadOptions
) -> Any:
    query = dict(_read("--like", term, values, spellings, options) for term in request.wanted)
    return cases.retrieve(query, request.k, conditions(request.conditions, values, spellings, options) or None)


def conditions(
    given: list[Term], values: Sheet, spellings: Mapping[str, Spelling], options: ReadOptions
) -> dict[str, Any]:
    """``--where`` as the estimators take it. Values of one column are alternatives, and its thresholds make a range."""
    where: dict[str, Any] = {}
    for term in given:
        name, value = _read("--where", term, values, spellings, options)
        if name in where and isinstance(where[name], list) != (term.sign == "="):
            raise InputError(f"--where takes values or a range for {name!r}, not both.")
        if term.sign == "=":
            where[name] = [*where.get(name, []), value]
        else:
            low, high = where.get(name, (None, None))
            where[name] = (value, high) if term.sign == ">=" else (low, value)
    return where


def _read(
    flag: str, term: Term, values: Sheet, spellings: Mapping[str, Spelling], options: ReadOptions
) -> tuple[str, Any]:
    """A term's column, and its value read as a cell of that column."""
    name, interpreter = values.find(term.column), Interpreter(options)
    interpreter.fitted[name] = spelling = spellings.get(name, Spelling())
    cell = Sheet(flag, pl.DataFrame({name: [term.value]}), pl.Series([None]))
    kind = kind_of(values.cells[name].dtype) if spelling.kind is None else spelling.kind
    return name, interpreter.read(cell, name, kind)[0]


def _polars(table: Any) -> pl.DataFrame:
    return frame_of({column.name: column.to_numpy() for column in nw.from_native(table).iter_columns()})
