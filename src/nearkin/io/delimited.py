"""Read text whose cells are separated by commas, semicolons, tabs, bars or spaces, in batches of text cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import polars as pl

from nearkin.data.spelling import is_number
from nearkin.io.asides import without_asides
from nearkin.io.header import SAMPLE_ROWS, Header, Rows, check_width, is_measure, measured_columns, read_header
from nearkin.io.options import BATCH_CELLS, MAX_LINE_CHARACTERS, ReadOptions
from nearkin.io.table import InputError, Sheet, first_true, is_filled
from nearkin.io.text import Lines, open_lines

_SEPARATORS = "\t;|,"
# A space stands for any run of spaces and tabs.
_SPACES = " "
_QUOTED_CELL = r"""((?<![^{} \t\r\n])"[^"]*+(?:""[^"]*+)*+(?:"|\Z))"""


def read_delimited(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """At least one batch, which has the columns even where the file has no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with open_lines(path, source, options.encoding, newline="") as lines:
        block = lines.block()
        if "\0" in block.partition("\n")[0]:
            raise InputError(f"{source} is not {options.encoding} text. If it is a table, give its --encoding.")
        separator = options.separator or _likeliest_separator(block, source, options)
        sample = _sample(block, separator, options)
        check_width(source, max(map(len, sample), default=0))
        # Between commas, a cell too many is more often half of a number.
        header = read_header(source, sample, options, may_lack_a_name=separator != ",")
        # Room for empty cells that trail the header's.
        width = max([max(header.names) + 1, *(len(row) for row in sample[header.rows :] if row and row[0][:1] != "#")])
        yield from without_asides(_batches(block, lines, header, width, separator, source, options), header, options)


def _batches(
    block: str, lines: Lines, header: Header, width: int, separator: str, source: str, options: ReadOptions
) -> Iterator[Sheet]:
    row, skip = 1, header.rows
    while block:
        for cells in _split(_tidy(block, separator, options), lines, width, separator, source, row, skip, options):
            row += skip
            named = pl.DataFrame({name: cells.to_series(at) for at, name in header.names.items()})
            _check_no_extra_cells(cells, header, source, row)
            yield replace(Sheet.numbered(source, named, row), points_may_group=separator == ";")
            row, skip = row + cells.height, 0
        block = lines.block()


def _tidy(block: str, separator: str, options: ReadOptions) -> str:
    """Outside quotes: no CR without an LF; and where spaces separate, one between cells and no closing comment."""
    changes = [(r"\r(?!\n)", "\n")] if "\r" in block and block.count("\r") > block.count("\r\n") else []
    if separator == _SPACES:
        changes += [(r"[ \t]{2,}|\t", " "), (r"(?<=\S) #(?: [^\r\n]*)?(?=[\r\n]|\Z)|(?<![^\n]) | (?![^\r\n])", "")]
    for pattern, replacement in changes:
        if options.quotes and '"' in block:
            either = f"{_QUOTED_CELL.format(re.escape(separator))}|{pattern}"
            block = re.sub(either, lambda found, new=replacement: found[1] or new, block)  # type: ignore[misc]
        else:
            block = re.sub(pattern, replacement, block)
    return block


