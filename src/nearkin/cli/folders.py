"""Predict a folder of Parquet files, one after another here, or with a file to each task on a Dask cluster."""

import contextlib
import itertools
import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import polars as pl

from nearkin._atomic import replacing_folder
from nearkin._errors import InputError, listed
from nearkin.cli import terminal
from nearkin.cli.options import Destination
from nearkin.cli.output import check_destination, check_outputs, emit
from nearkin.cli.prediction import Predictor
from nearkin.data.table import Column, Table
from nearkin.io.options import ReadOptions
from nearkin.io.reading import format_of, read_batches
from nearkin.io.writing import write_table

# Dask saves a frame's index under this name.
_DASK_INDEX = "__null_dask_index__"
# In a folder's name such as year=2024, this stands for a missing value.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Python can record the warnings of only one thread at a time, and a model uses all of a worker's cores by itself.
_one_file_at_a_time = threading.Lock()


class _Result(NamedTuple):
    name: Path
    rows: int
    # These are the rows with their results, unless they were written to a file already.
    batches: list[pl.DataFrame]
    notes: list[str]


@dataclass(frozen=True)
class _Job:
    """What each worker is sent once. Its paths are absolute, since workers start in other folders."""

    predictor: Predictor
    options: ReadOptions
    input_folder: Path
    output_folder: Path | None = None

    def run(self, name: Path) -> _Result | Exception:
        """An error in the input is returned and not raised, since a worker would log it as a failure of its own."""
        with _one_file_at_a_time, warnings.catch_warnings(record=True) as caught:
            try:
                rows, batches = self._predict(name)
            except (ValueError, OSError) as error:
                return error
        return _Result(name, rows, batches, [str(each.message) for each in caught])

    def _predict(self, name: Path) -> tuple[int, list[pl.DataFrame]]:
        """Return the number of rows, and the batches that were not written to the output folder."""
        keys = dict(unquote(part).split("=", 1) for part in name.parent.parts if "=" in part)
        heights = []

        def annotated() -> Iterator[pl.DataFrame]:
            for batch in read_batches(self.input_folder / name, self.options):
                heights.append(batch.rows)
                # A folder of results has the same subfolders, such as year=2024, so its files need no such columns.
                table = _with_partition_keys(batch, keys, in_output=self.output_folder is None)
                yield self.predictor.annotate(table).cells.drop(_DASK_INDEX, strict=False)

        batches = annotated()
        if self.output_folder is None:
            kept = list(batches)
            return sum(heights), kept
        first = next(batches)
        if first.height:
            path = self.output_folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_table(itertools.chain([first], batches), path)
        return sum(heights), []


def _with_partition_keys(table: Table, keys: dict[str, str], in_output: bool) -> Table:
    """Add the columns that folder names such as ``year=2024`` stand for. ``in_output`` has them written out too."""
    source = table.source
    assert source is not None
    values = {key: None if value == _HIVE_NULL else value for key, value in keys.items() if key not in table.columns}
    columns = {key: Column(key, np.full(table.rows, value, dtype=object)) for key, value in values.items()}
    if in_output:
        added = [pl.Series(key, [value] * source.cells.height, pl.String) for key, value in values.items()]
        source = replace(source, cells=source.cells.hstack(added))
    return replace(table, columns=table.columns | columns, source=source)


def predict_folder(
    make_predictor: Callable[[], Predictor],
    source: Path,
    new: Path,
    destination: Destination,
    options: ReadOptions,
    scheduler: str | None,
) -> None:
    """Write one table in the order of the files or, if the destination is a folder, a file of results for each."""
    folder, names = _parquet_files(new)
    output = destination.path
    if output is not None and new.is_dir() and output.resolve().is_relative_to(new.resolve()):
        raise InputError(f"{output} lies in the input folder {new}. Choose a place outside it.")
    # A new name without an ending is taken for a folder.
    is_folder = output is not None and (output.is_dir() or (not output.suffix and not output.exists()))
    if output is not None and is_folder:
        check_outputs([output], [source])
        if output.is_dir() and any(output.iterdir()):
            raise InputError(f"The folder {output} is not empty. Results go into a new or an empty one.")
    else:
        check_destination(destination, [source, *(folder / name for name in names)])

    with contextlib.nullcontext() if scheduler is None else _connected(scheduler) as client:
        job = _Job(make_predictor(), options, folder)
        if output is None or not is_folder:
            emit(_as_one_table(_results(client, job, names)), destination, "Predicting")
            return
        with replacing_folder(output) as draft, terminal.progress("Predicting") as advance:
            for result in _results(client, replace(job, output_folder=draft), names):
                advance(result.rows)


