from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from nearkin.cli.options import Destination, IdColumn, Ignored, Recipe, Types, pairs
from nearkin.io.options import ReadOptions


def similar(
    context: Context,
    path: Annotated[Path, Argument(metavar="TABLE", help="A table of cases, or a saved CaseBase.")],
    like: Annotated[
        list[str], Option(metavar="COL=VALUE...", help="What to look for. COL>=VALUE and COL<=VALUE set a threshold.")
    ],
    destination: Destination,
    options: ReadOptions,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many rows to list.")] = 5,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="A condition that rows must meet; also >= and <=.")
    ] = None,
    weight: Annotated[list[str] | None, Option(metavar="COL=NUMBER", help="A column's weight; others weigh 1.")] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """List the rows most like a partial description.

    Writes id and similarity, from 0 to 1, then the table's columns.

    \b
    Example:
      nearkin similar cars.csv --like Type=Small Price=12 'MPG.city>=30' -k 3
    """
    from nearkin.cli.cases import CaseQuery, among_rows, among_saved_cases
    from nearkin.cli.conditions import terms
    from nearkin.cli.model import is_model_file
    from nearkin.cli.output import check_destination, emit
    from nearkin.io.reading import read_table

    check_destination(destination, [path])
    wanted, conditions = terms("--like", [*like, *context.args]), terms("--where", where or [])
    request = CaseQuery(wanted, conditions, pairs("--weight", weight), k)
    recipe = Recipe(id_column=id_column, ignore=tuple(ignore or ()), types=pairs("--type", types))
    if is_model_file(path):
        emit([among_saved_cases(path, request, recipe, options)], destination)
    else:
        emit([among_rows(read_table(path, options), request, recipe, options)], destination)
