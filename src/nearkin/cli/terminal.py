"""Notes and progress on standard error. Users' text is never read as markup or as control codes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from nearkin._text import printable

_COMPILING = "Compiling for this processor. It takes some seconds, and only the first time that a method is used."
_noted: set[str] = set()


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def note(message: str) -> None:
    """Say something once, however many batches give cause."""
    if message not in _noted:
        _noted.add(message)
        say(f"Note: {message}")


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def session() -> Iterator[None]:
    """One run of a command, which says so if it has to wait for the compiler."""
    from nearkin._compiled.jit import compile_listeners

    _noted.clear()
    compile_listeners.append(lambda: note(_COMPILING))
    try:
        yield
    finally:
        compile_listeners.pop()


@contextlib.contextmanager
def progress(work: str, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """A line that shows work going on, only on a terminal. Yields a function that counts finished rows."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=5) as display:
        task, done = display.add_task(printable(work), total=None), 0

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            display.update(task, description=f"{printable(work)}: {counted(done)}")

        yield advance
