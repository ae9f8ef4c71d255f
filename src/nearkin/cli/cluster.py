"""Predict a folder of Parquet files on a Dask cluster, with a file to each task."""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from nearkin._atomic import replacing_folder
from nearkin.cli import terminal
from nearkin.cli.options import Destination
from nearkin.cli.output import beside, check_destination, check_outputs, emit
from nearkin.cli.prediction import Predictor
from nearkin.io.options import ReadOptions
from nearkin.io.reading import format_of, opened_batches
from nearkin.io.table import InputError, Sheet, listed
from nearkin.io.values import Interpreter
from nearkin.io.writing import write_table

_DASK_INDEX, _HIVE_NULL = "__null_dask_index__", "__HIVE_DEFAULT_PARTITION__"


class _Done(NamedTuple):
    """``batches`` holds the input's cells and the results, unless the worker wrote them itself."""

    name: Path
    rows: int
    batches: list[tuple[pl.DataFrame, pl.DataFrame]]
    notes: list[str]


@dataclass(frozen=True)
class _Job:
    """What each worker is sent once. Paths are absolute, since workers start in other folders."""

    predictor: Predictor
    options: ReadOptions
    folder: Path
    output: Path | None

    def predict(self, name: Path) -> _Done | Exception:
        """Bad input is returned, not raised, since a worker would log it as a failure of its own."""
        notes: list[str] = []
        options, heights = replace(self.options, note=notes.append), []
        keys = dict(unquote(part).split("=", 1) for part in name.parent.parts if "=" in part)

        def answered() -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
            interpreter = Interpreter(options)
            for batch in opened_batches(self.folder / name, options):
                cells = batch.cells.drop(_DASK_INDEX, strict=False)
                if cells.height or self.output is None:
                    heights.append(cells.height)
                    results = self.predictor.results(_with_keys(replace(batch, cells=cells), keys), interpreter)
                    # In a folder of results, the folders' names hold their keys again.
                    yield cells if self.output else _with_keys(replace(batch, cells=cells), keys).cells, results

        try:
            batches = answered()
            if self.output is not None and (first := next(batches, None)):
                (self.output / name).parent.mkdir(parents=True, exist_ok=True)
                write_table((beside(*each) for part in ([first], batches) for each in part), self.output / name)
            kept = list(batches)
        except (ValueError, OSError) as error:
            return error
        return _Done(name, sum(heights), kept, notes)


def predict_folder(
    trained: Callable[[], Predictor],
    source: Path,
    new: Path,
    destination: Destination,
    options: ReadOptions,
    scheduler: str | None,
) -> None:
    """Results go out in the files' order or, if the destination is a folder, from each worker straight into it."""
    folder, names = _parquet_files(new)
    output = destination.path
    if output is not None and new.is_dir() and output.resolve().is_relative_to(new.resolve()):
        raise InputError(f"{output} lies in the input folder {new}. Choose a place outside it.")
    to_folder = output is not None and (output.is_dir() or not (output.suffix or output.exists()))
    if output is not None and to_folder:
        check_outputs([output], [source])
        if output.is_dir() and any(output.iterdir()):
            raise InputError(f"The folder {output} is not empty. Results go into a new or an empty one.")
    else:
        check_destination(destination, [source, *(folder / name for name in names)])
    with _connected(scheduler) as client:
        job = _Job(trained(), options, folder, None)
        if output is None or not to_folder:
            emit(_as_one_table(_in_order(client, job, names)), destination, "Predicting")
            return
        with replacing_folder(output) as draft, terminal.progress("Predicting") as advance:
            for done in _in_order(client, replace(job, output=draft), names):
                advance(done.rows)


def _parquet_files(new: Path) -> tuple[Path, list[Path]]:
    """A folder and the files in and below it, with part.2 before part.10. Names that start with . or _ are hidden."""
    if not new.exists():
        raise InputError(f"{new} does not exist.")
    if new.is_file() and format_of(new) == "parquet":
        return new.absolute().parent, [Path(new.name)]
    found = (path.relative_to(new) for path in new.rglob("*") if format_of(path) == "parquet" and path.is_file())
    names = [name for name in found if not any(part[0] in "._" and "=" not in part for part in name.parts)]
    if not names:
        raise InputError(f"{new} is not a folder that holds .parquet files, which is what a cluster predicts.")
    return new.absolute(), sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), str(name)))


def _with_keys(table: Sheet, keys: dict[str, str]) -> Sheet:
    """Folders named such as ``year=2024`` hold columns that their files lack."""
    lacking = {key: None if value == _HIVE_NULL else value for key, value in keys.items() if key not in table.cells}
    added = [pl.Series(key, [value] * table.cells.height, pl.String) for key, value in lacking.items()]
    return replace(table, cells=table.cells.hstack(added))


@contextlib.contextmanager
def _connected(scheduler: str | None) -> Iterator[Any]:
    try:
        from nearkin.distributed.cluster import open_client, start_local_cluster
    except ImportError as error:
        raise InputError(str(error)) from None
    from dask.distributed import KilledWorker

    try:
        client = start_local_cluster() if scheduler is None else open_client(scheduler)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler or 'this machine'}: {error}") from None
    try:
        if not client.nthreads():
            terminal.note("The scheduler has no workers yet. Waiting for one.")
        yield client
    except KilledWorker:
        raise InputError("Workers died again and again on one file. They may need more memory.") from None
    finally:
        with contextlib.suppress(TimeoutError):  # A slow farewell on a busy machine does not undo the work.
            client.close()


def _in_order(client: Any, job: _Job, names: list[Path]) -> Iterator[_Done]:
    """Only a few files are under way at once, so that results cannot pile up behind a slow reader."""
    from nearkin.distributed.cluster import submit, upload

    sent, waiting, running = upload(client, job), deque(names), deque[Any]()
    while waiting or running:
        for _ in range(min(len(waiting), 2 * sum(client.nthreads().values()) + 1 - len(running))):
            running.append(submit(client, _Job.predict, sent, waiting.popleft()))
        if isinstance(done := running.popleft().result(), Exception):
            raise done
        for note in done.notes:
            terminal.note(note)
        yield done


def _as_one_table(files: Iterator[_Done]) -> Iterator[pl.DataFrame]:
    columns: list[str] = []
    for done in files:
        for cells, results in done.batches if done.rows else ():
            columns = columns or cells.columns
            if odd := set(columns) ^ set(cells.columns):
                raise InputError(
                    f"{done.name} differs from the first file in the columns {listed(sorted(odd))}. "
                    "Give -o a folder, to get a file of results for each."
                )
            yield beside(pl.DataFrame([cells[name] for name in columns]), results)
    if not columns:
        yield beside(*done.batches[0])
