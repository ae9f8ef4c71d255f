"""Write batches of rows to standard output, or to a file in the format of its ending."""

import gzip
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from nearkin._atomic import replacing
from nearkin.files.reading import FORMAT_ADVICE, format_of
from nearkin.files.table import InputError
from nearkin.files.values import as_text


def check_ending(path: Path) -> None:
    """Refuse an output whose format is unknown, before any work is done."""
    if format_of(path) is None and (path.suffix or not path.exists() or path.is_file()):
        raise InputError(f"Cannot tell from its ending which format {path} should have. {FORMAT_ADVICE}")


def write_table(batches: Iterable[pl.DataFrame], path: Path) -> None:
    """Write one or more batches with the same columns. An error on the way leaves an earlier file as it was."""
    check_ending(path)
    form = format_of(path) or "csv"
    with replacing(path) as draft:
        if form == "parquet":
            _write_parquet(batches, draft)
        elif form == "xlsx":
            from nearkin.files.spreadsheet import write_workbook

            write_workbook(map(flattened, batches), draft, str(path))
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
            yield flattened(batch).write_csv(include_header=not number, separator="," if form == "csv" else "\t")
            continue
        lines = batch.with_columns(_hexadecimal(column) for column in batch if column.dtype == pl.Binary).write_ndjson()
        if form == "jsonl":
            yield lines
        elif lines:
            yield opening + lines[:-1].replace("\n", ",\n")
            opening = ",\n"
    if form == "json":
        yield "[]\n" if opening == "[\n" else "\n]\n"


def flattened(batch: pl.DataFrame) -> pl.DataFrame:
    """With text in place of the values that a cell cannot hold: lists, structs, bytes and durations."""
    return batch.with_columns(
        _flat(column) for column in batch if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration)
    )


def _flat(column: pl.Series) -> pl.Series:
    if not column.dtype.is_nested():
        return _hexadecimal(column) if column.dtype == pl.Binary else as_text(column)
    values: list[Any] = column.to_list()
    texts = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
    return pl.Series(column.name, texts, dtype=pl.String)


def _hexadecimal(column: pl.Series) -> pl.Series:
    return column.bin.encode("hex")


def _write_parquet(batches: Iterable[pl.DataFrame], draft: Path) -> None:
    """Polars cannot append to a Parquet file, so batches wait in files of their own."""
    with tempfile.TemporaryDirectory(prefix=".nearkin-", dir=draft.parent) as folder:
        parts = []
        for number, batch in enumerate(batches):
            parts.append(Path(folder, f"{number}.parquet"))
            batch.write_parquet(parts[-1], compression="lz4", statistics=False)
        scans = [pl.scan_parquet(part, glob=False, hive_partitioning=False) for part in parts]
        pl.concat(scans, how="vertical_relaxed", parallel=False).sink_parquet(draft)
