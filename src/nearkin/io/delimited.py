"""Read text files in blocks, and split those whose cells are separated by commas, semicolons, tabs, bars or spaces."""

import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import webencodings

from nearkin._arrays import AnyArray
from nearkin._errors import InputError, warn_caller
from nearkin.data.spelling import DECIMAL, Spelling, is_number
from nearkin.data.table import Source
from nearkin.io import layout
from nearkin.io.layout import Header, Rows, is_measure, measured_columns
from nearkin.io.options import (
    BATCH_BYTES,
    BATCH_CELLS,
    MAX_BYTES,
    MAX_CELLS,
    MAX_LINE_CHARACTERS,
    ReadOptions,
    check_width,
)

# Where several of these cut a file equally well, the first is taken.
_SEPARATORS = "\t;|,"
# As a separator, a space stands for any run of spaces and tabs.
_SPACES = " "
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_STILL_OPEN = r'"[^"]*+(?:""[^"]*+)*+\Z'
# In text whose quotes are regular, a record ends at the first line end outside them.
_RECORD = re.compile(rf'(?:{_QUOTED}|[^"\n]++)*+\n')
_FLOAT = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# This many bytes fit in the processor's cache.
_CACHED_BYTES = 2**18
_LINE = re.compile(r"[^\n]*+\n")


def text_blocks(path: Path, file: str, options: ReadOptions) -> Iterator[str]:
    """Yield the text of a file, gzipped or not, in blocks of whole lines. The path ``-`` is standard input."""
    try:
        "".encode(options.encoding)
    except LookupError:
        raise InputError(f"--encoding {options.encoding!r} is not a known text encoding.") from None
    decoder = webencodings.IncrementalDecoder(
        webencodings.Encoding(options.encoding, codecs.lookup(options.encoding)), errors="strict"
    )
    row, rest = 1, ""
    for chunk in itertools.chain(_chunks(path, file), [b""]):
        is_last = len(chunk) < BATCH_BYTES
        try:
            text = rest + decoder.decode(chunk, final=is_last)
        except UnicodeError as error:
            row += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            advice = "Name its encoding with --encoding, such as cp1252."
            raise InputError(f"{file}, row {row}: the file is not {options.encoding} text. {advice}") from None
        if is_last:
            end = len(text)
        elif "\n" in text:
            end = text.rfind("\n") + 1
        else:
            end = text.rfind("\r", 0, -1) + 1  # A CR at the very end may be the first half of a CRLF.
        block, rest = text[:end], text[end:]
        row += _count_line_feeds(chunk)
        if len(rest) > MAX_LINE_CHARACTERS:
            raise InputError(f"{file}, row {row} is past the limit of {MAX_LINE_CHARACTERS:,} characters.")
        if block:
            yield block