def _parquet_files(new: Path) -> tuple[Path, list[Path]]:
    """The folder, and the names of the Parquet files in and below it, with part.2 before part.10."""
    if not new.exists():
        raise InputError(f"{new} does not exist.")
    if new.is_file() and format_of(new) == "parquet":
        return new.absolute().parent, [Path(new.name)]
    names, skipped = [], []
    for path in new.rglob("*"):
        name = path.relative_to(new)
        # Spark and Dask keep their own files, such as _SUCCESS, under names that start with a point or an underscore.
        is_hidden = any(part.startswith((".", "_")) and "=" not in part for part in name.parts)
        is_parquet = format_of(path) == "parquet" and path.is_file()
        is_searched_folder = path.is_dir() and not path.is_symlink()
        if is_parquet and not is_hidden:
            names.append(name)
        elif is_parquet or (not is_hidden and not is_searched_folder):
            skipped.append(name)
    if not names:
        raise InputError(f"{new} is not a folder that holds .parquet files. Only those are predicted as a folder.")
    if skipped:
        terminal.note(
            f"{new}: skipped {listed(sorted(skipped))}. Only .parquet files that are not hidden are predicted."
        )
    return new.absolute(), sorted(names, key=_with_padded_numbers)


def _with_padded_numbers(name: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


@contextlib.contextmanager
def _connected(scheduler: str) -> Iterator[Any]:
    try:
        from nearkin.distributed.cluster import open_client
    except ImportError as error:
        raise InputError(str(error)) from None
    from dask.distributed import KilledWorker

    try:
        client = open_client(scheduler)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from None
    try:
        if not client.nthreads():
            terminal.note("The scheduler has no workers yet. Waiting for one.")
        yield client
    except KilledWorker:
        raise InputError("Workers died again and again on one file. They may need more memory.") from None
    finally:
        with contextlib.suppress(TimeoutError):  # The work is done, even if a busy scheduler is slow to say goodbye.
            client.close()


def _results(client: Any, job: _Job, names: list[Path]) -> Iterator[_Result]:
    """Each file's result in order, from the cluster or, without a client, from this process."""
    results = map(job.run, names) if client is None else _run_on_cluster(client, job, names)
    for result in results:
        if isinstance(result, Exception):
            raise result
        for note in result.notes:
            terminal.note(note)
        yield result


def _run_on_cluster(client: Any, job: _Job, names: list[Path]) -> Iterator[_Result | Exception]:
    """Only a few files are under way at once, so that results cannot pile up behind a slow reader."""
    from nearkin.distributed.cluster import submit, upload

    uploaded = upload(client, job)
    waiting = deque(names)
    running: deque[Any] = deque()
    while waiting or running:
        limit = 2 * len(client.nthreads()) + 1
        while waiting and len(running) < limit:
            running.append(submit(client, _Job.run, uploaded, waiting.popleft()))
        yield running.popleft().result()


def _as_one_table(results: Iterator[_Result]) -> Iterator[pl.DataFrame]:
    """The files' batches with their columns in one order. If no file has a row, that is just a header."""
    columns: list[str] = []
    for result in results:
        if not result.rows:
            continue
        for batch in result.batches:
            columns = columns or batch.columns
            if differing := set(columns) ^ set(batch.columns):
                raise InputError(
                    f"{result.name} differs from the first file in the columns {listed(sorted(differing))}. "
                    "Give -o a folder, to get a file of results for each."
                )
            yield pl.DataFrame([batch[name] for name in columns])
    if not columns:
        yield result.batches[0]
