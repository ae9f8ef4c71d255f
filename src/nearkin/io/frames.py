"""A table as a pandas frame, typed as the command line types it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import Data
from nearkin._errors import warn_caller
from nearkin.base.validation import check_choice, check_count
from nearkin.data import table as tables
from nearkin.data.inference import CELL_KINDS
from nearkin.data.reader import Reader
from nearkin.data.spelling import Kind, Spelling
from nearkin.data.table import Column, label_of
from nearkin.io import reading
from nearkin.io.options import ReadOptions, mark_named
from nearkin.io.table import InputError, Sheet
from nearkin.io.values import Interpreter, as_text, holds_objects

Marks = str | float | Iterable[str | float]


def read_table(
    path: str | os.PathLike[str] | Data,
    *,
    encoding: str = "utf-8",
    separator: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    na: Marks = (),
    not_na: Marks = (),
    quotes: bool = True,
    all_rows: bool = False,
    column_types: Mapping[Any, str | Sequence[object]] | None = None,
    like: object = None,
) -> pd.DataFrame:
    """Read a table as people save it, into numbers, dates, times, booleans and text.

    The arguments are the command line's flags, and its notes are a `CellWarning` each. A word among numbers, or a cell
    with two readings, is a ``ValueError``. The frame's ``attrs`` remember how the cells were spelled, and so does a
    table model that is fitted to it.

    Parameters
    ----------
    path : str, path or table
        A CSV, TSV, JSON Lines or ARFF file, gzipped or not; a Parquet or xlsx file; or a table with text to read.
    encoding : str, default="utf-8"
        Of a text file.
    separator : str, optional
        A character, ``"tab"`` or ``"space"``. Detected by default.
    decimal : {"point", "comma"}, optional
        Needed only where no cell proves the decimal mark.
    date_order : {"dmy", "mdy"}, optional
        Needed only where no cell proves whether the day or the month comes first.
    header_row : int, optional
        Counted from 1; 0 if there is no header. Detected by default.
    sheet : str, optional
        The sheet of a workbook; by default, the first that holds a table.
    na, not_na : str, number or list of them
        Further marks of a missing cell, such as -999, and usual ones to keep as values, such as ``"NA"``.
    quotes : bool, default=True
        False if quotes are ordinary characters.
    all_rows : bool, default=False
        Keep rows that look like comments, units, footnotes or totals.
    column_types : dict, optional
        As for `TableClassifier`. Categories become categoricals, and an ``"ignore"`` column is left out.
    like : table model or CaseBase, optional
        A fitted one. Cells that this table leaves in doubt are read as in the table that it was fitted to.

    Returns
    -------
    pandas.DataFrame

    Examples
    --------
    >>> import nearkin
    >>> nearkin.read_table({"price": ["$8,000", "(350.00)"], "sold": ["31/01/2024", "01/02/2024"]})
        price       sold
    0  8000.0 2024-01-31
    1  -350.0 2024-02-01
    """
    notes: list[str] = []
    options = ReadOptions(
        encoding=encoding,
        separator=mark_named(separator),
        decimal=decimal and mark_named(check_choice("decimal", decimal, ("point", "comma", ".", ","))),
        date_order=date_order and check_choice("date_order", date_order, ("dmy", "mdy")),
        header_row=None if header_row is None else check_count("header_row", header_row, 0),
        sheet=sheet,
        quotes=quotes,
        all_rows=all_rows,
        na=_marks(na),
        not_na=_marks(not_na),
        note=notes.append,
    )
    try:
        reader = Interpreter(options)
        reader.fitted |= _spellings_of(like)
        if isinstance(path, str | os.PathLike):
            file = reading.read_table(Path(path).expanduser(), options).flattened()
            types = {file.find(str(name)): given for name, given in (column_types or {}).items()}
            kinds = _kinds(file.cells.columns, types, reader)
            return _frame(_from_file(file, reader, kinds), reader, types, None)
        table = tables.to_table(path)
        plain = Reader(table.samples, reader.fitted, reader.given)
        types = {table.find(name): given for name, given in (column_types or {}).items()}
        columns = (
            _typed(plain.settle(table[name], kind)) for name, kind in _kinds(table.columns, types, plain).items()
        )
        return _frame(columns, plain, types, path.index if isinstance(path, pd.DataFrame) else None)
    except InputError as error:
        error.add_note("Flags are arguments here: --date-order dmy is date_order='dmy', and --type is column_types.")
        raise
    finally:
        for note in notes:
            warn_caller(note)


def _marks(given: Marks) -> tuple[str, ...]:
    return tuple(map(label_of, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))


def _spellings_of(model: Any) -> Mapping[str, Spelling]:
    if model is None:
        return {}
    if hasattr(model, "steps"):
        return _spellings_of(model[0])
    if not (hasattr(model, "_schema") or hasattr(model, "_spellings")):
        raise TypeError(f"like must be a fitted table model or a CaseBase; got a {type(model).__name__}.")
    return dict(model._schema().spellings if hasattr(model, "_schema") else model._spellings)


def _kinds(names: Iterable[str], types: Mapping[str, Any], reader: Reader) -> dict[str, Kind | None]:
    kinds = {name: reader.fitted.get(name, Spelling()).kind for name in names if types.get(name) != "ignore"}
    for name in kinds.keys() & types.keys():
        given = "ordered" if isinstance(types[name], list | tuple) else types[name]
        kinds[name] = CELL_KINDS.get(check_choice(f"The type of column {name!r}", given, [*CELL_KINDS, "id"]), "text")
    return kinds


def _from_file(file: Sheet, reader: Interpreter, kinds: Mapping[str, Kind | None]) -> Iterator[Column]:
    for name, kind in kinds.items():
        is_opaque = holds_objects(file.cells[name].dtype)
        column = tables.read_series(name, as_text(file.cells[name]) if is_opaque else reader.read(file, name, kind))
        yield column if is_opaque else column.spelled(reader.settled[name])


def _typed(column: Column) -> Column:
    match column.spelling.kind:
        case "text":
            values = column.words()
        case "date":
            values = column.dates()
        case "vector":
            values = column.vectors()
        case "boolean" if not np.isnan(truths := column.numbers()).any():
            values = truths == 1
        case _:
            values = column.numbers() if column.is_text or column.spelling.na else column.values
    return Column(column.name, values, column.categorical, column.order, column.spelling)


def _frame(columns: Iterable[Column], reader: Reader, types: Mapping[str, Any], index: pd.Index | None) -> pd.DataFrame:
    cells = {}
    for column in columns:
        given = types.get(column.name, "category" if column.name in reader.codes or column.categorical else None)
        order = tuple(map(label_of, given)) if isinstance(given, list | tuple) else column.order
        if order is not None:
            codes, labels = column.labels()
            column.refuse(
                np.flatnonzero(np.array([*(label not in order for label in labels), False])[codes]),
                f"one of {list(order)}",
            )
            cells[column.name] = pd.Categorical.from_codes(codes, labels).set_categories(order, ordered=True)
        else:
            cells[column.name] = pd.Categorical(column.values) if given == "category" else column.native()
    frame = pd.DataFrame(cells, index=index)
    telling = {name: each for name, each in reader.spellings.items() if each != Spelling(each.kind)}
    frame.attrs[tables.SPELLINGS] = {name: spelling.state() for name, spelling in telling.items()}
    return frame