def _records(
    block: str, more: Iterable[str], separator: str, options: ReadOptions, strict: bool
) -> Iterator[list[str]]:
    """The records that start in the block, by the standard library's reader, which allows 5" inside a cell."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    text = io.StringIO(block, newline="")
    records = csv.reader(
        itertools.chain(text, more), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    while (start := text.tell()) < len(block):
        if block.startswith(("# ", "##"), start) and _has_loose_quotes(line := text.readline(), separator):
            yield [line.strip()]  # The quotes of a comment need not pair up.
        else:
            text.seek(start)
            yield next(records)


def _sample(block: str, separator: str, options: ReadOptions) -> list[list[str]]:
    wanted = SAMPLE_ROWS + max(options.header_row or 0, 0)
    records = _records(_tidy(_top(block, wanted), separator, options), (), separator, options, strict=False)
    rows = [[cell.strip() for cell in record] for record in records]
    # Where spaces separate, the mark of a comment is no cell.
    return [[" ".join(row[:2]), *row[2:]] if separator == _SPACES and row[:1] == ["#"] else row for row in rows]


def _top(block: str, rows: int) -> str:
    """The first lines, with that many that are not comments."""
    text = io.StringIO(block[:MAX_LINE_CHARACTERS], newline="")
    next(itertools.islice((line for line in text if not line.startswith("# ")), rows - 1, None), None)
    return block[: text.tell()]


def _likeliest_separator(block: str, source: str, options: ReadOptions) -> str:
    """The one that cuts the most rows into the same number of cells."""
    top = _top(block, SAMPLE_ROWS + max(options.header_row or 0, 0))
    plain = re.sub(r"(?m)^(#[ #]|#\r?$|```).*", "", top)
    samples = {
        each: [row for row in _sample((plain.strip() and plain) or top, each, options) if any(row)]
        for each in _SEPARATORS + _SPACES
    }
    scores = {separator: _agreement(samples[separator]) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # In a table of one column, a few cells may hold any character.
    cuts = 3 * scores[best] > len(samples[best])
    has_quoted_cells = re.search(r'(?m)^"[^"\n]*" +\S| "[^"\n]*"\r?$', plain) is not None
    if _are_spaced(samples[_SPACES], samples[best] if cuts else None, has_quoted_cells):
        return _SPACES
    first, *rest = samples[";"] or [[""]]
    is_one_column = "," not in first[0] and all(
        len(row) == 1 and (is_number(row[0]) or "," not in row[0]) for row in rest
    )
    if is_one_column and len(first) == 1 and any(len(row) > 1 for row in samples[","]) and not is_measure(first[0]):
        options.note(f"{source}: reading one column, in whose numbers commas stand; --separator overrules that.")
        return ";"
    return best if cuts else ","


def _agreement(rows: Rows) -> int:
    widths = Counter(map(len, rows))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most if most > 1 or not widths[1] else 0


def _are_spaced(rows: Rows, rival: Rows | None, has_quoted_cells: bool) -> bool:
    """Whether spaces cut all the rows alike, and lay bare what the rival separator, if any, leaves joined."""
    width = len(rows[-1]) if rows else 0
    titles = next((at for at, row in enumerate(rows) if len(row) == width), 0)
    table = rows[titles:]
    odd = sum(len(row) != width for row in table)
    if width < 2 or 10 * odd > len(table):
        return False
    numeric = len(measured_columns([[cell * (cell[-1:] != ",") for cell in row] for row in table]))
    if rival is not None:
        if len(set(map(len, rival))) == 1:
            return not titles and any(_are_numbers(cell) for cell in rival[-1])
        is_ragged = len(rival[0]) == 1 or (not odd and len(rival[0]) == width)
        return is_ragged and not titles and numeric + has_quoted_cells >= max(1, len(measured_columns(rival)))
    # One column of dates, of addresses or of weights in kg has spaces too, but its header seldom has as many.
    if not has_quoted_cells and measured_columns([[" ".join(row)] for row in table]) and (titles or len(table) > 1):
        return False
    if titles and any(map(is_measure, table[0])):
        return numeric > 1 or has_quoted_cells
    return numeric > 0 or has_quoted_cells or (width > 2 and len(table) > 2 and not titles and not odd)


def _are_numbers(cell: str) -> bool:
    """Whether a cell holds several."""
    parts = [part for part in cell.split() if part not in ("?", "NA")]
    return len(parts) > 1 and all(map(is_number, parts)) and not is_number(cell)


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
    inner = f"[^{re.escape(separator)}\\r\\n]"
    return not re.fullmatch(rf'(?:[^"]*+(?<!{inner})(?:"[^"]*+")++(?!{inner}))*+[^"]*+', block)


def _loose_records(
    block: str, lines: Lines, width: int, separator: str, source: str, row: int, skip: int, options: ReadOptions
) -> Iterator[list[str | None]]:
    """Records of ``width`` cells, by the slow reader that knows the row of a fault."""
    first = row
    try:
        for record in _records(block, iter(lines.line, ""), separator, options, strict=True):
            if row - first >= skip and "".join(record[width:]).strip():
                if not record[0].startswith("#") or options.all_rows:
                    raise _too_many_cells(source, row)
                record = [f"# {separator.join(record)}"]
            yield [cell or None for cell in record[:width]] + [None] * (width - len(record))
            row += 1
    except csv.Error:
        raise InputError(
            f"{source}, row {row}: a cell opens with a quote that is not closed where the cell ends. "
            "Double the quotes inside a quoted cell, or give --no-quotes if quotes are ordinary characters here."
        ) from None


def _check_no_extra_cells(cells: pl.DataFrame, header: Header, source: str, first_row: int) -> None:
    extra = [is_filled(cells.to_series(position)) for position in range(cells.width) if position not in header.names]
    is_comment = cells.to_series(0).str.starts_with("#").fill_null(False)
    if rows := [first_true(odd) for filled in extra if (odd := filled & ~is_comment).any()]:
        raise _too_many_cells(source, first_row + min(rows))


def _too_many_cells(source: str, row: int) -> InputError:
    return InputError(
        f"{source}, row {row} has more cells than the header has names. Put quotes round a cell that holds the "
        "separator, or give --separator or --header-row."
    )
