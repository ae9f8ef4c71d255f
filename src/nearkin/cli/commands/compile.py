from typing import Annotated

from typer import Option

from nearkin.cli import terminal


def compile(
    portable: Annotated[
        bool, Option("--portable", help="Also compile for every x86-64 processor with AVX2 or AVX-512.")
    ] = False,
) -> None:
    """Compile every method now, so that no later run waits, as when building a container image.

    \b
    Example:
      nearkin compile --portable
    """
    from nearkin._compiled.cache import writable_folder
    from nearkin.warm_up.jobs import ALL_JOBS
    from nearkin.warm_up.processes import warm_up

    if (folder := writable_folder()) is None:
        raise ValueError("There is nowhere to keep compiled code. Set NUMBA_CACHE_DIR to a folder that you can write.")
    with terminal.progress("Compiling"):
        files = warm_up(ALL_JOBS, portable=portable)
    terminal.say(f"{len(files)} compiled functions are ready. New ones are kept in {folder}.")
