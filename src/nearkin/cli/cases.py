"""Turn the words of ``similar`` into a case base's query."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import narwhals as nw
import polars as pl

import nearkin
from nearkin.cli.conditions import Term
from nearkin.cli.options import Recipe, literal
from nearkin.cli.output import frame_of
from nearkin.cli.sheets import conditions, find_columns, read_features, read_ids, read_term
from nearkin.data.spelling import Spelling
from nearkin.data.table import to_table
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet
from nearkin.io.values import Interpreter

_THRESHOLDS = {">=": "at_least", "<=": "at_most"}


class CaseQuery(NamedTuple):
    wanted: list[Term]
    conditions: list[Term]
    weights: dict[str, str]
    k: int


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
        to_table(features).spelled(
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
    query = dict(read_term("--like", term, values, spellings, options) for term in request.wanted)
    return cases.retrieve(query, request.k, conditions(request.conditions, values, spellings, options) or None)


def _polars(table: Any) -> pl.DataFrame:
    return frame_of({column.name: column.to_numpy() for column in nw.from_native(table).iter_columns()})
