"""Write notes and progress to standard error. Users' text is never read as markup or as control codes."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from nearkin._errors import printable

_COMPILING = "Compiling for this processor. It takes some seconds, and only the first time that a method is used."
_notes_shown: set[str] = set()


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def note(message: str) -> None:
    """Show a note, unless this command has shown the same one already, as it may for every batch of a long table."""
    if message not in _notes_shown:
        _notes_shown.add(message)
        say(f"Note: {message}")


def counted(count: int, noun: str = "row") -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    """For one run of a command, show each warning as a note, and also any wait for the compiler."""
    from nearkin._compiled.jit import compile_listeners

    _notes_shown.clear()
    compile_listeners.append(lambda: note(_COMPILING))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(str(message))
            yield
    finally:
        compile_listeners.pop()


@contextlib.contextmanager
def progress(work: str, *, shown: bool = True) -> Iterator[Callable[[int | str], None]]:
    """Show a spinner and the time taken, if standard error is a terminal.

    This yields a function that takes either a number of rows that are newly done, or the name of the current step.
    """
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=5) as display:
        task = display.add_task(printable(work), total=None)
        rows_done = 0

        def update(news: int | str) -> None:
            nonlocal rows_done
            if isinstance(news, int):
                rows_done += news
                news = counted(rows_done)
            display.update(task, description=printable(f"{work}: {news}"))

        with _following_steps(update):
            yield update


@contextlib.contextmanager
def _following_steps(show: Callable[[str], None]) -> Iterator[None]:
    """Pass on the name of each step of a fit, which the library logs."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    logger, handler = logging.getLogger("nearkin"), Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