def _count_line_feeds(data: bytes | AnyArray) -> int:
    """NumPy counts several times quicker than ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _chunks(path: Path, file: str) -> Iterator[bytes]:
    is_input = str(path) == "-"
    with open(sys.stdin.fileno() if is_input else path, "rb", closefd=not is_input) as raw:
        stream = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        try:
            yield from iter(functools.partial(stream.read, BATCH_BYTES), b"")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{file} is not a whole gzip file: {error}.") from None


def measure_text(path: Path, options: ReadOptions) -> tuple[int, int]:
    """Count the rows and the characters of a file, without parsing it or holding it in memory."""
    rows = characters = quotes = 0
    for block in text_blocks(path, str(path), options):
        pieces = block.split('"') if options.quotes else [block]
        outside_quotes = '"'.join(pieces[quotes % 2 :: 2])
        rows += outside_quotes.count("\n") - outside_quotes.count("\n\n")
        characters += len(block)
        quotes += len(pieces) - 1
        if characters > MAX_BYTES:
            break
    return rows, characters


def read_delimited(path: Path, file: str, options: ReadOptions, as_written: bool = True) -> Iterator[Source]:
    """Yield batches of text cells. There is at least one, which has the columns even if the file has no rows.

    If the cells need not stay ``as_written``, a long, regular file comes as one batch whose fractions are floats.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    blocks = text_blocks(path, file, options)
    top = next(blocks, "")
    if "\0" in top.partition("\n")[0]:
        raise InputError(f"{file} is not {options.encoding} text. If it is a table, give its --encoding.")
    is_named_csv = re.search(r"(?i)\.[ct]sv(\.gz)?$", path.name) is not None
    separator = options.separator or _likeliest_separator(file, top, options, is_named_csv)
    splitter = _Splitter(file, separator, options, itertools.chain([top], blocks))
    first = splitter.next_block()
    sample = _sample(first, separator, options)
    check_width(file, max(map(len, sample), default=0))
    # Between commas, a cell too many is more often half of a number than the name of a row.
    header = layout.find_header(file, sample, options, may_lack_a_name=separator != ",")
    if separator == _SPACES:  # The mark in "# x y z" stands apart from the names.
        header = replace(header, names={at: name.removeprefix("# ") for at, name in header.names.items()})
    # Rows may end in empty cells that the header lacks.
    lengths = [len(row) for row in sample[header.start :] if row and not row[0].startswith("#")]
    width = max([max(header.names) + 1, *lengths])
    whole = None if as_written else _read_at_once(path, file, first, header, sample, separator, options)
    return layout.set_aside_non_data([whole] if whole else splitter.batches(first, header, width), header, options)


def _read_at_once(
    path: Path, file: str, first: str, header: Header, sample: Rows, separator: str, options: ReadOptions
) -> Source | None:
    """Let polars read a long file straight from the disk, which is several times quicker than reading it in blocks.

    Return None unless the file is plain UTF-8 with one record to a line, whose first block needed no change.
    """
    is_plain = options.encoding == "utf-8" and separator != _SPACES and not (options.na or options.not_na)
    if not (is_plain and path.is_file() and path.stat().st_size > BATCH_BYTES):
        return None
    data, start = np.memmap(path, np.uint8, "r"), first.encode()
    if not data[: len(start) + 3].tobytes().removeprefix(codecs.BOM_UTF8).startswith(start):
        return None
    lines = sum(_count_line_feeds(data[at : at + _CACHED_BYTES]) for at in range(0, len(data), _CACHED_BYTES))
    rows = lines + int(data[-1] != ord("\n")) - header.start
    if rows * len(header.names) > MAX_CELLS or list(header.names) != list(range(len(header.names))):
        return None
    declared = _columns_of_floats(header, sample[header.start :], separator, options)
    try:
        cells = pl.read_csv(
            path.absolute(),
            has_header=False,
            skip_lines=header.start,
            schema={name: pl.Float64 if name in declared else pl.String for name in header.names.values()},
            separator=separator,
            quote_char='"' if options.quotes else None,
            null_values=dict.fromkeys(declared, "NA"),
            glob=False,
        )
    except pl.exceptions.PolarsError:
        return None
    source = header.source(file, cells, header.start + 1)
    source = replace(source, declared={**source.declared, **declared}, dot_may_mean_thousands=separator == ";")
    return source if cells.height == rows else None


def _columns_of_floats(header: Header, rows: Rows, separator: str, options: ReadOptions) -> dict[str, Spelling]:
    """Return the columns whose first cells are fractions with a point. Integers may yet turn out to be codes."""
    may_group = separator == ";" or any("," in cell and is_number(cell) for row in rows for cell in row)
    spellings = {}
    for at, name in header.names.items():
        cells = [row[at] for row in rows if at < len(row) and row[at] not in ("", "NA")]
        if all(map(_FLOAT.fullmatch, cells)) and any("." in cell for cell in cells):
            decimal = options.decimal or DECIMAL.proved(cells)
            if decimal == "." or not (decimal or may_group):
                spellings[name] = Spelling(decimal=".", is_assumed=decimal is None)
    return spellings


