"""Turn ``--where`` and ``--same`` into a table model's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from nearkin.cli.examples import find_columns
from nearkin.cli.model import Model
from nearkin.cli.options import pairs
from nearkin.data.inference import CELL_KINDS
from nearkin.data.spelling import Spelling
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet
from nearkin.io.values import Interpreter, kind_of


class Term(NamedTuple):
    column: str
    sign: str
    value: str


def terms(flag: str, given: list[str]) -> list[Term]:
    """Words such as ``a=1``, ``a>=1`` and ``a<=1``."""
    split = (pair for each in given for pair in pairs(flag, [each]).items())
    return [
        Term(name[:-1], f"{name[-1]}=", value) if name[-1] in "<>" else Term(name, "=", value) for name, value in split
    ]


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


def narrowing(model: Model, where: list[str] | None, same: list[str] | None, options: ReadOptions) -> dict[str, Any]:
    """The keyword arguments that say which stored rows may answer; none if all may."""
    if not (where or same):
        return {}
    if not (model.takes_tables and len(model.steps) == 1):
        raise InputError(f"--where and --same need the rows' own cells, which a {model.name} lacks. Use --method auto.")
    kinds = {name: kind for name, kind in model.final.column_types_.items() if kind != "ignore"}
    stored = Sheet.numbered("The model", pl.DataFrame(schema=dict.fromkeys(kinds, pl.String)))
    spellings = {
        name: replace(model.first_spellings.get(name, Spelling()), kind=CELL_KINDS.get(kind, "text"))
        for name, kind in kinds.items()
    }
    wanted = conditions(terms("--where", where or []), stored, spellings, options)
    return {name: given for name, given in (("where", wanted), ("same", find_columns(stored, same or []))) if given}
