"""The list of commands, and the one place where an error becomes a message and an exit code."""

import atexit
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import nearkin
from nearkin.cli import cases, cleaning, commands, grid, smooth, terminal
from nearkin.cli.options import with_option_groups

_BAD_INPUT = 2

app = typer.Typer(
    name="nearkin",
    help="Predict from the most similar rows of a table, and show them. Start with: nearkin demo",
    epilog="Example: nearkin predict train.csv new.csv --target price",
    no_args_is_help=True,
    add_completion=False,
    # Plain help starts quickly, and keeps brackets in users' text from being read as markup.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 on success, and with 2 on bad input."""
    if arguments is None:
        # Imports make many objects that live until the end. Without these two lines, the garbage collector would
        # spend a fifth of a short run on them.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    # On Windows, Typer would otherwise replace an argument such as "*" with the names of files.
    app(arguments, prog_name="nearkin", windows_expand_args=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"nearkin {nearkin.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Make the command show the library's warnings as notes, and bad input as a message with no traceback."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with terminal.showing_notes():
                command(**arguments)
            return
        except BrokenPipeError:  # Typer then ends quietly, as `| head` expects.
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename and error.strerror else str(error)
        except ValueError as error:
            message = str(error)
        except TypeError as error:
            if not arguments.get("settings"):  # Without --set, a TypeError is a bug and deserves its traceback.
                raise
            message = f"A value given to --set is of the wrong type: {error}"
        except MemoryError as error:
            message = f"There is not enough memory. {error}"
        terminal.say(f"Error: {message}")
        raise typer.Exit(_BAD_INPUT)

    return run


for _command in (
    commands.demo,
    commands.predict,
    commands.fit,
    commands.explain,
    commands.evaluate,
    cases.similar,
    commands.search,
    commands.index,
    smooth.smooth,
    grid.grid,
    cleaning.fill,
    cleaning.outliers,
    cleaning.duplicates,
    cleaning.match,
    commands.add,
    commands.remove,
    commands.refit,
    commands.info,
    commands.compile,
):
    # In `--x a b` and `--like a=1 b=2`, the words after the first arrive as extra arguments.
    _settings = {"allow_extra_args": _command in (cases.similar, smooth.smooth)}
    app.command(context_settings=_settings)(_reporting(with_option_groups(_command)))
