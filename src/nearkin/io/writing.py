"""Write batches of rows to standard output, or to a file in the format of its ending."""

import gzip
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import polars as pl

from nearkin._atomic import replacing
from nearkin.data.spelling import is_number
from nearkin.io.reading import FORMAT_ADVICE, format_of
from nearkin.io.table import InputError
from nearkin.io.values import as_text

# A sign with nothing after it, such as the class + or a dash for a missing cell, is no formula.
_FORMULA = r"^\s*[-+=@＝＋－＠]\s*\S"
_BARE_NUMBER = r"^[-+][0-9]+([.,][0-9]+)?$"


def check_ending(path: Path) -> None:
    """Refuse an output whose format is unknown, before any work is done."""
    form = format_of(path)
    if form == "arff" or (form is None and (path.suffix or not path.exists() or path.is_file())):
        raise InputError(f"Cannot tell from its ending which format {path} should have. {FORMAT_ADVICE}")


def write_table(batches: Iterable[pl.DataFrame], path: Path, *, verbatim: bool = False) -> None:
    """Write one or more batches with the same columns. An error on the way leaves an earlier file as it was.

    Unless ``verbatim``, text in a CSV or TSV file is kept from running as a formula. A pipe is always verbatim.
    """
    check_ending(path)
    form = format_of(path) or "csv"
    with replacing(path) as draft:
        if form in ("csv", "tsv") and draft != path and not verbatim:
            batches = (_without_formulas(_as_cells(batch)) for batch in batches)
        if form == "parquet":
            _write_parquet(batches, draft)
        elif form == "xlsx":
            from nearkin.io.spreadsheet import write_workbook

            write_workbook(batches, draft, str(path))
        else:
            with draft.open("wb") as file:
                if path.suffix.lower() != ".gz":
                    write_text(batches, file, form)
                    return
                with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
                    write_text(batches, packed, form)


def write_text(batches: Iterable[pl.DataFrame], stream: IO[bytes] | gzip.GzipFile, form: str) -> None:
    for piece in text_pieces(batches, form):
        stream.write(piece.encode())


def text_pieces(batches: Iterable[pl.DataFrame], form: str) -> Iterator[str]:
    """The text of a ``csv``, ``tsv`` or ``jsonl`` file, or of one ``json`` array of objects."""
    opening = "[\n"
    for number, batch in enumerate(batches):
        if form in ("csv", "tsv"):
            separator = "," if form == "csv" else "\t"
            yield _as_cells(batch).write_csv(include_header=not number, separator=separator, time_format="%T%.f")
            continue
        lines = batch.with_columns(as_text(column) for column in batch if "Binary" in str(column.dtype)).write_ndjson()
        if form == "jsonl":
            yield lines
        elif lines:
            yield opening + lines[:-1].replace("\n", ",\n")
            opening = ",\n"
    if form == "json":
        yield "[]\n" if opening == "[\n" else "\n]\n"


def _as_cells(batch: pl.DataFrame) -> pl.DataFrame:
    """With text in place of the values that a cell of a CSV file cannot hold: lists, structs, bytes and durations."""
    unfit = (column for column in batch if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration))
    return batch.with_columns(map(as_text, unfit))


def _without_formulas(batch: pl.DataFrame) -> pl.DataFrame:
    """With an apostrophe before each text that a spreadsheet would run."""
    titles = _guarded(pl.Series(batch.columns, dtype=pl.String))
    if titles.n_unique() < len(titles):
        raise InputError(f"Two columns would both be written as {titles.filter(titles.is_duplicated())[0]!r}.")
    is_text = (pl.String, pl.Categorical, pl.Enum)
    columns = (_guarded(column.cast(pl.String)) if column.dtype in is_text else column for column in batch)
    return pl.DataFrame([column.alias(title) for column, title in zip(columns, titles, strict=True)])


def _guarded(texts: pl.Series) -> pl.Series:
    suspects = (texts := texts.alias("")).filter(texts.str.contains(_FORMULA))
    suspects = suspects.filter(~suspects.str.contains(_BARE_NUMBER)).unique()
    formulas = [text for text in suspects if not is_number(text.strip())]
    return texts.replace(formulas, [f"'{text}" for text in formulas]) if formulas else texts


def _write_parquet(batches: Iterable[pl.DataFrame], draft: Path) -> None:
    """Polars cannot append to a Parquet file, so batches wait in files of their own."""
    with tempfile.TemporaryDirectory(prefix=".nearkin-", dir=draft.parent) as folder:
        parts = []
        for number, batch in enumerate(batches):
            parts.append(Path(folder, f"{number}.parquet"))
            batch.write_parquet(parts[-1], compression="lz4", statistics=False)
        scans = [pl.scan_parquet(part, glob=False, hive_partitioning=False) for part in parts]
        pl.concat(scans, how="vertical_relaxed", parallel=False).sink_parquet(draft)
