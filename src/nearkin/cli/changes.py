"""Change a model file, one command at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from nearkin.cli import terminal
from nearkin.cli.model import Model
from nearkin.cli.output import write_json


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands from writing the file. The system drops the lock if this process dies."""
    real = path.resolve()
    lock = FileLock(real.with_name(f".{real.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        terminal.note(f"Waiting for another command to finish with {path}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def changing(path: Path) -> Iterator[Model]:
    """Load a model under the lock, and save it if the block ends without an error."""
    path.stat()  # A mistyped name should leave no lock file.
    with locked(path):
        model = Model.load(path)
        model.require("remove", "have rows added or removed; fit it again")
        yield model
        model.save(path)


def report_change(path: Path, model: Model, deed: str, ids: list[object], as_json: bool) -> None:
    rows = len(model.final.ids_)
    if as_json:
        stale = bool(getattr(model.final, "calibration_stale_", False))
        write_json({deed: len(ids), "ids": ids, "rows": rows, "calibration_stale": stale})
    else:
        terminal.say(f"{deed.capitalize()} {terminal.counted(len(ids))}; {path} now holds {rows:,}.")
