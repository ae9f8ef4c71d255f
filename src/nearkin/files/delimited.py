"""Read CSV and TSV files in batches of text cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import polars as pl

from nearkin.files.header import SAMPLE_ROWS, check_width, find_header, name_columns
from nearkin.files.options import BATCH_CELLS, MAX_LINE_CHARACTERS, ReadOptions
from nearkin.files.table import InputError, Sheet, is_filled
from nearkin.files.text import Lines, open_lines

_SEPARATORS = "\t;|,"


def read_delimited(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """At least one batch, which has the columns even where the file has no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with open_lines(path, source, options.encoding) as lines:
        block = lines.block()
        if "\0" in block.partition("\n")[0]:
            raise InputError(f"{source} is not {options.encoding} text. If it is a table, give its --encoding.")
        separator = options.separator or _likeliest_separator(block, options)
        sample = _sample(block, separator, options)
        check_width(source, max(map(len, sample), default=0))
        header = find_header(source, sample, options)
        names = name_columns(source, sample, header)
        # Room for empty cells that trail the header's.
        width = max(map(len, sample[header:]))

        row, skip = 1, header + 1
        while block:
            for cells in _split(block, lines, width, separator, source, row, skip, options):
                row += skip
                _check_no_extra_cells(cells, names, source, row)
                named = pl.DataFrame({name: cells.to_series(position) for position, name in names.items()})
                yield Sheet.numbered(source, named, row, points_may_group=separator == ";")
                row, skip = row + cells.height, 0
            block = lines.block()


def _records(lines: Iterator[str], separator: str, options: ReadOptions, strict: bool) -> Iterator[list[str]]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


def _sample(block: str, separator: str, options: ReadOptions) -> list[list[str]]:
    records = _records(io.StringIO(block[:MAX_LINE_CHARACTERS]), separator, options, strict=False)
    wanted = SAMPLE_ROWS + max(options.header_row or 0, 0)
    return [[cell.strip() for cell in record] for record in itertools.islice(records, wanted)]


def _likeliest_separator(block: str, options: ReadOptions) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def agreement(separator: str) -> int:
        widths = Counter(len(row) for row in _sample(block, separator, options) if any(row))
        rows = max((count for width, count in widths.items() if width > 1), default=0)
        return rows if rows > 1 or not widths[1] else 0

    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # In a table of one column, a few cells may hold any character.
    rows = sum(map(any, _sample(block, best, options)))
    return best if 3 * scores[best] > rows else ","


def _split(
    block: str, lines: Lines, width: int, separator: str, source: str, row: int, skip: int, options: ReadOptions
) -> Iterator[pl.DataFrame]:
    """The block's records after the first ``skip``, as ``width`` columns of text."""
    schema = {str(position): pl.String for position in range(width)}
    # Short and empty lines are padded to full width, so a block of them is cut by cells, not by characters.
    compact = block.count("\n") * width <= 8 * BATCH_CELLS
    if compact and not (options.quotes and _has_loose_quotes(block, separator)):
        try:
            # A first line of our own keeps polars from taking the text for a compressed stream.
            cells = pl.read_csv(
                f"\n{block}".encode(),
                has_header=False,
                schema=schema,
                separator=separator,
                quote_char='"' if options.quotes else None,
                missing_columns="insert",
            )
        except pl.exceptions.PolarsError:
            pass
        else:
            yield cells.slice(1 + skip)
            return
    records = itertools.islice(_loose_records(block, lines, width, separator, source, row, skip, options), skip, None)
    while True:
        batch = list(itertools.islice(records, max(1, 8 * BATCH_CELLS // width)))
        yield pl.DataFrame(batch, schema=schema, orient="row")
        if not batch:
            return


def _has_loose_quotes(block: str, separator: str) -> bool:
    """Whether a quote stands inside a cell, or opens one that goes on past the block. Polars misreads both."""
    if '"' not in block:
        return False
    inner = f"[^{re.escape(separator)}\\n]"
    return not re.fullmatch(rf'(?:[^"]*+(?<!{inner})(?:"[^"]*+")++(?!{inner}))*+[^"]*+', block)


def _loose_records(
    block: str, lines: Lines, width: int, separator: str, source: str, row: int, skip: int, options: ReadOptions
) -> Iterator[list[str | None]]:
    """Records by the standard library's reader, which allows 5" inside a cell and knows the row of a fault."""
    text = io.StringIO(block)
    records = _records(itertools.chain(text, iter(lines.line, "")), separator, options, strict=True)
    first = row
    while text.tell() < len(block):
        try:
            record = next(records)
        except csv.Error:
            raise InputError(
                f"{source}, row {row}: a cell opens with a quote that is not closed where the cell ends. "
                "Double the quotes inside a quoted cell, or give --no-quotes if quotes are ordinary characters here."
            ) from None
        if row - first >= skip and "".join(record[width:]).strip():
            raise _too_many_cells(source, row)
        yield [cell or None for cell in record[:width]] + [None] * (width - len(record))
        row += 1


def _check_no_extra_cells(cells: pl.DataFrame, names: dict[int, str], source: str, first_row: int) -> None:
    extra = [is_filled(cells.to_series(position)) for position in range(cells.width) if position not in names]
    if rows := [int(filled.arg_true()[0]) for filled in extra if filled.any()]:
        raise _too_many_cells(source, first_row + min(rows))


def _too_many_cells(source: str, row: int) -> InputError:
    return InputError(
        f"{source}, row {row} has more cells than the header has names. Put quotes round a cell that holds the "
        "separator, or give --separator or --header-row."
    )
