"""Put a command's results into shape, and send them where the user asked, but never over an input."""

import contextlib
import errno
import io
import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from nearkin._arrays import FloatArray, State
from nearkin._atomic import replacing
from nearkin._errors import InputError, printable, warn_caller
from nearkin.base.conversion import DAY
from nearkin.base.targets import TargetCodec
from nearkin.cli import terminal
from nearkin.cli.options import Destination
from nearkin.data.table import Table
from nearkin.io.writing import Batches, Rows, check_ending, text_pieces, write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURE_ENDINGS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


# Checks that come before any work


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is an input under any name, or that has no folder to go in."""
    read = [path for path in inputs if path is not None and path.is_file()]
    written = [path for path in outputs if path is not None]
    for path in written:
        for source in read:
            if path.exists() and path.samefile(source):
                raise InputError(f"Writing {path} would overwrite the input {source}. Choose another name.")
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
    for first, second in itertools.combinations(written, 2):
        if first.resolve() == second.resolve():
            raise InputError(f"Two outputs are both named {first}.")
    with contextlib.suppress(OSError):  # Standard output may not be a file at all.
        for source in read:
            if os.path.samestat(os.fstat(sys.stdout.fileno()), source.stat()):
                raise InputError(f"Standard output goes to the input {source}. Send it to another file.")


def check_destination(destination: Destination, inputs: Iterable[Path | None], *other_outputs: Path | None) -> None:
    """As ``check_outputs``, for a command whose main output is a table."""
    check_outputs([destination.path, *other_outputs], inputs)
    if destination.path is not None:
        check_ending(destination.path)


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _PICTURE_ENDINGS:
        raise InputError(f"Cannot tell from its ending which format {path} should have. Use .png, .svg or .pdf.")


# Results as rows to write


def written_back(table: Table, results: pl.DataFrame | None = None, cells: pl.DataFrame | None = None) -> Rows:
    """Every filled row of the table's file as it was written, including those that were set aside, such as totals.

    ``results`` has a row for each row of the table, and its columns are appended. The other rows get empty cells there.
    ``cells`` is a changed copy of the source's cells, to write in their place.
    """
    source = table.source
    assert source is not None
    cells = source.cells if cells is None else cells
    if results is not None:
        if table.rows < cells.height:
            result_rows = pl.repeat(None, cells.height, dtype=pl.Int64, eager=True)
            result_rows = result_rows.scatter(table.positions, np.arange(table.rows))
            results = pl.DataFrame([column.gather(result_rows) for column in results])
        cells = cells.hstack(_without_name_clashes(results, cells))
    return Rows(cells, source, np.arange(cells.height))


def listing(table: Table, before: pl.DataFrame | None = None, after: pl.DataFrame | None = None) -> Rows:
    """Only the table's own rows, in its order and as they were written, between two sets of new columns."""
    assert table.source is not None
    cells = table.source.cells[table.positions]
    if before is not None:
        cells = _without_name_clashes(before, cells).hstack(cells)
    if after is not None:
        cells = cells.hstack(_without_name_clashes(after, cells))
    return Rows(cells, table.source, table.positions)


def _without_name_clashes(results: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    """The results, with a number after each name that the input's cells have already."""
    taken = {*cells.columns, *results.columns}
    new_names = {}
    for name in results.columns:
        if name in cells.columns:
            candidates = (f"{name}_{number}" for number in itertools.count(2))
            new_names[name] = next(each for each in candidates if each not in taken)
            warn_caller(f"The input has a column {name!r}, so the new one is called {new_names[name]!r}.")
    return results.rename(new_names)


def frame_of(columns: Mapping[str, Any]) -> pl.DataFrame:
    """Arrays of results as a frame, in which NaN is an empty cell."""
    return pl.DataFrame({str(name): series_of(values) for name, values in columns.items()})


def series_of(values: Any) -> pl.Series:
    """An array or a pandas series of results. Objects of mixed types become text, and a dict becomes JSON."""
    if isinstance(values, pl.Series):
        return values
    if getattr(getattr(values, "dtype", None), "tz", None):
        return pl.Series(np.asarray(values, "datetime64[us]")).dt.replace_time_zone("UTC")
    array = np.asarray(values)
    if array.dtype.kind != "O":
        return pl.Series(array, nan_to_null=True)
    cells = [None if cell != cell else cell for cell in array.tolist()]  # Only NaN and NaT differ from themselves.
    types = set(map(type, cells)) - {type(None)}
    if not types or dict in types or (str in types and len(types) > 1):
        return pl.Series([None if cell is None else _cell_text(cell) for cell in cells], dtype=pl.String)
    return pl.Series(cells, strict=False)


def _cell_text(cell: object) -> str:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict) else str(cell)


def as_targets(values: FloatArray, form: State | None) -> pl.Series:
    """A regressor's numbers in the form of its targets, such as dates. If those were whole days, so are these."""
    series = series_of(TargetCodec(form).decode(values, coarse=True))
    are_days = form is not None and form["step"] == DAY and series.dtype == pl.Datetime("us")
    return series.cast(pl.Date) if are_days else series


# Sending results


def emit(batches: Batches, destination: Destination, work: str = "Writing") -> None:
    """Write batches as they are computed, and count them on a terminal that is not showing the rows themselves."""
    with terminal.progress(work, shown=destination.path is not None or not sys.stdout.isatty()) as advance:

        def counted() -> Batches:
            for batch in batches:
                advance(len(batch.cells if isinstance(batch, Rows) else batch))
                yield batch

        if destination.path is not None:
            write_table(counted(), destination.path, verbatim=destination.verbatim)
        else:
            for piece in text_pieces(counted(), "json" if destination.json else "csv"):
                write_out(piece)


def goes_to_terminal(destination: Destination) -> bool:
    """Whether a person will read the result, and so would rather have a summary than CSV."""
    return destination == Destination() and sys.stdout.isatty()


def write_out(text: str) -> None:
    """Write UTF-8 to standard output, whatever the locale. For a terminal, control characters are spelled out."""
    if sys.stdout.isatty():
        text = printable(text)
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # This is how Windows reports a pipe whose reader has gone. Standard output is replaced, or Python would flush
        # into the pipe again as it ends, and complain.
        sys.stdout = io.StringIO()
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


def write_json(record: Mapping[str, Any]) -> None:
    write_out(json.dumps(_for_json(record), indent=2, ensure_ascii=False, default=str) + "\n")


def _for_json(value: Any) -> Any:
    """The value with lists for arrays, text for keys, and None for the numbers that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_for_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextlib.contextmanager
def picture(path: Path, size: tuple[float, float] = (7, 5)) -> Iterator["Figure"]:
    """Yield a figure that needs no screen, and save it when the block ends."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    with terminal.progress("Drawing"):
        yield figure
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
