"""A sheet's columns as polars series, for the commands that do not yet take a ``Table``."""

import polars as pl

from nearkin.data.reader import Reader
from nearkin.data.spelling import Kind, Spelling
from nearkin.data.table import Column, Source
from nearkin.io.options import ReadOptions
from nearkin.io.reading import table_of
from nearkin.io.records import as_text, holds_objects
from nearkin.io.table import Sheet

__all__ = ["Interpreter", "as_text", "holds_objects", "kind_of"]


class Interpreter:
    """Reads the cells of one file, in which a word among numbers or dates is an error."""

    def __init__(self, options: ReadOptions) -> None:
        self._options, self._sheet, self._reader = options, None, Reader()
        self.fitted: dict[str, Spelling] = {}
        self.spellings: dict[str, Spelling] = {}
        self.codes: set[str] = set()
        self._settled: dict[str, Spelling] = {}
        self._remarks: set = set()  # type: ignore[type-arg]

    def read(self, table: Sheet, name: str, kind: Kind | None = None) -> pl.Series:
        return self._series(self._reader_of(table).read(name, kind), table)

    def read_quantity(self, table: Sheet, name: str) -> pl.Series:
        return self._series(self._reader_of(table).read_quantity(name), table)

    def sequel(self) -> "Interpreter":
        later = Interpreter(self._options)
        later.fitted = dict(self.spellings)
        return later

    def _reader_of(self, sheet: Sheet) -> Reader:
        if sheet is not self._sheet:
            source = Source(
                sheet.source,
                sheet.cells,
                sheet.rows.fill_null(1).to_numpy(),
                titles=sheet.cells.columns,
                declared=sheet.spellings,
                is_typed=sheet.mixes_types,
                points_may_group=sheet.points_may_group,
                settled=self._settled,
                remarks=self._remarks,
            )
            self._sheet, self._reader = sheet, Reader(table_of(source, self._options))  # type: ignore[assignment]
        self._reader.like = self.fitted
        return self._reader

    def _series(self, column: Column, sheet: Sheet) -> pl.Series:
        self.spellings |= self._reader.spellings
        self.codes |= self._reader.codes
        kind, name, values = column.spelling.kind, column.name, column.values
        if kind == "text":
            words = pl.Series(name, [None if each is None else str(each) for each in values], dtype=pl.String)
            return words.cast(sheet.cells[name].dtype) if column.categorical else words
        if kind == "vector":
            return pl.select(pl.when(pl.Series(~column.missing)).then(pl.Series(values))).to_series().alias(name)
        series = pl.Series(name, values.tolist() if column.is_text else values, nan_to_null=True)
        if kind == "date":
            if column.spelling.zone:
                return series.dt.replace_time_zone("UTC")
            return series.cast(pl.Date) if (series.dt.truncate("1d") == series).all() else series
        if kind == "time":
            return (series * 1e9).round().cast(pl.Int64).cast(pl.Time, strict=False)
        if kind == "duration":
            return (series * 1e6).round().cast(pl.Duration("us"))
        return series.cast(pl.Boolean) if kind == "boolean" else series


def kind_of(dtype: pl.DataType) -> Kind:
    """Times of day and durations count as numbers."""
    if dtype.is_numeric() or dtype in (pl.Duration, pl.Time):
        return "number"
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        return "vector"
    return "boolean" if dtype == pl.Boolean else "date" if dtype.is_temporal() else "text"
