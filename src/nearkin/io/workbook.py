"""Read one sheet of an xlsx workbook."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from xml.etree.ElementTree import ParseError

import fastexcel
import polars as pl

from nearkin.data.spelling import Spelling
from nearkin.io.asides import without_asides
from nearkin.io.formatting import Formatting, cell_at, read_formatting
from nearkin.io.header import SAMPLE_ROWS, read_header
from nearkin.io.options import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, ReadOptions
from nearkin.io.table import InputError, Sheet, is_filled, listed

_DIMENSION = re.compile(rb'dimension ref="[A-Z]{1,3}\d+:([A-Z]{1,3}\d{1,9})"')
_PRINTED_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d*[1-9])?(e-\d+)?$"
_DAY = r"^(\d{4}-\d\d-\d\d) 00:00:00$"


def read_workbook(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """The whole sheet as one batch: the format cannot be streamed."""
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{source} is empty.")
    try:
        _check_size(path, source)
        book = fastexcel.read_excel(path.read_bytes())
        sheet = _choose_sheet(book, source, options)
        # Asked for text, the reader keeps words such as None but rounds numbers; so it is asked for both.
        texts, numbers = _load(book, sheet, "string"), _load(book, sheet, "float")
        if any(column.str.contains(r"\d,\d").any() for column in texts):
            # Beside 1.650,5 the text 1.700 is no number with a point. Asked for truth values, the reader skips text.
            pairs = zip(numbers, _load(book, sheet, "boolean"), strict=True)
            numbers = pl.DataFrame([each.set(truths.is_null(), None) for each, truths in pairs])
        formatting = read_formatting(path, sheet)
        # It prints a time of day or a duration as a date near 1900.
        has_times = {"time", "duration"} & set(formatting.kinds.values())
        spans = _load(book, sheet, "duration") if has_times else None
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError, KeyError, ParseError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{source} is damaged, or is not an xlsx workbook: {reason}.") from None
    columns, spellings = [], []
    for position in range(texts.width):
        kind = formatting.kinds.get(formatting.first_column + position)
        cells, spelling = _shown(
            texts.to_series(position),
            numbers.to_series(position),
            kind,
            None if spans is None else spans.to_series(position),
        )
        columns.append(cells)
        spellings.append(spelling)
    top = pl.DataFrame(columns).head(SAMPLE_ROWS + max(options.header_row or 0, 0))
    sample = [[(cell or "").strip() for cell in row] for row in top.iter_rows()]
    # A column whose first value lies below the sample is still a column.
    late = ["NA" if is_filled(column.slice(len(sample))).any() else "" for column in columns]
    header = read_header(source, [*sample, late], options)
    if formatting.error:
        options.note(f"{source}: cell {formatting.error} holds a spreadsheet's error. Such cells count as missing.")
    _unmerge(columns, formatting, header.rows)
    named = {name: _typed(columns[at].slice(header.rows)) for at, name in header.names.items()}
    table = Sheet.numbered(source, pl.DataFrame(named), header.rows + 1)
    declared = {name: spellings[at] for at, name in header.names.items()}
    yield from without_asides([replace(table, spellings=declared)], header, options)


def _load(book: fastexcel.ExcelReader, sheet: str, dtype: fastexcel.DType, rows: int | None = None) -> pl.DataFrame:
    return pl.DataFrame(book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype, n_rows=rows))


def _check_size(path: Path, source: str) -> None:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{source} unpacks to {size:,} bytes; the limit for xlsx is {MAX_WORKBOOK_BYTES:,}. "
                "Save it as CSV or Parquet."
            )
        for name in archive.namelist():
            if not name.startswith("xl/worksheets/"):
                continue
            with archive.open(name) as member:
                corner = _DIMENSION.search(member.read(4096))
            if corner is None:
                continue
            # The reader allocates the whole rectangle, however little of it is filled.
            row, column = cell_at(corner[1])
            if (row + 1) * (column + 1) > MAX_WORKBOOK_CELLS:
                raise InputError(
                    f"{source} has a sheet that reaches cell {corner[1].decode()}; the limit for xlsx "
                    f"is {MAX_WORKBOOK_CELLS:,} cells. Delete the empty rows and columns, or save it as CSV."
                )


def _choose_sheet(book: fastexcel.ExcelReader, source: str, options: ReadOptions) -> str:
    names = book.sheet_names
    if options.sheet is not None:
        for name in names:
            if name.casefold() == options.sheet.casefold():
                return name
        raise InputError(f"{source} has no sheet {options.sheet!r}. Its sheets are {listed(names)}.")
    if len(names) == 1:
        return names[0]
    # A cover sheet or a page of notes has one column or hardly any rows.
    shapes = ((name, _load(book, name, "string", rows=10).shape) for name in names)
    chosen = next((name for name, (rows, columns) in shapes if rows > 1 and columns > 1), names[0])
    options.note(f"{source}: reading sheet {chosen!r} of {listed(names)}; --sheet picks another.")
    return chosen


def _shown(
    texts: pl.Series, numbers: pl.Series, kind: str | None, spans: pl.Series | None
) -> tuple[pl.Series, Spelling]:
    """A column as text, in which numbers have all their digits, and times and percentages look like such."""
    # Text such as 007 or 1.50 converts too, but the reader never prints a number in that way.
    is_number = texts.str.contains(_PRINTED_NUMBER).fill_null(False) & numbers.is_not_null()
    rounded = is_number & (texts.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    shown = numbers.cast(pl.String).zip_with(rounded, texts.str.replace(_DAY, "$1"))
    spelling = Spelling(decimal="." if (is_number & (numbers % 1 != 0)).any() else None)
    if kind == "percent" and is_number.any():
        shares = [None if each is None else f"{Decimal(f'{each:.15g}').scaleb(2):f}%" for each in numbers]
        return pl.Series(shares, dtype=pl.String).zip_with(is_number, shown).alias(texts.name), Spelling(
            decimal=".", percent=0.01
        )
    if spans is not None and kind in ("time", "duration") and spans.count():
        clocks = [None if each is None else _clock(each, kind == "time") for each in spans.dt.total_milliseconds()]
        return pl.Series(texts.name, clocks, pl.String).fill_null(shown), Spelling(
            "time" if kind == "time" else "duration"
        )
    return shown, spelling


def _clock(milliseconds: int, is_time_of_day: bool) -> str:
    """08:30:00 for a time of day, and 8:30:00 for a duration."""
    minutes, rest = divmod(milliseconds % 86_400_000 if is_time_of_day else abs(milliseconds), 60_000)
    text = f"{minutes // 60:0{1 + is_time_of_day}}:{minutes % 60:02}:{rest / 1000:06.3f}".removesuffix(".000")
    return f"-{text}" if milliseconds < 0 and not is_time_of_day else text


def _unmerge(columns: list[pl.Series], formatting: Formatting, first_row: int) -> None:
    """Give each cell of a merged range the value that it shows. A remark across the table's width stays one cell."""
    sources: dict[int, dict[int, str | None]] = {}
    for (top, left), (bottom, right) in formatting.merged:
        left, right = left - formatting.first_column, right - formatting.first_column
        if first_row <= top < len(columns[0]) and 0 <= left < len(columns):
            rows = dict.fromkeys(range(top, min(bottom + 1, len(columns[0]))), columns[left][top])
            for at in range(left, min(right if left else 0, len(columns) - 1) + 1):
                sources.setdefault(at, {}).update(rows)
    for at, cells in sources.items():
        columns[at] = columns[at].scatter(list(cells), pl.Series(list(cells.values()), dtype=pl.String))


def _typed(texts: pl.Series) -> pl.Series:
    """Booleans where every cell is one, and numbers where every cell is one and keeps its digits."""
    if texts.count() and texts.is_in(["true", "false"]).all():
        return texts == "true"
    if not texts.count() or not texts.str.contains(_PRINTED_NUMBER).all():
        return texts
    numbers = texts.cast(pl.Float64)
    if ((texts.str.count_matches(r"\d") > 15) & (numbers.cast(pl.String) != texts)).any():
        return texts
    return numbers.cast(pl.Int64) if ((numbers == numbers.round()) & (numbers.abs() < 1e15)).all() else numbers