class _Splitter:
    """Makes each block of a file regular enough for polars to split it, and counts the rows for messages."""

    def __init__(self, file: str, separator: str, options: ReadOptions, blocks: Iterator[str]) -> None:
        self._file, self._separator, self._options, self._blocks = file, separator, options, blocks
        self._record = _RECORD if options.quotes else _LINE
        self._row = 1

    def batches(self, block: str, header: Header, width: int) -> Iterator[Source]:
        """Split the first block, without the rows down to the header, and then all the others."""
        above = itertools.islice(self._record.finditer(block), header.start)
        block = block[max((record.end() for record in above), default=0) :]
        self._row += header.start
        while True:
            for piece in self._pieces(block, width):
                cells = self._split(piece, header, width)
                named = pl.DataFrame({name: cells.to_series(at) for at, name in header.names.items()})
                source = header.source(self._file, named, self._row)
                yield replace(source, dot_may_mean_thousands=self._separator == ";")
                self._row += cells.height
            if not (block := self.next_block()):
                return

    def next_block(self) -> str:
        """Return the next block, in which each record ends in a line feed and quotes stand only round whole cells."""
        text = next(self._blocks, "")
        while text:
            try:
                return self._regular(text if text.endswith("\n") else f"{text}\n")
            except _OpenQuote as error:
                # The cell may go on in the next block.
                more = next(self._blocks, "") if error.reaches_end and len(text) < 2 * MAX_LINE_CHARACTERS else ""
                if not more:
                    row = self._row + len(self._record.findall(self._regular(text[: error.position] + "\n"))) - 1
                    raise InputError(
                        f"{self._file}, row {row}: a cell opens with a quote that is not closed where the cell ends. "
                        "Double the quotes inside a quoted cell, or give --no-quotes if quotes are ordinary here."
                    ) from None
                text += more
        return ""

    def _regular(self, text: str) -> str:
        has_quotes = self._options.quotes and '"' in text
        if self._separator == _SPACES:
            text = _with_single_spaces(text, has_quotes)
        if not has_quotes:
            return re.sub(r"\r(?!\n)", "\n", text) if "\r" in text else text
        between = f"\\x{ord(self._separator):02x}"
        # The regular expressions of polars are many times quicker than Python's.
        if pl.Series([text]).str.contains(rf'^(?:(?:"(?:[^"]|"")*"|[^"{between}\r\n]*)(?:{between}|\r?\n))*$').item():
            return text
        return _irregular_quotes(between).sub(_with_regular_quotes, text)

    def _pieces(self, block: str, width: int) -> list[str]:
        """Short and empty lines are padded to the full width, so a block of them is cut to bound its memory."""
        most_rows = max(1, 8 * BATCH_CELLS // width)
        if _count_line_feeds(block.encode()) <= most_rows:
            return [block]
        records = self._record.findall(block)
        return ["".join(records[start : start + most_rows]) for start in range(0, len(records), most_rows)]

    def _split(self, block: str, header: Header, width: int) -> pl.DataFrame:
        read = functools.partial(
            pl.read_csv,
            has_header=False,
            schema={str(position): pl.String for position in range(width)},
            separator=self._separator,
            quote_char='"' if self._options.quotes else None,
            missing_columns="insert",
        )
        # An empty first line of our own keeps polars from taking the text for a compressed stream.
        with contextlib.suppress(pl.exceptions.PolarsError):
            cells = read(f"\n{block}".encode()).slice(1)
            unnamed = (cells.to_series(position) for position in range(width) if position not in header.names)
            if not any(layout.is_filled(column).any() for column in unnamed):
                return cells
        # Some record has too many cells, and polars does not say which.
        records = (self._checked_record(record, header, row) for row, record in enumerate(self._record.findall(block)))
        return read("".join(["\n", *records]).encode(), truncate_ragged_lines=True).slice(1)

    def _checked_record(self, record: str, header: Header, position: int) -> str:
        """Refuse a record that fills a cell for which the header has no name. A comment becomes one cell instead."""
        bare = re.sub(_QUOTED, "x", record.replace('""', "")) if self._options.quotes else record
        cells = bare.split(self._separator)
        if not any(cell.strip() for at, cell in enumerate(cells) if at not in header.names):
            return record
        line = record.strip()
        if layout.is_comment([line], header) and not self._options.all_rows:
            # Without quotes, the separators become no-break spaces so that they do not split the comment.
            whole = _in_quotes(line) if self._options.quotes else line.replace(self._separator, "\u00a0")
            return f"{self._separator * min(header.names)}{whole}\n"
        raise InputError(
            f"{self._file}, row {self._row + position} has more cells than the header has names. Put quotes round a "
            "cell that holds the separator, or give --separator or --header-row."
        )


class _OpenQuote(Exception):
    """A cell opens with a quote at this position of a text, and does not close with one."""

    def __init__(self, position: int, reaches_end: bool) -> None:
        self.position, self.reaches_end = position, reaches_end


def _irregular_quotes(between: str) -> re.Pattern[str]:
    """Match each cell that has a quote, and each line end that is a lone CR."""
    cell_start, no_quote = rf"(?<![^{between}\r\n])", r'[^"\r\n]*+'
    return re.compile(
        rf'(?P<comment>(?<![^\r\n])#[ #](?:{no_quote}"{no_quote}")*+{no_quote}"{no_quote}(?=[\r\n]))'
        rf"|{cell_start} *(?P<quoted>{_QUOTED})(?:(?!{between}) )*(?=[{between}\r\n])"
        rf'|{cell_start} *(?P<open>{_STILL_OPEN}|")'
        rf'|{cell_start}(?P<inner>[^"{between}\r\n]++"[^{between}\r\n]*+)'
        r"|\r(?!\n)"
    )


def _with_regular_quotes(found: re.Match[str]) -> str:
    """Put quotes round a cell such as 5" nail, and round a comment whose quotes do not pair up."""
    if found["open"]:
        raise _OpenQuote(found.start(), reaches_end=found.end() == len(found.string))
    if text := found["comment"] or found["inner"]:
        return _in_quotes(text)
    return found["quoted"] or "\n"


def _in_quotes(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _with_single_spaces(text: str, has_quotes: bool) -> str:
    """Outside quotes, leave one space between cells and none at the ends of a line."""
    for pattern, replacement in ((r"[ \t]{2,}|\t", " "), (r"(?<![^\r\n]) | (?![^\r\n])", "")):
        if has_quotes:
            either = rf"((?<!\S)(?:{_QUOTED}|{_STILL_OPEN}))|{pattern}"
            text = re.sub(either, lambda found, new=replacement: found[1] or new, text)  # type: ignore[misc]
        else:
            text = re.sub(pattern, replacement, text)
    return text


def _sample(text: str, separator: str, options: ReadOptions) -> list[list[str]]:
    """Return the first rows, each with just the cells that it has. Comments do not count towards their number."""
    quoting = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    lines = io.StringIO(text[:MAX_LINE_CHARACTERS], newline="")
    rows, wanted = [], layout.SAMPLE_ROWS + (options.header_row or 0)
    for row in csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True):  # type: ignore[arg-type]
        if separator == _SPACES and row[:1] == ["#"]:
            row = [" ".join(row[:2]), *row[2:]]
        rows.append(row)
        if not (row and row[0].startswith("# ")):
            wanted -= 1
        if wanted <= 0:
            break
    return rows


def _likeliest_separator(file: str, text: str, options: ReadOptions, is_named_csv: bool) -> str:
    """Return the separator that cuts the most rows into the same number of cells."""
    top = _top_lines(text, layout.SAMPLE_ROWS + (options.header_row or 0))

    def cut(text: str, separator: str) -> Rows:
        return [[cell.strip() for cell in row] for row in _sample(text, separator, options) if any(row)]

    samples = {separator: cut(top, separator) for separator in _SEPARATORS}
    scores = {separator: _agreement(rows) for separator, rows in samples.items()}
    best = max(scores, key=lambda separator: (scores[separator], -_uncut_cells(samples[separator])))
    # In a table of one column, some cells may hold any character. Only titles and footnotes lack a true separator.
    cut_rows = [at for at, row in enumerate(samples[best]) if len(row) > 1]
    inside = samples[best][cut_rows[0] : cut_rows[-1]] if cut_rows else []
    has_uncut_rows = 3 * sum(len(row) == 1 and not row[0].startswith("#") for row in inside) > len(inside)
    score = 0 if has_uncut_rows or 3 * scores[best] <= len(samples[best]) else scores[best]
    spaced = cut(_with_single_spaces(top, options.quotes), _SPACES)
    is_aligned = re.search(r"\S  +\S", top) is not None
    is_better = _agreement(spaced) > score or (_agreement(spaced) == score > 0 and best == "\t" and is_aligned)
    if is_better and _is_a_table(spaced):
        has_quoted_cells = re.search(r'(?m)^"[^"\n]*" +\S| "[^"\n]*"$', top) is not None
        numeric = len(measured_columns([[cell for cell in row if not cell.endswith(",")] for row in spaced]))
        # Addresses and weights in kg have spaces and a number too, so it takes more to overrule a name such as .csv.
        if numeric > 1:
            return _SPACES
        one_number_suffices = is_aligned or not is_named_csv
        if not score and (has_quoted_cells or (numeric and one_number_suffices)):
            return _SPACES
        if numeric and not score and len(spaced[0]) == len(spaced[-1]):
            warn_caller(f"{file} is read as one column. If spaces separate its cells, give --separator space.")
    if _is_one_column_of_commas(samples[";"]):
        warn_caller(f"{file}: reading one column of numbers that contain commas; --separator overrules that.")
        return ";"
    return best if score else ","


def _top_lines(text: str, count: int) -> str:
    """Return the first lines without the comments, except for the last of those at the top, which may be the header."""
    kept: list[str] = []
    opening = ""
    for line in io.StringIO(text[:MAX_LINE_CHARACTERS], newline=None):
        if not re.match(r"#[ #\n]|```", line):
            kept.append(line)
        elif not kept and line.count('"') % 2 == 0:
            opening = line.lstrip("# ")
        if len(kept) == count:
            break
    return "".join([opening, *kept])


def _uncut_cells(rows: Rows) -> int:
    """Count the cells in which another separator is left. Between equals, the separator that leaves fewer is right."""
    return sum(bool(re.search(f"[{_SEPARATORS}]", cell)) and not is_number(cell) for row in rows[:20] for cell in row)


def _agreement(rows: Rows) -> int:
    """Count the rows that have the commonest number of cells above one."""
    widths = Counter(map(len, rows))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most if most > 1 or not widths[1] else 0


def _is_a_table(spaced: Rows) -> bool:
    """Tell whether spaces cut nearly all rows alike, and do not merely cut up dates or numbers such as 1 234."""
    width = len(spaced[-1])
    table = list(itertools.dropwhile(lambda row: len(row) != width, spaced))
    is_even = 10 * sum(len(row) != width for row in table) <= len(table)
    has_lost_header = len(table) < len(spaced) and any(map(is_measure, table[0])) and len(spaced[0]) == 1
    return is_even and not has_lost_header and not all(is_measure(" ".join(row)) for row in table[-2:])


def _is_one_column_of_commas(rows: Rows) -> bool:
    """Tell whether a header without a comma stands above single numbers such as 1,5."""
    if not rows or any(len(row) > 1 for row in rows) or "," in rows[0][0] or is_measure(rows[0][0]):
        return False
    with_commas = [row[0] for row in rows[1:] if "," in row[0]]
    return bool(with_commas) and all(map(is_number, with_commas))
