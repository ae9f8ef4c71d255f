"""Send results where the user asked, and never over an input."""

import contextlib
import errno
import io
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
from nearkin.base.conversion import DAY
from nearkin.base.targets import TargetCodec
from nearkin.cli import terminal
from nearkin.cli.options import Destination
from nearkin.io.table import InputError
from nearkin.io.writing import check_ending, text_pieces, write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES = ("png", "svg", "pdf", "jpg", "jpeg")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, an output that is an input under any name, or that has no folder to go in."""
    read = [path for path in inputs if path is not None and path.is_file()]
    written = [path for path in outputs if path is not None]
    for path in written:
        if path.exists() and (same := next((each for each in read if path.samefile(each)), None)):
            raise InputError(f"Writing {path} would overwrite the input {same}. Choose another name.")
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
    if len({path.resolve() for path in written}) < len(written):
        raise InputError(f"Two outputs are both named {written[0]}.")
    with contextlib.suppress(OSError):  # Standard output may not be a file at all.
        for path in read:
            if os.path.samestat(os.fstat(sys.stdout.fileno()), path.stat()):
                raise InputError(f"Standard output goes to the input {path}. Send it to another file.")


def check_destination(destination: Destination, inputs: Iterable[Path | None], *others: Path | None) -> None:
    check_outputs([destination.path, *others], inputs)
    if destination.path is not None:
        check_ending(destination.path)


def emit(batches: Iterable[pl.DataFrame], destination: Destination, work: str = "Writing") -> None:
    """Write batches as they are computed, counting them on a terminal that is not showing the rows themselves."""
    with terminal.progress(work, shown=destination.path is not None or not sys.stdout.isatty()) as advance:

        def counted() -> Iterable[pl.DataFrame]:
            for batch in batches:
                advance(batch.height)
                yield batch

        if destination.path is not None:
            write_table(counted(), destination.path, verbatim=destination.verbatim)
        else:
            for piece in text_pieces(counted(), "json" if destination.json else "csv"):
                write_out(piece)


def write_out(text: str) -> None:
    """UTF-8 on standard output, whatever the locale. Only a terminal gets control characters spelled out."""
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write((terminal.printable(text) if sys.stdout.isatty() else text).encode(errors="replace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        if error.errno == errno.EINVAL:  # As Windows reports a pipe whose reader has gone.
            sys.stdout = io.StringIO()  # Or Python would flush into the pipe again as it ends, and complain.
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


def write_json(record: Mapping[str, Any]) -> None:
    write_out(json.dumps(_plain(record), indent=2, ensure_ascii=False, default=str) + "\n")


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix[1:].lower() not in _PICTURES:
        raise InputError(f"Cannot tell from its ending which format {path} should have. Use .png, .svg or .pdf.")


@contextlib.contextmanager
def picture(path: Path, size: tuple[float, float] = (7, 5)) -> Iterator["Figure"]:
    """A figure that needs no screen, saved when the block ends."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    with terminal.progress("Drawing"):
        yield figure
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def beside(cells: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """The input's columns as they came, then the results, numbered where the input has taken their names."""
    taken = {*cells.columns, *results.columns}
    renamed = {}
    for name in results.columns:
        if name in cells.columns:
            renamed[name] = next(new for count in range(2, len(taken) + 3) if (new := f"{name}_{count}") not in taken)
            terminal.note(f"The input has a column {name!r}, so the new one is called {renamed[name]!r}.")
    return cells.hstack(results.rename(renamed))


def frame_of(columns: Mapping[str, Any]) -> pl.DataFrame:
    """Arrays of results as a frame in which NaN is an empty cell."""
    return pl.DataFrame({str(name): _series(values) for name, values in columns.items()})


def as_targets(values: FloatArray, form: State | None) -> pl.Series:
    """A regressor's numbers as its targets were written. Whole days stay whole days."""
    series = _series(TargetCodec(form).decode(values, coarse=True))
    return series.cast(pl.Date) if form and form["step"] == DAY and series.dtype == pl.Datetime("us") else series


def _series(values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values
    if getattr(getattr(values, "dtype", None), "tz", None):
        return pl.Series(np.asarray(values, "datetime64[us]")).dt.replace_time_zone("UTC")
    array = np.asarray(values)
    if array.dtype.kind != "O":
        return pl.Series(array, nan_to_null=True)
    cells = [None if cell != cell else cell for cell in array.tolist()]
    kinds = set(map(type, cells)) - {type(None)}
    if dict in kinds or (str in kinds and len(kinds) > 1):
        cells = [json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict) else cell for cell in cells]
        cells = [None if cell is None else str(cell) for cell in cells]
    series = pl.Series(cells, strict=False)
    return series.cast(pl.String) if series.dtype == pl.Null else series


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
