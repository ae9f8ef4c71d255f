"""Set aside the rows of a sheet that are not data: empty ones, comments and repeated headers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from nearkin.data.spelling import Spelling
from nearkin.io.header import Header, is_measure
from nearkin.io.options import ReadOptions
from nearkin.io.table import Sheet, is_filled


def without_asides(batches: Iterable[Sheet], header: Header, options: ReadOptions) -> Iterator[Sheet]:
    """The batches' rows of data. What else they held is counted in a note, after the last of them."""
    found: dict[str, list[int]] = {}
    for batch in batches:
        asides = {"empty row": _empty(batch.cells)}
        if not options.all_rows:
            asides |= {"comment": _comments(batch.cells, header), "repeated header": _headers(batch.cells, header)}
        for what, positions in asides.items():
            if positions:
                found.setdefault(what, [0, batch.rows[positions[0]]])[0] += len(positions)
        batch = batch.without([position for positions in asides.values() for position in positions])
        if max(header.names) in header.measured and not options.all_rows:
            batch = replace(batch, cells=_without_closing_comments(batch.cells))
        yield replace(batch, has_header=bool(header.cells), aliases=header.aliases)
    for what, (count, first) in found.items():
        options.note(f"{batch.source}: set aside {count:,} {what}{'s' * (count > 1)}, first row {first}.")


def _empty(cells: pl.DataFrame) -> list[int]:
    filled = pl.repeat(False, cells.height, eager=True)
    for column in cells.iter_columns():
        if (filled := filled | is_filled(column)).all():
            break
    return (~filled).arg_true().to_list()


def _rows_where(cells: pl.DataFrame, pattern: str) -> Iterator[tuple[int, list[str]]]:
    """The positions and stripped cells of the rows whose first cell matches."""
    if cells.dtypes[0] == pl.String:
        positions = cells.to_series(0).alias("").str.contains(pattern).arg_true()
        for position, row in zip(positions, cells[positions].iter_rows(), strict=True):
            yield position, ["" if cell is None else str(cell).strip() for cell in row]


def _comments(cells: pl.DataFrame, header: Header) -> list[int]:
    """A row that starts with # is data all the same if it fits the table, as a colour or a hashtag does."""
    is_missing = Spelling().is_missing

    def is_comment(row: Sequence[str]) -> bool:
        measures = [cell for position, cell in zip(header.names, row, strict=True) if position in header.measured]
        if not all(is_missing(cell) or is_measure(cell) for cell in measures):
            return not is_missing(row[0])
        if header.follows_comments and not measures and row[0].startswith("# "):
            return True
        return row[0] == "```" or (len(row) > 1 and not any(row[1:]) and (" " in row[0] or not row[0].strip("#-=")))

    return [position for position, row in _rows_where(cells, r"^\s*(#|```)") if is_comment(row)]


def _without_closing_comments(cells: pl.DataFrame) -> pl.DataFrame:
    """Without what follows a # after the number that ends a row."""
    last = cells.to_series(cells.width - 1)
    if last.dtype != pl.String or not last.alias("").str.contains(" #", literal=True).any():
        return cells
    return cells.with_columns(last.alias("").str.replace(r"^(\s*\S*\d)\s+#(\s.*|\D.*)?$", "$1").alias(last.name))


def _headers(cells: pl.DataFrame, header: Header) -> list[int]:
    """Joined files repeat their header."""
    titles = [header.cells[position] if position < len(header.cells) else "" for position in header.names]
    if not header.cells or not (header.measured or len(titles) > 1):
        return []
    first = f"^\\ufeff?\\s*{pl.escape_regex(titles[0])}\\s*$"
    return [position for position, row in _rows_where(cells, first) if row[1:] == titles[1:]]
