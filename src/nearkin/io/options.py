"""What a user can say about how a table is written, and the sizes past which a table is refused.

The command line imports this module as it starts, so it needs neither NumPy nor polars.
"""

from dataclasses import dataclass

from nearkin._errors import InputError

MAX_COLUMNS = 16_384
MAX_LINE_CHARACTERS = 4_000_000
# These two bind a table that is held whole. One that is streamed may have any length.
MAX_CELLS = 200_000_000
MAX_BYTES = 4_000_000_000
MAX_WORKBOOK_CELLS = 50_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000

# A text file is streamed in batches of about this many bytes, and other files in batches of this many cells.
BATCH_BYTES = 2_000_000
BATCH_CELLS = 500_000

_MARKS_BY_NAME = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of ``read_table`` that describe a file. Each that is None is worked out from the file."""

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    # The header's row counts from 1. It is 0 for a table without a header.
    header_row: int | None = None
    sheet: str | None = None
    quotes: bool = True
    # This keeps the rows that look like comments, units, footnotes or totals.
    all_rows: bool = False
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()


def mark_named(name: str | None) -> str | None:
    """Return a separator or a decimal mark, given its name or the mark itself."""
    if name is None:
        return None
    mark = _MARKS_BY_NAME.get(name, name)
    if len(mark.encode()) != 1 or mark in '"\r\n':
        raise ValueError(f"--separator takes one ASCII character, tab or space; got {name!r}.")
    return mark


def check_width(file: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{file} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
