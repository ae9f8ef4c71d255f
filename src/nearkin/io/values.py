"""A sheet's columns as numbers, dates or text: the table models' reader, speaking of a file's rows and flags."""

import datetime
import json
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._arrays import FloatArray, IntArray
from nearkin._errors import RowError
from nearkin.data.dates import looks_like_date
from nearkin.data.reader import CODE, DECIMAL, SAMPLE, Reader, about, infer_kind
from nearkin.data.spelling import Kind, Spelling
from nearkin.data.table import Column, read_series
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet, quoted

_TELLING_CELLS = 20


class Interpreter(Reader):
    """Reads the cells of one file, in which a word among numbers or dates is an error."""

    advice = {  # noqa: RUF012
        "decimal": "Give --decimal comma or --decimal point.",
        "date_order": "Give --date-order dmy or --date-order mdy.",
        "kind": "--type overrules that, and --na names a word that marks a missing cell.",
    }
    _table: Sheet

    def __init__(self, options: ReadOptions) -> None:
        given = Spelling(None, options.decimal, options.date_order, na=options.na, not_na=options.not_na)
        super().__init__(self._samples, given=given)
        self._options = options
        # The first row of the batch in which a column drew a remark. Later batches would only repeat it.
        self._noted: dict[str | int | None, int] = {}

    def read(self, table: Sheet, name: str, kind: Kind | None = None) -> pl.Series:
        """A column as the given kind, or as the kind that its cells show. Missing cells are null."""
        self._table, self.points_may_group = table, table.points_may_group
        cells, declared = table.cells[name].alias(""), table.spellings.get(name, Spelling())
        if kind == "date" and declared.kind in ("time", "duration"):  # As release 1 read them from a workbook.
            spans = pl.Series(declared.numbers(cells.fill_null("").to_list()) * 1e6, nan_to_null=True)
            cells, declared = spans.round().cast(pl.Duration("us")) + datetime.datetime(1899, 12, 31), Spelling()
        stored = kind_of(cells.dtype)
        if holds_objects(cells.dtype):
            raise InputError(f"{table.source}, column {name!r} holds {cells.dtype}. Leave it out with --ignore.")
        if kind is None and isinstance(cells.dtype, pl.List) and cells.list.len().drop_nulls().n_unique() > 1:
            cells, stored = as_text(cells), "text"
        if kind not in (None, stored) or (stored == "date" and self.given.na):
            declared = declared if stored == "text" else replace(declared, decimal=".")
            cells, kind = as_text(cells), kind or stored
        with table.locating():
            if cells.dtype == pl.String and (numbers := self._bare_numbers(name, cells, declared, kind)) is not None:
                return numbers.alias(name)
            column = self.settle(_column(name, cells, declared), kind)
            return self._series(column, cells, is_inferred=kind is None).alias(name)

    def read_quantity(self, table: Sheet, name: str) -> pl.Series:
        """A column that must lie on a line: as dates if its cells are dates, and otherwise as numbers."""
        cells = table.cells[name].alias("")
        if cells.dtype != pl.String:
            return self.read(table, name, "date" if kind_of(cells.dtype) == "date" else "number")
        sample = _column(name, cells.gather_every(1 + len(cells) // SAMPLE), self.known(name, Spelling()))
        return self.read(table, name, "date" if infer_kind(sample).kind == "date" else "number")

    def sequel(self) -> "Interpreter":
        """For a later table with the same columns, in which what is in doubt is read as it was here."""
        later = Interpreter(self._options)
        later.fitted = self.spellings
        return later

    def remark(self, remark: RowError) -> None:
        if self._noted.setdefault(remark.column, self._table.rows[0]) == self._table.rows[0]:
            self._options.note(self._table.place(remark.row, str(remark.column)) + remark.after)

    mention = remark

    def _samples(self) -> Iterator[Column]:
        heads = (column.head(1000) for column in self._table.cells if column.dtype == pl.String)
        return (read_series(head.name, head) for head in heads)

    def _bare_numbers(self, name: str, cells: pl.Series, declared: Spelling, kind: Kind | None) -> pl.Series | None:
        """A short cut for a column of nothing but digits and one mark, which its first such cells prove."""
        spelling = self.known(name, declared)
        if kind not in (None, "number") or spelling.kind not in (None, "number") or spelling.na:
            return None
        cells = cells.set(cells.is_in(list(spelling.marks)).fill_null(False), None)
        numbers, sample = cells.cast(pl.Int64, strict=False), cells.head(0)
        if numbers.null_count() > cells.null_count():
            sample = cells.filter(cells.str.contains(DECIMAL.shape.pattern)).head(_TELLING_CELLS)
            mark = spelling.decimal or DECIMAL.proved(sample.to_list())
            # A mark other than the model's calls for a remark, with its row.
            if mark is None or self.fitted.get(name, spelling).decimal not in (None, mark):
                return None
            bare = (
                cells if mark == "." else cells.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
            )
            numbers = bare.cast(pl.Float64, strict=False)
        if not 0 < cells.count() == numbers.is_finite().sum() or (
            kind is None and cells.str.contains(CODE.pattern).any()
        ):
            return None
        self.settle(_column(name, sample, declared), "number")
        return numbers

    def _series(self, column: Column, cells: pl.Series, is_inferred: bool) -> pl.Series:
        kind = column.spelling.kind
        if kind == "text":
            words = pl.Series(column.words().tolist(), dtype=pl.String)
            return words.cast(cells.dtype) if column.categorical else words
        if kind == "vector":
            vectors = column.vectors()
            return pl.select(pl.when(pl.Series(~np.isnan(vectors[:, 0]))).then(pl.Series(vectors))).to_series()
        values = column.dates(strict=False) if kind == "date" else column.numbers(strict=False)
        if len(strays := column.strays(np.isnan(values))):
            text = str(column.cell(strays[0])).strip()
            if not (is_inferred and self._table.mixes_types and 10 * len(strays) > cells.count()):
                raise self._refusal(column, strays, is_inferred)
            self.remark(about(column, text, f"unlike other cells, so the column is text. {self.advice['kind']}"))
            return self._series(self.settle(column, "text"), cells, is_inferred)
        series = pl.Series(values, nan_to_null=True)
        if kind == "date":
            if column.spelling.zone:
                return series.dt.replace_time_zone("UTC")
            return (
                series.cast(pl.Date)
                if cells.dtype != pl.Datetime and (series.dt.truncate("1d") == series).all()
                else series
            )
        if kind in ("time", "duration"):
            return (
                (series * 1e9).round().cast(pl.Int64).cast(pl.Time, strict=False)
                if kind == "time"
                else (series * 1e6).round().cast(pl.Duration("us"))
            )
        if cells.dtype.is_integer() or cells.dtype == pl.Float32:
            return cells.set(series.is_null(), None)
        if kind == "number" and column.is_text and _are_integers(column, values):
            return series.cast(pl.Int64)
        return series.cast(pl.Boolean) if kind == "boolean" else series

    def _refusal(self, column: Column, strays: IntArray, is_inferred: bool) -> InputError:
        text, others = str(column.cell(strays[0])).strip(), len(strays) - 1
        fault = f"{quoted(text)} is not {column.expected}" + f", nor are {others:,} more cells" * bool(others)
        advice = f"Correct it, or give --na {quoted(text)} if it marks a missing cell"
        if is_inferred:
            advice += f", or --type {column.name + '=category'!r} if the column holds names or codes"
        elif looks_like_date(text) or (column.spelling.kind == "date" and re.fullmatch(r"\d{5}([.,]\d+)?", text)):
            advice += ". If a spreadsheet saved one table's dates as counts of days, format them as dates"
        return InputError(f"{self._table.place(int(strays[0]), column.name)}: {fault}. {advice}.")


def _are_integers(column: Column, values: FloatArray) -> bool:
    """Whether the cells would be integers without their spaces, signs and groups."""
    present = values[~np.isnan(values)]
    is_whole = len(present) and (present == np.round(present)).all() and np.abs(present).max() < 2**53
    return bool(is_whole) and not re.search(rf"\d[{column.spelling.decimal or '.'}eE]", " ".join(column.texts))


def _column(name: str, cells: pl.Series, declared: Spelling) -> Column:
    column = read_series(name, cells)
    own = column.spelling
    return column.spelled(replace(declared, kind=declared.kind or own.kind, zone=declared.zone or own.zone))


def kind_of(dtype: pl.DataType) -> Kind:
    """Times of day and durations count as numbers."""
    if dtype.is_numeric() or dtype in (pl.Duration, pl.Time):
        return "number"
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        return "vector"
    return "boolean" if dtype == pl.Boolean else "date" if dtype.is_temporal() else "text"


def holds_objects(dtype: pl.DataType) -> bool:
    """Whether a type is one that no model compares: bytes, records, or lists of anything but numbers."""
    return dtype in (pl.Binary, pl.Object) or (dtype.is_nested() and kind_of(dtype) != "vector")


def as_text(column: pl.Series) -> pl.Series:
    """Cells as a CSV file would hold them: whole numbers bare, bytes in hexadecimal, lists and objects as JSON."""
    if column.dtype.is_nested():
        texts = [
            None if cell is None else json.dumps(cell, ensure_ascii=False, default=_spelled)
            for cell in column.to_list()
        ]
        return pl.Series(column.name, texts, dtype=pl.String)
    if column.dtype in (pl.Duration, pl.Binary):
        return column.bin.encode("hex") if column.dtype == pl.Binary else column.dt.to_string()
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.cast(pl.String)


def _spelled(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
