import contextlib
from pathlib import Path
from typing import Annotated

from typer import Option

from nearkin.cli import terminal
from nearkin.cli.options import Json, Recipe, Target, Train
from nearkin.io.options import ReadOptions


def fit(
    train: Train,
    target: Target,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    recipe: Recipe,
    options: ReadOptions,
    json: Json = False,
) -> None:
    """Fit a model to a table, and save it.

    \b
    Example:
      nearkin fit flats.csv --target rent --id flat -o rent.nearkin
    """
    from nearkin.cli import training
    from nearkin.cli.changes import locked
    from nearkin.cli.description import describe
    from nearkin.cli.examples import read_examples
    from nearkin.cli.output import check_outputs, write_json
    from nearkin.io.reading import format_of, read_table
    from nearkin.io.table import InputError

    check_outputs([output], [train])
    if format_of(output) or str(output) == "-":
        raise InputError(f"{output} is a name for a table. A model's name ends in .nearkin.")
    examples = read_examples(read_table(train, options), target, recipe, options)
    model = training.train(examples, recipe)
    with locked(output) if output.is_file() else contextlib.nullcontext():
        model.save(output)
    if json:
        write_json(describe(model))
    else:
        terminal.say(f"Fitted a {model.name} to {terminal.counted(examples.targets.height)}, and saved it as {output}.")
