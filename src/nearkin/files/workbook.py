"""Read one sheet of an xlsx workbook."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from nearkin.files.header import SAMPLE_ROWS, find_header, name_columns
from nearkin.files.options import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, ReadOptions
from nearkin.files.table import InputError, Sheet, is_filled, listed

_DIMENSION = re.compile(rb'dimension ref="[A-Z]{1,3}\d+:([A-Z]{1,3})(\d{1,9})"')
_DAY = r"^(\d{4}-\d\d-\d\d) 00:00:00$"


def read_workbook(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """The whole sheet as one batch: the format cannot be streamed."""
    try:
        _check_size(path, source)
        book = fastexcel.read_excel(path.read_bytes())
        sheet = _choose_sheet(book, source, options)
        # Asked for text, the reader keeps words such as None but rounds numbers; so it is asked for both.
        texts, numbers = _load(book, sheet, "string"), _load(book, sheet, "float")
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{source} is damaged, or is not an xlsx workbook: {reason}.") from None
    top = texts.head(SAMPLE_ROWS + max(options.header_row or 0, 0))
    sample = [[(cell or "").strip() for cell in row] for row in top.iter_rows()]
    header = find_header(source, sample, options)
    texts, numbers = texts.slice(header + 1), numbers.slice(header + 1)
    # A column whose first value lies below the sample is still a column.
    sample.append(["x" if is_filled(column).any() else "" for column in texts.iter_columns()])
    cells = {
        name: _column(texts.to_series(position), numbers.to_series(position))
        for position, name in name_columns(source, sample, header).items()
    }
    yield Sheet.numbered(source, pl.DataFrame(cells), header + 2)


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
            columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(corner[1])))
            if columns * int(corner[2]) > MAX_WORKBOOK_CELLS:
                raise InputError(
                    f"{source} has a sheet that reaches cell {(corner[1] + corner[2]).decode()}; the limit for xlsx "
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


def _column(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Numbers where every cell is one, and otherwise text in which numbers have all their digits."""
    shown = texts.cast(pl.Float64, strict=False)
    # Text such as 007 or 1.50 converts too, but the reader never prints a number in that way.
    is_number = texts.str.contains(r"^-?(0|[1-9]\d{0,14})(\.\d*[1-9])?$").fill_null(False) & numbers.is_not_null()
    if texts.null_count() < len(texts) and (is_number | texts.is_null()).all():
        return numbers.cast(pl.Int64) if (numbers == numbers.round()).all() else numbers
    rounded = is_number & (shown != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(rounded, texts.str.replace(_DAY, "$1"))
