"""Read a table as a pandas frame, typed as the command line types it."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl

from nearkin._arrays import Data
from nearkin._errors import InputError
from nearkin.base.validation import check_choice, check_count
from nearkin.data.dates import DATE_ORDERS
from nearkin.data.inference import CELL_KINDS, checked_levels
from nearkin.data.reader import Reader, Verdict, infer_kind
from nearkin.data.spelling import SAMPLE, Spelling, is_number
from nearkin.data.table import Column, Source, Table, label_of, read_series, to_table
from nearkin.io.layout import data_rows
from nearkin.io.options import ReadOptions, mark_named
from nearkin.io.reading import read_source, table_of, with_options
from nearkin.io.records import flat_frame

Marks = str | float | Iterable[str | float]
Types = Mapping[Any, str | Sequence[object]]
Spellings = Mapping[str, Spelling]

# From this many rows on, columns of varied text take the shortcut in ``_varied_words``.
_MANY_ROWS = 50_000
# Only text that matches this, or that is a mark of a missing cell, is ever changed by being read.
_UNTIDY = r"^[\x00-\x20]|[\x00-\x20]$|[^\x00-\x7f]"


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
    date_order : {"dmy", "mdy", "ymd"}, optional
        Needed only where no cell proves whether the day, the month or a year of two digits comes first.
    header_row : int, optional
        Counted from 1; 0 if there is no header. Detected by default.
    sheet : str, optional
        The sheet of a workbook; by default, the first visible one that holds a table.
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
    options = ReadOptions(
        encoding=encoding,
        separator=mark_named(separator),
        decimal=decimal and mark_named(check_choice("decimal", decimal, ("point", "comma", ".", ","))),
        date_order=date_order and check_choice("date_order", date_order, DATE_ORDERS),
        header_row=None if header_row is None else check_count("header_row", header_row, 0),
        sheet=sheet,
        quotes=quotes,
        all_rows=all_rows,
        na=_marks(na),
        not_na=_marks(not_na),
    )
    fitted = _spellings_of(like)
    try:
        if isinstance(path, str | os.PathLike):
            return _file_frame(Path(path).expanduser(), options, column_types or {}, fitted)
        table = to_table(path)
        table = table.spelled({name: with_options(each.spelling, options) for name, each in table.columns.items()})
        return _typed_table(table, column_types or {}, fitted).to_frame(
            path.index if isinstance(path, pd.DataFrame) else None
        )
    except InputError as error:
        error.add_note("Flags are arguments here: --date-order dmy is date_order='dmy', and --type is column_types.")
        raise


def _file_frame(path: Path, options: ReadOptions, column_types: Types, fitted: Spellings) -> pd.DataFrame:
    # A type that is given or fitted may call for the text of a number, such as the level 1.50.
    has_types = bool(column_types or fitted)
    source = read_source(path, options, as_written=has_types)
    cells = flat_frame(source.cells)
    source = replace(source, cells=cells)
    words = {} if has_types or options.na or options.not_na else _varied_words(source)
    table = table_of(replace(source, cells=cells[[name for name in cells.columns if name not in words]]), options)
    frame = _typed_table(table, column_types, fitted).to_frame()
    for name, column in words.items():
        frame.insert(cells.get_column_index(name), name, column)
    return frame


def _varied_words(source: Source) -> dict[str, Any]:
    """Return the long columns of names, codes or phrases, which go from polars to pandas without a look at each cell.

    Making a million Python strings would take ten times as long as reading the rest of the file.
    """
    if source.cells.height - len(source.set_aside) < _MANY_ROWS:
        return {}
    words: dict[str, Any] = {}
    spelling = Spelling()
    for column in data_rows(source)[1].iter_columns():
        if len(words) == source.cells.width - 1:
            break  # One column must go the usual way, since the frame gets its rows from it.
        if column.dtype != pl.String or column.name in source.declared:
            continue
        cells = column.alias("")
        sample = read_series("", cells.gather_every(len(cells) // SAMPLE))
        if len(sample.distinct[1]) < SAMPLE // 2 or any(map(is_number, sample.texts[:10])):
            continue
        if infer_kind(sample) != Verdict("text"):
            continue
        suspects = cells.filter(cells.str.contains(_UNTIDY) | cells.is_in(list(spelling.marks))).unique()
        changes = {text: word for text in suspects if (word := spelling.word(text)) != text}
        # Only ``Reader`` knows that NA can be a value in a typed format, and only it warns of errors such as #REF!.
        needs_reader = (changes and source.is_typed) or any("#" in text for text in changes)
        if not needs_reader:
            cells = cells.replace(changes) if changes else cells
            words[column.name] = cells.to_pandas() if importlib.util.find_spec("pyarrow") else cells.to_numpy()
    return words


def _typed_table(table: Table, column_types: Types, fitted: Spellings) -> Table:
    types = {table.find(name): given for name, given in column_types.items()}
    reader = Reader(table, fitted)
    names = [name for name in table.columns if types.get(name) != "ignore"]
    columns = {name: _typed(reader, name, types.get(name)) for name in names}
    return Table(columns, table.rows).spelled(reader.spellings)


def _marks(given: Marks) -> tuple[str, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(label_of, given if is_several else [given]))  # type: ignore[arg-type]


def _spellings_of(model: Any) -> Spellings:
    if model is None:
        return {}
    if hasattr(model, "steps"):
        return _spellings_of(model[0])
    if not (hasattr(model, "_schema") or hasattr(model, "_spellings")):
        raise TypeError(f"like must be a fitted table model or a CaseBase; got a {type(model).__name__}.")
    return dict(model._schema().spellings if hasattr(model, "_schema") else model._spellings)


def _typed(reader: Reader, name: str, given: str | Sequence[object] | None) -> Column:
    """Read a column as the type that the user gave, or else as the model read it, or else as its cells show."""
    if isinstance(given, list | tuple):
        column = reader.read(name, "text")
        with reader.table.locating():
            return replace(column, order=checked_levels(column, given))
    if given is None:
        kind = reader.like.get(name, Spelling()).kind
    else:
        kind = CELL_KINDS.get(check_choice(f"The type of column {name!r}", given, [*CELL_KINDS, "id"]), "text")
    column = reader.read(name, kind, finite=False)
    return replace(column, categorical=True) if given == "category" or name in reader.numbered_categories else column
