"""What a user can say about how a table is written, and the sizes past which a table is refused."""

from collections.abc import Callable
from dataclasses import dataclass

MAX_COLUMNS = 16_384
MAX_LINE_CHARACTERS = 4_000_000
# These two bind a table that is held whole. One that is streamed may have any length.
MAX_CELLS = 200_000_000
MAX_BYTES = 4_000_000_000
MAX_WORKBOOK_CELLS = 50_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000

BATCH_CHARACTERS = 2_000_000
BATCH_CELLS = 500_000


@dataclass(frozen=True)
class ReadOptions:
    """Each ``None`` is worked out from the file. ``note`` receives remarks that do not stop the reading.

    ``header_row`` is 0 for a table without a header. ``all_rows`` keeps those that look like comments, units or totals.
    """

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    quotes: bool = True
    all_rows: bool = False
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()
    note: Callable[[str], None] = lambda _: None


def mark_named(name: str | None) -> str | None:
    """A separator or a decimal mark, from its name or itself."""
    mark = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}.get(name or "", name)
    if mark is not None and (len(mark.encode()) != 1 or mark in '"\r\n'):
        raise ValueError(f"--separator takes one ASCII character, tab or space; got {name!r}.")
    return mark
